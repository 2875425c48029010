"""The memory plan of an application before any cluster exists, and the layout that suits this host."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import DEMO, MAX_STAGES, TENSOR_PARALLEL_SIZES, Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import capabilities
from glm_ray.memory import pools
from glm_ray.memory.host import HostMemory, read_host_memory
from glm_ray.memory.pools import PoolGpus, Pools, plan_pools
from glm_ray.memory.profiles import Measure, Profiles
from glm_ray.memory.remedies import Placing, check_host_cache
from glm_ray.memory.sizing import Footprint, Memory

MAX_HOST_GPUS = max(TENSOR_PARALLEL_SIZES)


@dataclass(frozen=True)
class Host:
    """The GPUs to plan for. Any more than `gpus_per_host` are those of other hosts like it."""

    num_gpus: int
    gpu_bytes: int | None  # of the smallest
    linked_gpus: int = 1  # how many neighbours NVLink joins
    capability: int | None = None  # of the oldest. GPUs of an unknown one are taken to have FP8
    gpus_per_host: int = MAX_HOST_GPUS
    is_counted: bool = True  # False: `num_gpus` is only assumed, and there may be more
    is_this_machine: bool = True
    memory_bytes: int | None = None  # of each host, if it was given
    gpu_name: str | None = None

    @property
    def has_fp8(self) -> bool:
        return self.capability is None or capabilities.has_fp8(self.capability)

    @property
    def nodes(self) -> list[hardware.Node]:
        firsts = range(0, self.num_gpus or 1, self.gpus_per_host)
        memory_bytes = Memory.of_host().total_bytes
        return [hardware.Node(min(self.gpus_per_host, self.num_gpus - first), memory_bytes) for first in firsts]

    @property
    def has_known_memory(self) -> bool:
        return self.is_this_machine or self.memory_bytes is not None

    def read_memory(self) -> HostMemory:
        """This machine's stands in for one that is not known."""
        return HostMemory(self.memory_bytes, self.memory_bytes) if self.memory_bytes else read_host_memory()

    def with_gpus(self, num_gpus: int) -> "Host":
        """So many of the same kind, on hosts of the same size."""
        return replace(self, num_gpus=num_gpus, is_counted=False)


Hosts = Mapping[Role, Host]  # pools with equal ones share them
Replicas = Mapping[Role, int]
MeasureOn = Callable[[bool], Measure]  # by whether the GPUs have FP8


def replicas_by_host(hosts: Hosts, replicas: Replicas) -> dict[Host, Replicas]:
    return {host: {role: replicas[role] for role in hosts if hosts[role] == host} for host in hosts.values()}


def count_stages(settings: Settings, replicas: Replicas) -> int:
    return sum(count * settings.for_pool(role).pipeline_parallel_size for role, count in replicas.items())


@dataclass(frozen=True)
class ApplicationPlan:
    settings: Settings  # the deployment's, with a real device and dtype
    config: ModelConfig
    pools: Pools
    hosts: Hosts
    replicas: Replicas

    @property
    def fits(self) -> bool:
        return all(pool.memory_plan.fits for pool in self.pools.values())

    @property
    def max_model_len(self) -> int:
        return min(pool.limits.max_model_len for pool in self.pools.values())

    @property
    def is_host_cache_known(self) -> bool:
        """False if that of the pool that takes prompts is `auto`, on hosts of unknown memory."""
        role = self.settings.roles[0]
        settings = self.pools[role].settings
        return self.hosts[role].has_known_memory or settings.host_cache_gib is not None or not settings.has_host_cache

    @property
    def caveat(self) -> str | None:
        return pools.caveat(self.pools)

    @property
    def num_gpus(self) -> int:
        return sum(map(self.count_gpus, replicas_by_host(self.hosts, self.replicas).values()))

    def count_gpus(self, replicas: Replicas) -> int:
        return hardware.total_gpus(self.settings, replicas) if self.settings.device == "cuda" else 0

    @cached_property
    def num_hosts(self) -> int:
        """The fewest that have its GPUs. 0 on CPU."""
        shares = replicas_by_host(self.hosts, self.replicas).items()
        return sum(self._count_hosts(host, replicas) for host, replicas in shares) if self.num_gpus else 0

    def _count_hosts(self, host: Host, replicas: Replicas) -> int:
        def suffice(count: int) -> bool:
            return not hardware.gpu_shortage(self.settings, [hardware.Node(host.gpus_per_host, 0)] * count, replicas)

        return bisect_left(range(count_stages(self.settings, replicas)), True, key=suffice)

    def check_host_cache(self) -> None:
        """Against the memory of the fullest host, if that is known."""
        for role, pool in self.pools.items():
            if not (host := self.hosts[role]).has_known_memory:
                continue
            alike = self.settings.roles_like(role)
            num_stages = count_stages(self.settings, {like: self.replicas[like] for like in alike})
            if self.settings.device == "cuda":
                num_stages = min(num_stages, host.nodes[0].gpus // hardware.stage_gpus(pool.settings))
            others = [other for other in self.pools if other not in alike and self.num_hosts <= 1]
            other_gib = sum(self.replicas[other] * (self.pools[other].settings.host_cache_gib or 0) for other in others)
            check_host_cache(pool.settings, pool.footprint, host.read_memory(), num_stages, other_gib)

    def check_fit(self) -> None:
        """The error names the settings that would fit."""
        pools.check_fit(self.pools, self._placing)

    def _placing(self, role: Role) -> Placing:
        if (host := self.hosts[role]).is_counted:
            return Placing(self.settings, host.nodes, replicas_by_host(self.hosts, self.replicas)[host], role)
        return Placing(self.settings, host.nodes[:1] * MAX_STAGES, {role: 1}, role)


def profiles_for(config: ModelConfig) -> MeasureOn:
    """It keeps what it measures."""

    @cache
    def measure_on(has_fp8: bool) -> Measure:
        def measure(settings: Settings) -> Footprint:
            from glm_ray.worker import profile_run  # only now, since torch takes seconds to import

            return profile_run.measure(settings, config, has_fp8)

        return Profiles(measure).footprint

    return measure_on


def plan_application(
    settings: Settings,
    config: ModelConfig,
    hosts: Hosts,
    replicas: Replicas,
    notify: Callable[[str], None],
    profiles: MeasureOn | None = None,
) -> ApplicationPlan:
    nodes = [node for host in dict.fromkeys(hosts.values()) for node in host.nodes]
    settings = hardware.resolve(settings, config, nodes, replicas, notify)
    measure_on = profiles or profiles_for(config)

    def gpus_of(host: Host) -> PoolGpus:
        if not host.gpu_bytes or settings.device != "cuda":
            return PoolGpus(Memory.of_host(), measure_on(True))
        memory = Memory(host.gpu_bytes, host_spare_bytes=host.read_memory().spare_bytes, host_gpus=host.nodes[0].gpus)
        return PoolGpus(memory, measure_on(host.has_fp8), host.linked_gpus)

    gpus = {host: gpus_of(host) for host in dict.fromkeys(hosts.values())}
    planned = plan_pools(settings, config, {role: gpus[host] for role, host in hosts.items()})
    return ApplicationPlan(settings, config, planned, hosts, replicas)


def plan_one_of_each(
    settings: Settings, config: ModelConfig, host: Host, profiles: MeasureOn | None = None
) -> ApplicationPlan:
    hosts, replicas = dict.fromkeys(settings.roles, host), dict.fromkeys(settings.roles, 1)
    return plan_application(settings, config, hosts, replicas, lambda _: None, profiles)


def choose_layout(settings: Settings, config: ModelConfig, host: Host) -> dict[str, Any]:
    """The settings that make one deployment of all this host's GPUs, or of as many as the model divides among.

    That is the defaults, where the host has their GPUs and they fit. If nothing fits, it is the largest layout.
    """
    one_process: dict[str, Any] = {"tensor_parallel_size": 1, "mode": "colocated"}
    if settings.model == DEMO and settings.device == "auto":  # a laptop's GPU is seldom one that the kernels support
        return one_process | {"device": "cpu"}
    if settings.device == "cpu" or not host.num_gpus:
        return one_process
    layouts = [{"tensor_parallel_size": settings.tensor_parallel_size, "mode": settings.mode}]
    layouts += [{"tensor_parallel_size": size, "mode": "colocated"} for size in reversed(TENSOR_PARALLEL_SIZES)]
    largest, profiles = one_process, profiles_for(config)
    for layout in layouts:
        candidate = settings.model_copy(update=layout)
        with suppress(DeploymentError):  # there are too few GPUs, or the model can't be divided so
            plan = plan_one_of_each(candidate, config, host, profiles)
            if plan.settings.device == "cuda" and plan.fits and not plan.caveat:
                return layout
            if candidate.tensor_parallel_size > largest["tensor_parallel_size"]:
                largest = layout
    return largest
