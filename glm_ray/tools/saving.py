"""Saves what commands leave behind."""

import os
from pathlib import Path
from typing import Any

import msgspec

from glm_ray.errors import CommandError


def check_writable(path: Path) -> None:
    """Call it before the work whose result the file is to hold, so that a bad path wastes none of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"Can't write {path}: {error.strerror}.") from None
    if path.exists() and not path.is_file():
        raise CommandError(f"Can't write {path}: it is not a file.")
    if not os.access(path.parent, os.W_OK):
        raise CommandError(f"Can't write {path}: its folder is read-only.")


def save_json(path: Path, content: Any) -> None:
    save_bytes(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def save_bytes(path: Path, content: bytes) -> None:
    """Replaces the file atomically, so that a killed command leaves a whole one."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise CommandError(f"Can't write {path}: {error.strerror}.") from None
