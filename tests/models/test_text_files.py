"""A folder's text files as editors on Windows save them."""

import json
import shutil

import pytest

from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.models.loader.sources import Safetensors

FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "chat_template.jinja",
]


@pytest.fixture
def folder(checkpoint, tmp_path):
    """Each file has several lines, and a letter outside ASCII."""
    folder = shutil.copytree(checkpoint().folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% if true %}\né\n{{ 'a\nb' }}{{ pad_token }}{% endif %}\n", "utf-8")
    for name in FILES[:4]:
        values = json.loads((folder / name).read_text()) if (folder / name).exists() else {"top_p": 0.5}
        (folder / name).write_text(json.dumps(values | {"pad_token": "ü"}, indent=1, ensure_ascii=False), "utf-8")
    return folder


def contents(folder):
    model = ServedModel.read(Settings(model="m"), folder)
    prompt = model.template.render([], True, {})
    return model.config, prompt, model.tokenizer.backend.to_str(), Safetensors(folder).paths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_unicode_with_crlf_reads_as_the_clean_file(folder, encoding):
    expected = contents(folder)
    for name in FILES:
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding, newline="\r\n")
    assert contents(folder) == expected and expected[1] == "é\na\nbü"


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_a_code_page_is_named(folder, name):
    (folder / name).write_text((folder / name).read_text("utf-8"), "cp1252", "replace")
    with pytest.raises(DeploymentError, match=f"^Can't read [^:]*/{name}: 'utf-8' codec .*Save it as UTF-8"):
        contents(folder)
