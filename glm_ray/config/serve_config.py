"""Reads a Serve config as people save it, and checks it more closely than Serve does, which ignores unknown keys."""

import io
import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import IO, Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from glm_ray.config.settings import SECTIONS, Role, Settings, check_deployments, sections_for_pool
from glm_ray.config.stray_keys import TOP, bad_settings_message, stray_keys
from glm_ray.errors import DeploymentError, describe, unknown_key

IMPORT_PATHS = ("glm_ray.app:build", "glm_ray.app.build")
# Serve replaces a proxy after three failed checks, and a dead one fails each at once. The longer timeout leaves a
# busy one the 50 s that it has under Serve's defaults.
PROXY_HEALTH_CHECKS = {"RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1", "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "16"}


@dataclass(frozen=True)
class Application:
    name: str
    settings: Settings
    config: dict[str, Any]  # its entry in `applications`

    @property
    def deployments(self) -> dict[str, dict[str, Any]]:
        return {deployment["name"]: deployment for deployment in self.config.get("deployments", [])}

    @property
    def ingress_variables(self) -> dict[str, str]:
        """The `env_vars` that an ingress gets. Its own override the application's."""
        ingress_options = self.deployments.get("Ingress", {}).get("ray_actor_options") or {}
        return _variables_in(self.config) | _variables_in(ingress_options)


def _variables_in(section: dict[str, Any]) -> dict[str, str]:
    return (section.get("runtime_env") or {}).get("env_vars") or {}


def _mappings(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def tidy(application: dict[str, Any]) -> dict[str, Any]:
    """Expands `~`, and makes numbers of quoted counts, in place."""
    for args in _mappings([application.get("args")]):
        for key in ("model", "api_key_file", "chat_template"):
            if isinstance(path := args.get(key), str) and path.startswith("~"):
                args[key] = os.path.expanduser(path)
                if key == "model":
                    args["served_model_name"] = args.get("served_model_name") or path
    for deployment in _mappings(application.get("deployments")):
        if isinstance(count := deployment.get("num_replicas"), str) and count.strip().isdecimal():
            deployment["num_replicas"] = int(count)
    return application


def _add_proxy_health_checks(config: dict[str, Any]) -> None:
    """In place, unless the config or the environment has its own. `check` refuses a section of the wrong type."""
    section = config
    for key in ("controller_options", "runtime_env", "env_vars"):
        if section.get(key) is None:
            section[key] = {}
        if not isinstance(section := section[key], dict):
            return
    for name, default in PROXY_HEALTH_CHECKS.items():
        section.setdefault(name, os.environ.get(name, default))


def for_one_application() -> dict[str, Any]:
    """The config of a glm-ray application that has no `args` yet."""
    config = {"applications": [{"name": "glm-ray", "import_path": IMPORT_PATHS[0], "args": {}}]}
    _add_proxy_health_checks(config)
    return config


class _UniqueKeysLoader(yaml.SafeLoader):
    """PyYAML's own would let a second `decode:` replace the first, with all that is in it."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in lines:
                raise yaml.YAMLError(
                    f"`{key.value}` is at line {lines[key.value]}, and again at {key.start_mark.line + 1}."
                )
            lines[key.value] = key.start_mark.line + 1
        return node


def _parse(file: IO[Any], name: str) -> Any:
    """Given text and not a file, PyYAML would quote a broken line, which may hold a key."""
    try:
        return yaml.load(file, _UniqueKeysLoader)
    except yaml.YAMLError as error:
        cause = " ".join(re.sub(r'in ".*", (?=line|position)', "at ", str(error)).split())
        raise DeploymentError(f"Can't read {name} as YAML: {cause}") from None


def _config_within(ray_service: dict[str, Any], path: Path) -> Any:
    spec = ray_service.get("spec")
    if not isinstance(spec, dict) or not isinstance(text := spec.get("serveConfigV2"), str):
        raise DeploymentError(f"{path} is a RayService, and needs its Serve config as text, after `serveConfigV2: |`.")
    return _parse(io.StringIO(text), f"the serveConfigV2 of {path}")


def load(path: Path, takes_ray_service: bool = False) -> dict[str, Any]:
    """It imports no Ray, which reads the environment on import."""
    try:
        with path.open("rb") as file:
            config = _parse(file, str(path))
    except OSError as error:
        raise DeploymentError(f"Can't read {path}: {error.strerror}.") from None
    if isinstance(config, dict) and config.get("kind") == "RayService":
        if not takes_ray_service:
            raise DeploymentError(f"{path} is a RayService, which KubeRay runs. Use: kubectl apply -f {path}")
        config = _config_within(config, path)
    if not isinstance(config, dict) or not _mappings(config.get("applications")):
        strays = stray_keys(config, SECTIONS)  # It may be a file for `vllm serve --config`.
        advice = "".join(f"\n  {key}: {text}." for key, text in strays.items() if key not in SECTIONS[TOP])
        raise DeploymentError(f"{path} is not a Serve config with a list of `applications`. See deploy.yaml.{advice}")
    _add_proxy_health_checks(config)
    for application in _mappings(config["applications"]):
        tidy(application)
    return config


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]


def _check_keys(values: Any, schema: type[BaseModel], place: str = "") -> None:
    from ray.serve.config import AutoscalingConfig

    for section in _mappings(values if isinstance(values, list) else [values]):
        if unknown := {key: value for key, value in section.items() if key not in schema.model_fields}:
            advice = {key: unknown_key(key, schema.model_fields) for key in unknown}
            role = next((role for role in get_args(Role) if section.get("name") == role.capitalize()), None)
            advice |= stray_keys(unknown, sections_for_pool(role) if role else SECTIONS)
            raise DeploymentError(bad_settings_message([f"{place}{key}: {text}" for key, text in advice.items()]))
        for key, value in section.items():
            if key == "runtime_env" and isinstance(value, dict):
                _check_runtime_env(value)
            annotation = AutoscalingConfig if key == "autoscaling_config" else schema.model_fields[key].annotation
            for model in _models_in(annotation)[:1]:
                _check_keys(value, model, f"{place}{key}.")


def _check_runtime_env(environment: dict[str, Any]) -> None:
    """Plugins add keys of their own, so only one that is nearly Ray's is refused."""
    from ray.runtime_env import RuntimeEnv

    for key in environment.keys() - RuntimeEnv.known_fields:
        if get_close_matches(str(key), RuntimeEnv.known_fields, cutoff=0.8):
            raise DeploymentError(f"Bad setting. runtime_env.{key}: {unknown_key(key, RuntimeEnv.known_fields)}.")
    if not isinstance(variables := environment.get("env_vars", {}), dict):
        raise DeploymentError("Bad setting. runtime_env.env_vars should map names to values.")
    if names := [str(name) for name, value in variables.items() if not isinstance(value, str)]:
        raise DeploymentError(f"Bad setting. runtime_env.env_vars: put the value of {', '.join(names)} in quotes.")


def check(config: dict[str, Any]) -> None:
    """Checks Serve's own keys. `args` and `user_config` are left to `own_applications`."""
    from ray.serve._private.utils import validate_route_prefix
    from ray.serve.config import AutoscalingConfig
    from ray.serve.exceptions import RayServeException
    from ray.serve.schema import ServeDeploySchema

    _check_keys(config, ServeDeploySchema)
    try:
        for application in ServeDeploySchema.model_validate(config).applications:
            validate_route_prefix(application.route_prefix)
            for deployment in application.deployments:
                if isinstance(scaling := deployment.autoscaling_config, dict):
                    bounds = {key: value for key, value in scaling.items() if key != "policy"}  # it would be imported
                    AutoscalingConfig.model_validate(bounds)
    except ValidationError as error:
        raise DeploymentError(f"Bad setting. {' '.join(describe(error, max_findings=1).split())}.") from None
    except (RayServeException, ValueError, TypeError, AttributeError) as error:  # from Serve's own validators
        raise DeploymentError(f"Bad setting. Serve says: {error}") from None


def own_entries(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for entry in config["applications"] if entry["import_path"] in IMPORT_PATHS]


def own_applications(config: dict[str, Any]) -> list[Application]:
    """glm-ray's applications in a config that has passed `check`, with their keys checked as the server does."""
    found = [
        Application(entry.get("name", "default"), Settings.parse(entry.get("args", {})), entry)
        for entry in own_entries(config)
    ]
    for application in found:
        check_deployments(application.settings, application.deployments)
    return found


def no_application_error(path: Path | None) -> DeploymentError:
    return DeploymentError(f"{path} has no application with import_path: {IMPORT_PATHS[0]}.")


def applications(config: dict[str, Any], path: Path) -> list[Application]:
    """Checks the whole config, and returns glm-ray's applications, of which there must be one."""
    check(config)
    if not (found := own_applications(config)):
        raise no_application_error(path)
    return found
