"""The API keys and other secrets of a config: which a change takes away, and how they stay out of what is shown."""

import os
import re
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from glm_ray.api.keys import KEYS_VARIABLE, read_keys
from glm_ray.bench.server import key_from_environment
from glm_ray.errors import DeploymentError
from glm_ray.rollout.cluster import Config
from glm_ray.rollout.configs import flatten

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_SHORTEST_SECRET = 6  # a shorter value is a flag or a count, and hiding it would garble other text


def _variables(config: Config) -> dict[str, str]:
    """Those that it gives an ingress, whose own override the application's."""
    ingress: Config = next((each for each in config.get("deployments", []) if each["name"] == "Ingress"), {})
    own = (ingress.get("ray_actor_options") or {}).get("runtime_env") or {}
    return config.get("runtime_env", {}).get("env_vars", {}) | own.get("env_vars", {})


def _listed_keys(config: Config) -> set[bytes]:
    return {key.encode() for part in _variables(config).get(KEYS_VARIABLE, "").split(",") if (key := part.strip())}


def _keys_file(config: Config) -> Path | None:
    name = config.get("args", {}).get("api_key_file")
    return Path(os.path.expanduser(name)).absolute() if name else None


def _keys_in(path: Path | None) -> set[bytes]:
    with suppress(DeploymentError):
        return set(read_keys(path)) if path else set()
    return set()


def _waives_keys(config: Config) -> bool:
    with suppress(ValidationError):
        return not TypeAdapter(bool).validate_python(config.get("args", {}).get("require_api_key"))
    return False


def own_key(config: Config) -> str | None:
    """One that the application will accept, for its gates."""
    if path := _keys_file(config):
        return read_keys(path)[0].decode("latin-1")
    return key_from_environment(_variables(config)) or key_from_environment()


def lost_protections(previous: Config, candidate: Config) -> list[str]:
    """A sentence for each. A key that only moves, as from the environment into a file, is not lost."""
    old_file, new_file, found = _keys_file(previous), _keys_file(candidate), []
    kept = _listed_keys(candidate) | _keys_in(new_file)
    if lost := _listed_keys(previous) - kept:
        found.append(f"It removes {len(lost)} of the API keys in {KEYS_VARIABLE}.")
    if old_file and old_file != new_file:
        keys = _keys_in(old_file)
        if not keys:  # this host can't read it, or it is empty and so keeps everyone out
            found.append(f"It removes api_key_file: {old_file}.")
        elif lost := keys - kept:
            found.append(f"It removes {len(lost)} of the API keys in {old_file}.")
    if _waives_keys(candidate) and not _waives_keys(previous):
        found.append("It sets require_api_key: false.")
    if found and not (kept or new_file):
        found.append(f"Unless Ray's own processes have {KEYS_VARIABLE}, ANYONE WHO CAN REACH THE SERVER CAN USE IT.")
    return found


def secrets_of(config: Config) -> set[str]:
    values = (str(value) for path, value in flatten(config) if "env_vars" in path and _SECRET_NAME.search(path[-1]))
    found = {part.strip() for value in values for part in value.split(",")}
    found = found.union(*map(secrets_of, config.get("deployments", [])))
    return {secret for secret in found if len(secret) >= _SHORTEST_SECRET}


def masked(text: str, secrets: set[str]) -> str:
    """For text that comes from Ray, whose errors may quote a `runtime_env`."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _URL_LOGIN.sub("***@", text)
