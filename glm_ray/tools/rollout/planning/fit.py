"""Whether a candidate fits the cluster's GPUs, their memory and their power ceiling, and whether it fits twice."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.serve_config import Application
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import capabilities
from glm_ray.memory import pools
from glm_ray.memory.profiles import Measure, Profiles
from glm_ray.memory.remedies import Placing
from glm_ray.memory.sizing import Memory
from glm_ray.power.telemetry import GpuFacts, check_ceiling, count_linked
from glm_ray.tools.rollout.cluster import Cluster

_ROUNDING_SLACK = 0.01  # shards that share a GPU hold fractions of it, whose sum may fall just short of 1


class _Devices(NamedTuple):
    """The worst that a pool's ranks may get."""

    memory: Memory
    linked_gpus: int = 1
    has_fp8: bool = True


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
    replicas = hardware.wanted_replicas(application.settings, application.deployments)
    # A notice may say that the builder would wait for GPUs, which a rollout refuses to do, so none is shown yet.
    notices: list[str] = []
    settings = hardware.resolve(application.settings, model, all_nodes, replicas, notices.append, cluster.kind())
    if settings.device == "cuda" and (shortage := hardware.gpu_shortage(settings, all_nodes, replicas)):
        raise DeploymentError(f"{shortage} A rollout checks the GPUs that it will use, so add their workers first.")
    for notice in notices:
        say(notice)
    if settings.device == "cpu":
        host = _Devices(Memory(max(node.memory_bytes for node in all_nodes)))
        _check_memory(settings, model, all_nodes, replicas, dict.fromkeys(settings.roles, host))
        return (
            hardware.cpu_dtype(settings, model, all_nodes, {role: 2 * count for role, count in replicas.items()})
            is not None
        )

    usable = _free_after_deleting(cluster, nodes, leftovers + serving)
    if shortage := hardware.gpu_shortage(settings, list(usable.values()), replicas):
        raise DeploymentError(f"{shortage} That leaves out the GPUs of its neighbours.")
    survey = cache(partial(cluster.gpus, runtime_env=application.config.get("runtime_env", {})))
    devices = {role: _check_gpus(settings, role, usable, survey) for role in settings.roles}
    _check_memory(settings, model, list(usable.values()), replicas, devices)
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
    settings: Settings, role: Role, nodes: dict[str, hardware.Node], survey: Callable[[str], list[GpuFacts]]
) -> _Devices:
    """Ray may choose any GPU of a node of the pool's kind with room for a stage, so each must be under its ceiling."""
    pool = settings.for_pool(role)
    surveys = [
        survey(node_id)
        for node_id, node in nodes.items()
        if node.has(pool.accelerator_type) and node.gpus >= hardware.stage_gpus(pool)
    ]
    if not surveys:  # the pool starts with no replica, or there would have been a shortage
        shortage = hardware.gpu_shortage(settings, list(nodes.values()), {role: 1})
        raise DeploymentError(f"{shortage} A rollout checks the GPUs of one {role} replica, though it starts none.")
    if not all(surveys):
        raise DeploymentError("NVML shows no GPU on a node that has GPUs. `glm-ray doctor` there says what to do.")
    gpus = [gpu for found in surveys for gpu in found]
    check_ceiling({gpu.id: gpu.limit_watts for gpu in gpus}, pool.power_limit_ceiling_watts)
    has_fp8 = capabilities.has_fp8(min(gpu.capability for gpu in gpus))
    return _Devices(Memory(min(gpu.memory_bytes for gpu in gpus)), min(map(count_linked, surveys)), has_fp8)


def _check_memory(
    settings: Settings,
    model: ModelConfig,
    nodes: list[hardware.Node],
    replicas: Mapping[Role, int],
    devices: Mapping[Role, _Devices],
) -> None:
    from glm_ray.worker import profile_run  # only now: torch takes seconds to import

    @cache
    def measure_on(has_fp8: bool) -> Measure:
        return Profiles(partial(profile_run.measure, config=model, has_fp8=has_fp8)).footprint

    gpus = {role: pools.PoolGpus(own.memory, measure_on(own.has_fp8), own.linked_gpus) for role, own in devices.items()}
    pools.check_fit(pools.plan_pools(settings, model, gpus), partial(Placing, settings, nodes, replicas))
