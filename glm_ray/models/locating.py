"""Finds the files that the `model` setting names: a folder, a Hugging Face id or the demo. No torch."""

import json
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path

from glm_ray.log import logger
from glm_ray.models import demo, files
from glm_ray.models.config import ModelConfig
from glm_ray.models.config_files import read_config, read_json
from glm_ray.settings import DEMO, Settings


def pin(settings: Settings) -> Settings:
    """Settings that name the same files in every process of a deployment."""
    if settings.model == DEMO:
        logger.info("The demo model is %s, rewritten as glm4_moe. Its first start downloads 270 MB.", demo.SOURCE)
    elif folder := files.local_folder(settings.model):  # other processes may have another working directory
        name = settings.served_model_name or settings.model
        settings = settings.model_copy(update={"model": str(folder), "served_model_name": name})
    return settings


def locate(settings: Settings, *, weights: bool) -> Path:
    """`files.fetch`, for a `model` setting that may also be the demo."""
    if settings.model != DEMO:
        return files.fetch(settings.model, weights=weights)
    cache = cached_assets_path("glm-ray", DEMO)
    folder = cache / demo.VERSION
    with FileLock(cache / "lock"):
        if not folder.exists():
            unfinished = cache / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            demo.rewrite(files.fetch_named(demo.SOURCE, *demo.COPIED, "model.safetensors"), unfinished)
            unfinished.rename(folder)
    return folder


def fetch_config(settings: Settings) -> ModelConfig:
    """Downloads nothing else, even for the demo."""
    if settings.model != DEMO:
        return read_config(files.fetch(settings.model, weights=False, tokenizer=False))
    folder = files.fetch_named(demo.SOURCE)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(demo.config_from(read_json(folder / "config.json"))))
        return read_config(Path(scratch))
