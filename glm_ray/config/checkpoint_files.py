"""Reads a checkpoint's small files, and its index of tensors. No torch."""

import json
from pathlib import Path
from typing import Any

from glm_ray.errors import DeploymentError

INDEX_FILE = "model.safetensors.index.json"
UNSHARDED_FILE = "model.safetensors"
DRAFT_FILE = "mtp.safetensors"  # some builds of GLM-4.7 leave it out of the index


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise DeploymentError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise DeploymentError(f"Can't read {path}: {error}. Save it as UTF-8.") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except ValueError as error:
        raise DeploymentError(f"Can't read {path}: {error}") from None
    if not isinstance(values, dict):
        raise DeploymentError(f"{path} should hold a JSON object.")
    return values


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file. A fine-tune in one file may have its base model's index beside it, which is passed over."""
    index = read_json(folder / INDEX_FILE, required=False).get("weight_map", {})
    if not (isinstance(index, dict) and all(isinstance(file, str) for file in index.values())):
        raise DeploymentError(f"{folder / INDEX_FILE} should have a weight_map from tensors to their files.")
    has_shards = any((folder / file).exists() for file in set(index.values()))
    return {} if not has_shards and (folder / UNSHARDED_FILE).exists() else index


def is_of_tower(tensor: str) -> bool:
    return "visual." in tensor


def tower_files(index: dict[str, str]) -> set[str]:
    return {str(file) for tensor, file in index.items() if is_of_tower(tensor)}


def required_files(index: dict[str, str], draft_layer: int | None) -> set[str]:
    """A build that drops the draft layer or the vision tower may still list their files."""
    return {file for tensor, file in index.items() if not (is_of_tower(tensor) or f".layers.{draft_layer}." in tensor)}


def absence_note(snapshot: Path, name: str) -> Path:
    """In the hub's cache, this file says that the snapshot's commit has no `name`. The hub's client writes them too."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name
