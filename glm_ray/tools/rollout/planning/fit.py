"""Whether a candidate fits the cluster's GPUs, their memory and their power ceiling, and whether it fits twice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Settings, pool_replicas
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import capabilities
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided, measure_each_division
from glm_ray.memory.profiles import Profiles
from glm_ray.memory.remedies import Placing, refusal
from glm_ray.memory.sizing import Memory, make_plans
from glm_ray.power.telemetry import check_ceiling, count_linked
from glm_ray.tools.rollout.cluster import Cluster

_ROUNDING_SLACK = 0.01  # shards that share a GPU hold fractions of it, whose sum may fall just short of 1


def check_fit(
    cluster: Cluster,
    application: Application,
    model: ModelConfig,
    leftovers: list[str],
    serving: list[str],
    say: Callable[[str], None],
) -> bool:
    """Returns whether it fits beside the `serving` applications. Raises if it would not fit even in their place.

    `leftovers` are deleted first in either case, so their GPUs count as free.
    """
    nodes = cluster.nodes()
    all_nodes = list(nodes.values())
    replicas = pool_replicas(application.settings, application.deployments)
    # A notice may say that the builder would wait for GPUs, which a rollout refuses to do, so none is shown yet.
    notices: list[str] = []
    settings = hardware.resolve(application.settings, model, all_nodes, replicas, notices.append, cluster.kind())
    if settings.device == "cuda" and (shortage := hardware.gpu_shortage(settings, all_nodes, replicas)):
        raise DeploymentError(f"{shortage} A rollout checks the GPUs that it will use, so add their workers first.")
    for notice in notices:
        say(notice)
    if settings.device == "cpu":
        memory = Memory(max(node.memory_bytes for node in all_nodes))
        _check_memory(settings, model, Placing(all_nodes, replicas), memory, linked_gpus=1, has_fp8=True)
        return hardware.cpu_dtype(settings, model, all_nodes, 2 * replicas) is not None

    usable = _free_after_deleting(cluster, nodes, leftovers + serving)
    if shortage := hardware.gpu_shortage(settings, list(usable.values()), replicas):
        raise DeploymentError(f"{shortage} That leaves out the GPUs of its neighbours.")
    node_ids = [node_id for node_id, node in usable.items() if not hardware.gpu_shortage(settings, [node], 1)]
    placing = Placing(list(usable.values()), replicas)
    _check_memory(settings, model, placing, *_check_gpus(cluster, application, settings, node_ids))
    spare = _free_after_deleting(cluster, nodes, leftovers)
    return not hardware.gpu_shortage(settings, list(spare.values()), replicas)


def _free_after_deleting(
    cluster: Cluster, nodes: dict[str, hardware.Node], applications: list[str]
) -> dict[str, hardware.Node]:
    """The nodes, each with only the GPUs that would be free without these applications."""
    shares = [cluster.free_gpus(), *map(cluster.held_gpus, applications)]
    return {
        node_id: replace(node, gpus=int(sum(share.get(node_id, 0) for share in shares) + _ROUNDING_SLACK))
        for node_id, node in nodes.items()
    }


def _check_gpus(
    cluster: Cluster, application: Application, settings: Settings, node_ids: list[str]
) -> tuple[Memory, int, bool]:
    """Ray may choose any GPU of these nodes, so each must be under the ceiling.

    Returns the smallest one's memory, how many of them NVLink joins on every node, and whether all have FP8.
    """
    surveys = [cluster.gpus(node_id, application.config.get("runtime_env", {})) for node_id in node_ids]
    if not all(surveys):
        raise DeploymentError("NVML shows no GPU on a node that has GPUs. `glm-ray doctor` there says what to do.")
    gpus = [gpu for survey in surveys for gpu in survey]
    check_ceiling({gpu.id: gpu.limit_watts for gpu in gpus}, settings.power_limit_ceiling_watts)
    has_fp8 = capabilities.has_fp8(min(gpu.capability for gpu in gpus))
    return Memory(min(gpu.memory_bytes for gpu in gpus)), min(map(count_linked, surveys)), has_fp8


def _check_memory(
    settings: Settings, model: ModelConfig, placing: Placing, memory: Memory, linked_gpus: int, has_fp8: bool
) -> None:
    from glm_ray.worker import profile_run  # only now: torch takes seconds to import

    measure = Profiles(partial(profile_run.measure, config=model, has_fp8=has_fp8)).footprint
    footprints = measure_each_division(settings, model, measure)
    size = choose_context_parallel_size(settings, footprints, memory, linked_gpus, settings.roles[0])
    settings, footprint = divided(settings, size), footprints[size]
    if not all(plan.fits for plan in make_plans(settings, footprint, memory).values()):
        raise refusal(settings, footprint, memory, measure, placing)
