"""Finds the files that `model` and `revision` name: a folder, a Hugging Face id or the demo. No torch."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import read_config, read_json
from glm_ray.config.settings import DEMO, Settings
from glm_ray.errors import DeploymentError
from glm_ray.log import logger
from glm_ray.models.loader import demo, download

_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def split_revision(revision: str | None) -> tuple[str, str | None]:
    """The name that was asked for, and its commit if that is settled. A rollout writes both, as `NAME@COMMIT`."""
    name, _, commit = (revision or "").rpartition("@")
    return (name or commit, commit) if download.is_commit(commit) else (revision or "main", None)


def pin(settings: Settings) -> Settings:
    """Settings that name the same files in every process of a deployment."""
    if folder := _local_folder(settings):  # other processes may have another working directory
        name = settings.served_model_name or settings.model
        return settings.model_copy(update={"model": str(folder), "served_model_name": name})
    if settings.model == DEMO:
        logger.info("The demo model is %s, rewritten as glm4_moe. Its first start downloads 270 MB.", demo.SOURCE)
    name, commit = split_revision(settings.revision)
    commit = download.resolve(_repository(settings), commit or name)  # a commit too, so that a wrong one fails here
    logger.info("Revision %s of %s is commit %s.", name, _repository(settings), commit)
    return settings.model_copy(update={"revision": commit})


def pin_for_start(settings: Settings) -> Settings:
    """Also gets the small files, and makes the commit this host's fallback, which a mere plan must not."""
    pinned = pin(settings)
    locate(pinned, weights=False)
    if pinned.revision:
        download.write_ref(_repository(settings), split_revision(settings.revision)[0], pinned.revision)
    return pinned


def locate(settings: Settings, *, weights: bool) -> Path:
    """A folder on this host with the config and the tokenizer, and the weights too if asked."""
    if folder := _local_folder(settings):
        return folder
    if weights and not split_revision(settings.revision)[1]:
        settings = pin_for_start(settings)
    if settings.model == DEMO:
        return _rewritten_demo(_commit(settings))
    snapshot = download.Snapshot(_repository(settings), _commit(settings))
    if settings.load_format == "dummy":
        folder = snapshot.fetch(["config.json"], ["tokenizer.json", *_OPTIONAL])
    else:
        folder = snapshot.fetch(["config.json", "tokenizer.json"], _OPTIONAL)
    return snapshot.fetch_weights(draft_layer=read_config(folder).num_hidden_layers) if weights else folder


def fetch_config(settings: Settings) -> ModelConfig:
    """Downloads only config.json, even for the demo."""
    folder = _local_folder(settings) or download.Snapshot(_repository(settings), _commit(settings)).fetch(
        ["config.json"]
    )
    if settings.model != DEMO:
        return read_config(folder)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(demo.config_from(read_json(folder / "config.json"))))
        return read_config(Path(scratch))


def _local_folder(settings: Settings) -> Path | None:
    if settings.model == DEMO:
        return None
    path = Path(os.path.expanduser(settings.model))
    if not path.is_dir():
        if settings.model.startswith(("/", ".", "~")) or path.exists():
            raise DeploymentError(f"model: {path} is not a folder on this host. Every host needs its own copy.")
        return None
    if settings.revision:
        raise DeploymentError(
            f"revision: {settings.revision} is for a Hugging Face id, and model: {path} is a folder. "
            "Remove `revision`, or set `model` to the id."
        )
    return path.absolute()


def _repository(settings: Settings) -> str:
    try:
        validate_repo_id(settings.model)
    except HFValidationError:
        raise DeploymentError(
            f"model: {settings.model!r} is neither a folder nor a repository's id, such as zai-org/GLM-4.7-Flash."
        ) from None
    return demo.SOURCE if settings.model == DEMO else settings.model


def _commit(settings: Settings) -> str:
    name, commit = split_revision(settings.revision)
    return commit or download.resolve(_repository(settings), name)


def _rewritten_demo(commit: str) -> Path:
    cache = Path(constants.HF_ASSETS_CACHE, "glm-ray", DEMO)
    folder = cache / f"{commit}-{demo.VERSION}"
    if folder.exists():
        return folder
    source = download.Snapshot(demo.SOURCE, commit)
    source.fetch(["config.json", *demo.COPIED])
    source.fetch_weights()
    unfinished = cache / "unfinished"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            demo.rewrite(source.folder, unfinished)
            unfinished.rename(folder)
    return folder
