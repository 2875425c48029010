"""The application that holds the route during a gap. Its config says who had access, should the rollout be killed."""

from typing import Any

from ray import serve

from glm_ray.actors import closed
from glm_ray.tools.rollout.cluster import Config
from glm_ray.tools.rollout.planning.access import variables_of

_ACCESS_ARGS = ("api_key_file", "require_api_key")


def closed_config(name: str, previous: Config) -> Config:
    args = {key: value for key, value in previous.get("args", {}).items() if key in _ACCESS_ARGS}
    config = {"name": name, "import_path": f"{__name__}:build", "args": args}
    config |= {key: previous[key] for key in ("route_prefix", "runtime_env") if key in previous}
    if variables := variables_of(previous):
        config["runtime_env"] = previous.get("runtime_env", {}) | {"env_vars": variables}
    return config


def build(args: dict[str, Any]) -> serve.Application:
    """Serve lets a config have `args` only if its import path names a function."""
    return closed.application
