# Every target first sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= deploy.yaml
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo gpu)
COMMA := ,
export PYTHONUNBUFFERED := 1

.PHONY: serve test test-full lint

serve: $(VENV)/.serve
	@exec $(BIN)/glm-ray serve "$(CONFIG)"

# Every process that a test starts imports the same modules: let them share the bytecode.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest $(SELECTION)
# These depend on no timing, so they can take the cycles that the Ray clusters of tests/serving leave idle.
BESIDE_RAY := tests/kernels tests/spec_decode tests/doctor/test_doctor.py

test: SELECTION := -m "not full"
test test-full: $(VENV)/.dev
ifeq ($(GPU),gpu)  # it has room for one test at a time
	$(PYTEST)
else
	$(PYTEST) $(addprefix --ignore ,tests/serving $(BESIDE_RAY)) -n auto --maxprocesses 4 --dist loadfile
	nice -n 19 $(PYTEST) -q $(BESIDE_RAY) & $(PYTEST) tests/serving; status=$$?; wait $$! && exit $$status
endif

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
