"""The API keys of a config: which one the gates can use, and which ones a change takes away."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from glm_ray.actors.exposure import is_placed
from glm_ray.api.http.key_file import KeyFile, KeyTerms, read_key_file
from glm_ray.api.http.keys import KEYS_VARIABLE
from glm_ray.errors import CommandError, DeploymentError
from glm_ray.tools.rollout.cluster import Cluster, Config


def _ingress_options(config: Config) -> Config:
    for deployment in config.get("deployments", []):
        if deployment["name"] == "Ingress":
            return deployment.get("ray_actor_options") or {}
    return {}


def variables_of(config: Config) -> dict[str, str]:
    """The environment variables that the config gives an ingress. The Ingress's override the application's."""
    ingress_environment = _ingress_options(config).get("runtime_env") or {}
    return config.get("runtime_env", {}).get("env_vars", {}) | ingress_environment.get("env_vars", {})


def _listed_keys(variables: Mapping[str, str]) -> list[bytes]:
    return [key for part in os.fsencode(variables.get(KEYS_VARIABLE, "")).split(b",") if (key := part.strip())]


def _digests(keys: Iterable[bytes]) -> set[bytes]:
    return {hashlib.sha256(key).digest() for key in keys}


def _digests_in_environment() -> set[bytes]:
    return _digests(_listed_keys(os.environ))


def _digests_in_variable(cluster: Cluster, config: Config) -> set[bytes]:
    """Of the keys that an ingress on this node would find: the config's, or else those that `ray start` had."""
    return cluster.run_as_builder(_digests_in_environment, {"runtime_env": {"env_vars": variables_of(config)}})


def _keys_file(config: Config) -> Path | None:
    name = config.get("args", {}).get("api_key_file")
    return Path(os.path.expanduser(name)).absolute() if name else None


def _keys_in_file(path: Path | None) -> dict[bytes, KeyTerms]:
    """By digest."""
    with suppress(DeploymentError):
        file = read_key_file(path) if path else KeyFile({}, {}, [])
        keys = dict.fromkeys(file.errors, KeyTerms()) | file.keys
        return {hashlib.sha256(key).digest(): terms for key, terms in keys.items()}
    return {}


def _drops_a_limit(old: KeyTerms, new: KeyTerms) -> bool:
    limits = (old.max_requests, new.max_requests), (old.best_priority, new.best_priority)
    return any(before is not None and after is None for before, after in limits)


def _waives_keys(config: Config) -> bool:
    with suppress(ValidationError):
        return not TypeAdapter(bool).validate_python(config.get("args", {}).get("require_api_key"))
    return False


def gate_key(cluster: Cluster, config: Config) -> str | None:
    """A key that the application will accept from the gates. Raises if it will want one that this command lacks."""
    if path := _keys_file(config):
        in_file = read_key_file(path).without_errors().keys
        return os.fsdecode(max(in_file, key=lambda key: in_file[key].max_requests or math.inf))  # the least limited
    keys = _listed_keys(variables_of(config)) + _listed_keys(os.environ)
    accepted = _digests_in_variable(cluster, config)
    usable = [key for key in keys if _digests([key]) <= accepted]
    if not accepted or is_placed(_ingress_options(config)):  # the ingress's node may have other keys than this one
        usable += keys
    if accepted and not usable:
        lack = "this command's key is not among them" if keys else "this command has none"
        raise CommandError(
            f"The candidate will take its API keys from the environment of `ray start`, and {lack}. "
            f"Its gates need one: set {KEYS_VARIABLE} to one of those keys for this command."
        )
    return os.fsdecode(usable[0]) if usable else None


def lost_protections(cluster: Cluster, previous: Config, candidate: Config) -> list[str]:
    """A sentence for each protection that the candidate drops. A key that only moves, as into a file, is not lost."""
    old_file, new_file = _keys_file(previous), _keys_file(candidate)
    losses = []
    new_keys = dict.fromkeys(_digests_in_variable(cluster, candidate), KeyTerms()) | _keys_in_file(new_file)
    kept = set(new_keys)
    if lost := _digests_in_variable(cluster, previous) - kept:
        losses.append(f"It removes {len(lost)} of the API keys in {KEYS_VARIABLE}.")
        if KEYS_VARIABLE not in variables_of(previous):
            losses.append("They are in the environment of `ray start`, which the config's value overrides.")
    if old_file and old_file != new_file:
        keys = _keys_in_file(old_file)
        if not keys:  # this host can't read it, or it is empty and so keeps everyone out
            losses.append(f"It removes api_key_file: {old_file}.")
        elif lost := set(keys) - kept:
            losses.append(f"It removes {len(lost)} of the API keys in {old_file}.")
        if freed := {terms.name for key, terms in keys.items() if _drops_a_limit(terms, new_keys.get(key, terms))}:
            losses.append(f"It removes a limit of these keys: {', '.join(sorted(freed))}.")
    if _waives_keys(candidate) and not _waives_keys(previous):
        losses.append("It sets require_api_key: false.")
    if losses and not (kept or new_file):
        losses.append("No key is left: ANYONE WHO CAN REACH THE SERVER CAN USE IT.")
    return losses
