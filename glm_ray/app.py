"""The Ray Serve application: `import_path: glm_ray.app:build`."""

import uuid
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from glm_ray.actors import placement
from glm_ray.actors.admission import Admission
from glm_ray.actors.autoscaling import follow_demand
from glm_ray.actors.capacity import cluster_kind, live_nodes
from glm_ray.actors.exposure import check_keys, http_host
from glm_ray.actors.ingress import Ingress
from glm_ray.actors.pool import PoolReplica
from glm_ray.api.served_model import ServedModel
from glm_ray.config import hardware
from glm_ray.config.settings import Settings, autoscaling_warnings, check_deployments, first_replicas
from glm_ray.errors import DeploymentError
from glm_ray.log import logger
from glm_ray.models.loader.locating import locate, pin_for_start
from glm_ray.replica.rank import Rank
from glm_ray.replica.replica import DRAIN_TIMEOUT_S

__all__ = ["build", "follow_demand"]

_LONGEST_STREAM_S = 3600  # a leaving ingress waits for its streams, which no other can take over
_COMMON: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "max_ongoing_requests": 100_000,  # Admission does the limiting
    "max_constructor_retry_count": 1,  # a load that failed would fail again, and takes minutes
    "health_check_period_s": 1,  # how soon Serve replaces a replica that has exited
    "health_check_timeout_s": 60,
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"enable_access_log": False},
}


def build(args: dict[str, Any]) -> serve.Application:
    return build_with(args, Rank)


def build_with(args: dict[str, Any], rank_class: type[Rank]) -> serve.Application:
    try:
        settings, deployments = _resolve(args)
    except DeploymentError as error:
        raise RayServeException(str(error)) from None  # Serve shows this class without retries or a traceback
    expects_decode = first_replicas(deployments.get("Decode", {})) > 0
    # Without this default, deleting `user_config` from a config would leave its values in force.
    admission = serve.deployment(Admission, name="Admission", user_config={}, **_COMMON).bind(settings, expects_decode)
    build_id = uuid.uuid4().hex
    pool_settings = settings.model_copy(update={"chat_template": None})  # their hosts need not have the file
    pools = [
        serve.deployment(
            PoolReplica,
            name=role.capitalize(),
            placement_group_bundles=placement.bundles(settings.for_pool(role)),
            placement_group_strategy=placement.strategy(settings.for_pool(role)),
            graceful_shutdown_timeout_s=DRAIN_TIMEOUT_S + 10,
            **_COMMON,
        ).bind(pool_settings.for_pool(role), role, admission, rank_class, build_id)
        for role in settings.roles
    ]
    ingress = serve.deployment(Ingress, name="Ingress", graceful_shutdown_timeout_s=_LONGEST_STREAM_S, **_COMMON)
    return ingress.bind(settings, admission, *pools)


def _resolve(args: dict[str, Any]) -> tuple[Settings, dict[str, dict[str, Any]]]:
    """Everything that can be refused without the weights is refused here."""
    settings = Settings.parse(args)
    if not ray.is_initialized():
        ray.init(namespace="serve")
    deployments = _configured_deployments(args)
    check_deployments(settings, deployments)
    for role in settings.roles:
        placement.check_strategy(settings.for_pool(role), role, deployments.get(role.capitalize(), {}))
    for warning in autoscaling_warnings(deployments):
        logger.warning(warning)

    settings = check_keys(settings, deployments, http_host())
    settings = pin_for_start(settings)
    model = ServedModel.read(settings, locate(settings, weights=False))

    replicas = hardware.wanted_replicas(settings, deployments)
    settings = hardware.resolve(settings, model.config, live_nodes(), replicas, logger.warning, cluster_kind())
    logger.info("Serving %s on %s in %s, %s.", model.name, settings.device, settings.dtype, settings.mode)
    return settings, deployments


def _configured_deployments(args: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The config file's `deployments`, by name. Serve gives a builder only `args`, so ask its controller."""
    client = _get_global_client(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"].values() if client else []
    unbuilt_first = sorted(applications, key=lambda found: bool(found["deployments"]))  # args may be equal
    for config in (application.get("deployed_app_config") or {} for application in unbuilt_first):
        if config.get("args") == args:
            return {deployment["name"]: deployment for deployment in config.get("deployments", [])}
    return {}
