import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from glm_ray.api.grammars import compiler_process, validation
from glm_ray.config.vision import VisionConfig
from tests.api.helpers import ScriptedApi
from tests.support.images import IMAGE_TEMPLATE, IMAGE_TOKENS
from tests.support.scripted import tagged_tokenizer, write_scripted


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


@pytest.fixture(scope="session")
def seeing_folder(scripted_folder, tmp_path_factory):
    folder = shutil.copytree(scripted_folder, tmp_path_factory.mktemp("seeing") / "model")
    tokenizer = tagged_tokenizer()
    tokenizer.add_special_tokens(IMAGE_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(IMAGE_TEMPLATE)
    return folder


@pytest.fixture
def seer(seeing_folder):
    """As `agent`, and it takes images, of 4 to 64 tokens each."""
    api = ScriptedApi(seeing_folder, 16384)
    token_id = api.model.tokenizer.backend.token_to_id("<|image|>")
    vision = VisionConfig(image_token_id=token_id, min_image_tokens=4, max_image_tokens=64)
    api.serve(replace(api.model, config=api.model.config.model_copy(update={"vision": vision}), vision=vision))
    api.script = api.model.config.eos_token_ids[:1]
    return api


@pytest.fixture
def compiler_in_process(monkeypatch):
    """Saves a process's start for each new grammar. It is only for grammars that can't crash or hang llguidance."""

    def run(command, input, **_):
        lines = [compiler_process.result_line(command[-1], source) for source in json.loads(input)]
        return SimpleNamespace(returncode=0, stdout="\n".join(lines).encode())

    monkeypatch.setattr(validation, "subprocess", SimpleNamespace(run=run))
