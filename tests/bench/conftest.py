import json

import pytest

from glm_ray.tools.bench import audit
from tests.support.commands import invoke
from tests.support.stand_ins import Vllm


@pytest.fixture
def vllm():
    with Vllm().serving() as engine:
        yield engine


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "SETTLING_S", 3.0)

    def run(kind, engine, *options, status=0):
        result = invoke("bench", kind, engine.url, *options, "-o", tmp_path / "run.json")
        assert result.exit_code == status, result.output
        return json.loads((tmp_path / "run.json").read_text())

    return run
