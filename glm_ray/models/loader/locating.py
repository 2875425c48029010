"""Finds the files that `model` and `revision` name: a folder, a Hugging Face id or the demo. No torch."""

import os
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from glm_ray.config.checkpoint_files import read_json
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.model_files import parse_config, read_config
from glm_ray.config.model_quantization import MODELOPT_FILE
from glm_ray.config.settings import DEMO, Settings
from glm_ray.errors import DeploymentError
from glm_ray.log import logger
from glm_ray.models.loader import demo, download
from glm_ray.models.loader.stage_tensors import StageTensors

_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Revision(NamedTuple):
    name: str  # a branch, a tag or a commit
    commit: str | None  # if it is settled


def split_revision(revision: str | None) -> Revision:
    """A rollout writes both parts, as `NAME@COMMIT`."""
    name, _, commit = (revision or "").rpartition("@")
    if download.is_commit(commit):
        return Revision(name or commit, commit)
    return Revision(revision or "main", None)


def pin(settings: Settings) -> Settings:
    """Settings that name the same files in every process of a deployment: an absolute path, or one commit."""
    if folder := _local_folder(settings):  # other processes may have another working directory
        name = settings.served_model_name or settings.model
        return settings.model_copy(update={"model": str(folder), "served_model_name": name})
    if settings.model == DEMO:
        logger.info("The demo model is %s, rewritten as glm4_moe. Its first start downloads 270 MB.", demo.SOURCE)
    name, commit = split_revision(settings.revision)
    commit = download.resolve(_repository(settings), commit or name)  # a commit too, so that a wrong one fails here
    logger.info("Revision %s of %s is commit %s.", name, _repository(settings), commit)
    return settings.model_copy(update={"revision": commit})


def pin_for_start(settings: Settings, on_progress: download.OnProgress | None = None) -> Settings:
    """Pin, fetch all but the weights, and make the commit what the revision means on this host while the hub is down.

    A mere plan must not change that, and so calls `pin`.
    """
    pinned = pin(settings)
    locate(pinned, weights=False, on_progress=on_progress)
    if pinned.revision:
        download.write_ref(_repository(settings), split_revision(settings.revision).name, pinned.revision)
    return pinned


def locate(
    settings: Settings,
    *,
    weights: bool,
    on_progress: download.OnProgress | None = None,
    tensors: StageTensors | None = None,
) -> Path:
    """A folder on this host with the config and the tokenizer, and with `weights` those too, or only `tensors`.

    The demo always comes with its weights, since its whole folder is rewritten at once.
    """
    if folder := _local_folder(settings):
        return folder
    if weights and not split_revision(settings.revision).commit:
        settings = pin_for_start(settings, on_progress)
    snapshot = _snapshot(settings, on_progress)
    if settings.model == DEMO:
        return demo.checkpoint(snapshot)
    if settings.load_format == "dummy":
        folder = snapshot.fetch(["config.json"], ["tokenizer.json", *_OPTIONAL])
    else:
        folder = snapshot.fetch(["config.json", "tokenizer.json"], _OPTIONAL)
    _fetch_rest_of_config(snapshot)
    if not weights:
        return folder
    return snapshot.fetch_weights(tensors or StageTensors.of_whole_model(settings, read_config(folder)))


def fetch_config(settings: Settings) -> ModelConfig:
    """Downloads only what the config is read from, even for the demo."""
    if folder := _local_folder(settings):
        return read_config(folder)
    snapshot = _snapshot(settings)
    path = snapshot.fetch(["config.json"]) / "config.json"
    if settings.model == DEMO:
        return parse_config(demo.config_from(read_json(path)), {}, path)
    _fetch_rest_of_config(snapshot)
    return read_config(snapshot.folder)


def _fetch_rest_of_config(snapshot: download.Snapshot) -> None:
    """The files that `read_config` reads for only some models."""
    config = read_config(snapshot.folder)
    if not config.quantisation.schemes:
        snapshot.fetch(["config.json"], [MODELOPT_FILE])
    if config.model_type == "glm5_next":
        snapshot.fetch_vision_files()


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


def _snapshot(settings: Settings, on_progress: download.OnProgress | None = None) -> download.Snapshot:
    repository, revision = _repository(settings), split_revision(settings.revision)
    return download.Snapshot(repository, revision.commit or download.resolve(repository, revision.name), on_progress)
