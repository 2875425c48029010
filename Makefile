# Every target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= deploy.yaml
# One more than two cores, since many tests spend their time waiting.
WORKERS ?= 3
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo gpu)
COMMA := ,
export PYTHONUNBUFFERED := 1

.PHONY: serve test test-full lint

serve: $(VENV)/.serve
	@exec $(BIN)/glm-ray serve "$(CONFIG)"

# Ray clusters take every core by themselves, and a GPU has room for one test at a time.
test: SELECTION := -m "not full"
test test-full: $(VENV)/.dev
	$(BIN)/python -m pytest $(SELECTION) --ignore tests/serving $(if $(GPU),,-n $(WORKERS) --dist loadfile)
	$(BIN)/python -m pytest $(SELECTION) tests/serving

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror kernels/sm90/*.cu*
	$(BIN)/mypy glm_ray benchmarks
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "glm-ray needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".$(if $(GPU),[gpu])"
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev$(if $(GPU),$(COMMA)gpu)]"
	@touch $@ $(VENV)/.serve
