"""The cluster's GPUs: those that it has now, and whether more may come."""

import asyncio

import ray
from ray import serve
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.serve.context import _get_global_client

from glm_ray.config import hardware
from glm_ray.config.settings import Settings
from glm_ray.log import logger

_REMINDER_PERIOD_S = 30.0


def live_nodes() -> list[hardware.Node]:
    return [hardware.Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def cluster_kind() -> hardware.ClusterKind:
    """KubeRay and Ray's autoscaler give each node an instance id, the head included."""
    gcs = internal_kv_get_gcs_client()
    if is_ray_init_cluster(gcs):
        return "local"
    return "managed" if any(node.instance_id for node in gcs.get_all_node_info().values()) else "manual"


def _gpu_shortage(settings: Settings, application: str) -> str | None:
    """For the replicas that Serve wants now: their number changes without a new build."""
    client = _get_global_client(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"] if client else {}
    deployments = applications.get(application, {}).get("deployments", {})
    replicas = {role: deployments.get(role.capitalize(), {}).get("target_num_replicas", 0) for role in settings.roles}
    return hardware.gpu_shortage(settings, live_nodes(), replicas)


async def keep_reporting_gpu_shortage(settings: Settings) -> None:
    """Serve only says that replicas are slow to be scheduled."""
    application = serve.get_replica_context().app_name
    while settings.device == "cuda":
        try:
            if shortage := await asyncio.to_thread(_gpu_shortage, settings, application):
                logger.warning(hardware.waiting_for_gpus(shortage))
        except RayError as error:
            logger.info("Serve's controller did not say how many GPUs are needed: %s", type(error).__name__)
        await asyncio.sleep(_REMINDER_PERIOD_S)
