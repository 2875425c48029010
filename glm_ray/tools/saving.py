"""Saves what commands leave behind."""

import os
from pathlib import Path
from typing import Any

import msgspec

from glm_ray.errors import CommandError


def check_writable(path: Path) -> None:
    """Before the work whose result it is to hold."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"Can't write {path}: {error.strerror}.") from None
    if path.exists() and not path.is_file():
        raise CommandError(f"Can't write {path}: it is not a file.")
    if not os.access(path.parent, os.W_OK):
        raise CommandError(f"Can't write {path}: its folder is read-only.")


def save_json(path: Path, content: Any) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise CommandError(f"Can't write {path}: {error.strerror}.") from None
