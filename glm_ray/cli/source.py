"""Turns the argument of `serve` and `plan`, a model or a file, and their flags into one Serve config."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from glm_ray.config import serve_config
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import DEMO, AdmissionSettings, Role, Settings
from glm_ray.errors import DeploymentError

FILE_SUFFIXES = (".yaml", ".yml")
_LAYOUT_KEYS = {"tensor_parallel_size", "context_parallel_size", "pipeline_parallel_size", "mode", "prefill", "decode"}


@dataclass(frozen=True)
class Source:
    config: dict[str, Any]  # with the flags applied, and checked
    path: Path | None  # None for a model
    applications: list[Application]  # glm-ray's; a file may have others too

    @property
    def leaves_layout_open(self) -> bool:
        """Whether the command may choose `tensor_parallel_size` and `mode` for this host."""
        return self.path is None and not _LAYOUT_KEYS & self.applications[0].config["args"].keys()


def config_file(argument: str | None) -> Path | None:
    """None if the argument names a model."""
    if not argument or argument == DEMO:
        return None
    path = Path(os.path.expanduser(argument))
    is_file = os.path.exists(path) or path.suffix.lower() in FILE_SUFFIXES
    return path if is_file and not os.path.isdir(path) else None


def read(
    argument: str | None,
    flags: dict[str, Any],
    application_keys: dict[str, str] | None = None,
    takes_ray_service: bool = False,
) -> Source:
    """`flags` has settings by their keys, and `application_keys` has Serve's own, such as `route_prefix`."""
    _refuse_a_checkpoints_file(argument or "")
    if path := config_file(argument):
        config = serve_config.load(path, takes_ray_service)
        serve_config.check(config)
    else:
        config, flags = serve_config.for_one_application(), flags | {"model": _model(argument, flags)}
    if flags or application_keys:
        entry = _only_entry(config, path)
        _apply_flags(entry, flags)
        entry.update(application_keys or {})
    if application_keys:
        serve_config.check(config)
    return Source(config, path, serve_config.own_applications(config))


def _refuse_a_checkpoints_file(argument: str) -> None:
    path = Path(os.path.expanduser(argument))
    if (path.name == "config.json" or path.suffix == ".safetensors") and not os.path.isdir(path):
        advice = f"folder: {path.absolute().parent}" if os.path.exists(path) else "folder, or its Hugging Face id."
        raise DeploymentError(f"{argument} is one of a model's files. Give the model's {advice}")


def _model(argument: str | None, flags: dict[str, Any]) -> str:
    if argument and "model" in flags:
        raise DeploymentError(f"The model is given twice: as {argument}, and with --model. Give one.")
    if model := argument or flags.get("model"):
        return model
    raise DeploymentError("Name a model (demo, a Hugging Face id or a folder), or a Serve config such as deploy.yaml.")


def _only_entry(config: dict[str, Any], path: Path | None) -> dict[str, Any]:
    entries = serve_config.own_entries(config)
    if len(entries) != 1:
        raise DeploymentError(
            f"Flags change one application with import_path: glm_ray.app:build, and {path} has {len(entries)}. "
            "Edit the file instead."
        )
    return entries[0]


def _apply_flags(entry: dict[str, Any], flags: dict[str, Any]) -> None:
    args = {key: value for key, value in flags.items() if key in Settings.model_fields}
    written = entry.get("args", {})
    if args.get("mode") == "colocated":
        written.pop("prefill", None)
        if "deployments" in entry:
            entry["deployments"] = [found for found in entry["deployments"] if found["name"] != "Prefill"]
    for role in get_args(Role):  # a flag for one key of a pool leaves the file's others
        if isinstance(args.get(role), dict) and isinstance(written.get(role), dict):
            args[role] = written[role] | args[role]
    entry["args"] = written | args
    if user_config := {key: value for key, value in flags.items() if key in AdmissionSettings.model_fields}:
        deployments = entry.setdefault("deployments", [])
        if not (admission := next((found for found in deployments if found["name"] == "Admission"), None)):
            deployments.append(admission := {"name": "Admission"})
        admission["user_config"] = (admission.get("user_config") or {}) | user_config
    serve_config.tidy(entry)
    _make_paths_absolute(entry["args"], given=args)


def _make_paths_absolute(args: dict[str, Any], given: dict[str, Any]) -> None:
    """A flag's path is relative to this folder, and a running cluster's processes have another."""
    for key in ("api_key_file", "chat_template"):
        if isinstance(given.get(key), str) and args[key]:
            args[key] = os.path.abspath(args[key])
    if isinstance(model := given.get("model"), str) and model != DEMO and os.path.isdir(model):
        args["model"] = os.path.abspath(model)
        args["served_model_name"] = args.get("served_model_name") or model
