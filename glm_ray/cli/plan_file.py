"""Saves a layout as a Serve config, for `glm-ray plan --write`."""

import copy
import os
from pathlib import Path
from typing import Any

import yaml

from glm_ray.cli.layouts import Layout
from glm_ray.cli.plan_report import FP8_CACHE_NOTE, needed_gpus
from glm_ray.cli.source import FILE_SUFFIXES, Source
from glm_ray.config import serve_config
from glm_ray.errors import CommandError
from glm_ray.tools.saving import check_writable, save_bytes

_HTTP_OPTIONS = {"host": "127.0.0.1", "port": 8000}
_HEADING = """\
# Written by `glm-ray plan`. docs/configuration.md explains every key.
# Needs {gpus}.
# Sessions of {context_tokens:,} tokens that run at once: {running:,}.
# To serve other machines, set http_options.host to 0.0.0.0, and set GLM_RAY_API_KEY or name an api_key_file.
"""


def check_target(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite and not path.is_dir():
        raise _exists_error(path)
    check_writable(path)
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise CommandError(f"--write saves YAML, so {path} should end in .yaml. For JSON, --json prints the plan.")


def _exists_error(path: Path) -> CommandError:
    return CommandError(f"{path} already exists. Give --write another name, or add --overwrite.")


def config_text(source: Source, layout: Layout, context_tokens: int, http_flags: dict[str, Any]) -> str:
    """The flags that were given, and what the ranking chose."""
    config: dict[str, Any] = {"http_options": _HTTP_OPTIONS | http_flags} | copy.deepcopy(source.config)
    config["applications"] = config.pop("applications")  # it reads best last
    (entry,) = config["applications"]
    entry["args"] = {"model": entry["args"]["model"]} | entry["args"] | layout.chosen | {"device": "cuda"}
    pools = [{"name": role.capitalize(), "num_replicas": count} for role, count in layout.plan.replicas.items()]
    entry["deployments"] = pools + entry.get("deployments", [])
    serve_config.check(config)
    running = layout.sessions(context_tokens).running
    heading = _HEADING.format(gpus=needed_gpus(layout.plan), context_tokens=context_tokens, running=running)
    if not layout.has_exact_cache:
        heading += f"# {FP8_CACHE_NOTE}\n"
    return heading + yaml.safe_dump(config, sort_keys=False)


def save(path: Path, text: str, overwrite: bool) -> None:
    """An old file is replaced atomically. One that appeared during the planning is kept, unless `overwrite` is set."""
    if overwrite:
        save_bytes(Path(os.path.realpath(path)), text.encode())
        return
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _exists_error(path) from None
    except OSError as error:
        raise CommandError(f"Can't write {path}: {error.strerror}.") from None
