import json
from types import SimpleNamespace

import pytest

from glm_ray.api.grammars import compiler_process, validation
from tests.api.helpers import ScriptedApi
from tests.support.scripted import write_scripted


@pytest.fixture
def api(checkpoint):
    return ScriptedApi(checkpoint().folder, 100)


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture
def agent(scripted_folder):
    """With GLM's tags, and a template for tools."""
    return ScriptedApi(scripted_folder, 16384)


@pytest.fixture
def compiler_in_process(monkeypatch):
    """Saves a process's start for each new grammar. It is only for grammars that can't crash or hang llguidance."""

    def run(command, input, **_):
        lines = [compiler_process.result_line(command[-1], source) for source in json.loads(input)]
        return SimpleNamespace(returncode=0, stdout="\n".join(lines).encode())

    monkeypatch.setattr(validation, "subprocess", SimpleNamespace(run=run))
