"""Reads an application's config, and compares two by what they mean, however they were written or stored."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

from ray.serve.schema import DeploymentSchema, ServeApplicationSchema

from glm_ray.config.serve_config import tidy
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.models.loader.locating import split_revision
from glm_ray.tools.rollout.cluster import Config
from glm_ray.tools.rollout.record import without_secrets

_LIVE_KEYS = ("num_replicas", "user_config")
_REVISION = ("args", "revision")

Values = dict[tuple[str, ...], Any]  # by the path of keys that leads to each


def name_of(config: Config) -> str:
    return config.get("name", "default")


def route_of(config: Config) -> str:
    return config.get("route_prefix", "/")


def as_serve_stores(application: Config, file: dict[str, Any]) -> Config:
    """Serve copies a file's top-level `logging_config` into each application that has none."""
    if application.get("logging_config") is None and file.get("logging_config") is not None:
        return application | {"logging_config": file["logging_config"]}
    return application


def revision_of(config: Config) -> tuple[str, str | None]:
    """The branch, tag or commit that the config names, and the commit if that is settled."""
    revision = config.get("args", {}).get("revision")
    return split_revision(None if revision is None else str(revision))


def at_commit(config: Config, commit: str | None) -> Config:
    """Pins the config to a commit. The branch's name stays in it, to tell an unchanged file from an edit later."""
    if commit is None:
        return config
    name, _ = revision_of(config)
    return config | {"args": config["args"] | {"revision": commit if name == commit else f"{name}@{commit}"}}


def flatten(section: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flatten(value, (*path, str(key)))
        elif value is not None:
            is_a_set = key == "additional_log_standard_attrs"  # Serve orders it anew in each process
            yield (*path, str(key)), sorted(value) if is_a_set else value


def _overrides(deployment: DeploymentSchema) -> dict[str, Any]:
    """Even an empty option replaces what the builder sets, so it gets a value that `flatten` won't drop."""
    values = deployment.model_dump(exclude_unset=True, exclude={"name"})
    return {key: "empty" if value in ({}, None) and key not in _LIVE_KEYS else value for key, value in values.items()}


def _meaning(config: Config) -> Values:
    schema = ServeApplicationSchema.model_validate(tidy(copy.deepcopy(config)))
    values = schema.model_dump(exclude={"name", "deployments"})
    values["import_path"] = schema.import_path.replace(":", ".")
    values["deployments"] = {deployment.name: _overrides(deployment) for deployment in schema.deployments}
    with suppress(DeploymentError):  # what runs may be another program, or another version of this one
        values["args"] = args = Settings.parse(schema.args).model_dump()
        for role in get_args(Role):  # a pool's `auto` replaces what it would inherit, so `flatten` must not drop it
            args[role] = {key: "auto" if value is None else value for key, value in args[role].items()}
    return dict(flatten(values))


def _changed(old: Values, new: Values) -> list[tuple[str, ...]]:
    return [path for path in sorted(old | new) if old.get(path) != new.get(path)]


def differ_only_live(previous: Config, candidate: Config) -> bool:
    """Whether Serve could make the change without restarting anything, `revision` aside."""
    changed = _changed(_meaning(previous), _meaning(candidate))
    return all(path == _REVISION or (path[0] == "deployments" and path[2] in _LIVE_KEYS) for path in changed)


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(without_secrets(value), default=str)


def differences(previous: Config, candidate: Config) -> list[str]:
    """A line for each key. Any value in a `runtime_env` may be a secret, so none is shown."""
    old, new = _meaning(previous), _meaning(candidate)
    lines = []
    for path in _changed(old, new):
        if "runtime_env" not in path:
            change = f"{_shown(old.get(path))} -> {_shown(new.get(path))}"
        elif path not in old:
            change = "added"
        elif path not in new:
            change = "removed"
        else:
            change = "changed"
        lines.append(f"{'.'.join(path)}: {change}")
    return lines
