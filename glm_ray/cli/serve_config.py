"""Reads glm-ray's applications from a Serve config, without Ray."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from glm_ray.errors import DeploymentError, describe
from glm_ray.settings import Settings, check_deployments


class _Application(BaseModel):
    name: str = "default"
    import_path: str
    args: dict[str, Any] = {}
    deployments: list[dict[str, Any]] = []


class _Config(BaseModel):
    applications: list[_Application]


def read_applications(path: Path) -> dict[str, Settings]:
    """By name. glm-ray's own keys are checked as the server checks them; Serve's are not."""
    try:
        config = _Config.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise DeploymentError(f"Can't read {path}: {error}") from None
    except ValidationError as error:
        raise DeploymentError(
            f"{path} is not a Serve config with a list of `applications`: {describe(error)}."
        ) from None
    found = {}
    for application in config.applications:
        if application.import_path in ("glm_ray.app:build", "glm_ray.app.build"):
            found[application.name] = settings = Settings.parse(application.args)
            check_deployments(settings, {str(each.get("name")): each for each in application.deployments})
    if not found:
        raise DeploymentError(f"{path} has no application with import_path: glm_ray.app:build.")
    return found
