"""Finds the `model` setting's files on this host, downloading what is missing. No torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from glm_ray.errors import DeploymentError

_CONFIG = ["config.json", "generation_config.json"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_WEIGHTS = ["*.safetensors", "model.safetensors.index.json"]


def local_folder(model: str) -> Path | None:
    """The folder that `model` names, or None if it is a Hugging Face id."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path.absolute()
    if model.startswith(("/", ".", "~")) or path.exists():
        raise DeploymentError(f"model: {path} is not a folder on this host. Every host needs its own copy.")
    return None


def fetch(model: str, *, weights: bool, tokenizer: bool = True) -> Path:
    """A folder with the config, and the tokenizer and the weights too if asked."""
    if folder := local_folder(model):
        return folder
    with _asking_for(model):
        return Path(snapshot_download(model, allow_patterns=_CONFIG + _TOKENIZER * tokenizer + _WEIGHTS * weights))


def fetch_named(model: str, *others: str) -> Path:
    """A folder with config.json and `others`, of one commit. It needs no listing, which a mirror may lack."""
    with _asking_for(model):
        folder = Path(hf_hub_download(model, "config.json")).parent
        for name in others:
            hf_hub_download(model, name, revision=folder.name)
    return folder


@contextmanager
def _asking_for(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the OS's
        cause = " ".join(str(error).split())
        raise DeploymentError(
            f"model: {model!r} is not a folder, and Hugging Face did not supply it: {cause}"
        ) from None
