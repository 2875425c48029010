"""The memory plan of an application before any cluster exists, and the layout that suits this host."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import DEMO, TENSOR_PARALLEL_SIZES, Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import capabilities
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided, measure_each_division
from glm_ray.memory.host import HostMemory, read_host_memory
from glm_ray.memory.profiles import Profiles
from glm_ray.memory.remedies import Placing, check_host_cache, cramped, refusal
from glm_ray.memory.sizing import Footprint, Memory, MemoryPlan, make_plans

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


@dataclass(frozen=True)
class ApplicationPlan:
    settings: Settings  # with a real device, dtype and context_parallel_size
    config: ModelConfig
    memory: Memory
    footprints: dict[int, Footprint]  # by each context_parallel_size that was measured
    pools: dict[Role, MemoryPlan]
    host: Host
    replicas: int  # of both pools
    profiles: Profiles

    @property
    def footprint(self) -> Footprint:
        return self.footprints[self.settings.context_parallel_size or 1]

    @property
    def fits(self) -> bool:
        return all(plan.fits for plan in self.pools.values())

    @property
    def max_model_len(self) -> int:
        return min(plan.limits.max_model_len for plan in self.pools.values())

    @property
    def is_host_cache_known(self) -> bool:
        """False if its size is `auto`, on hosts of unknown memory."""
        settings = self.settings
        return self.host.has_known_memory or settings.host_cache_gib is not None or not settings.has_host_cache

    @property
    def caveat(self) -> str | None:
        return cramped(self.settings, self.footprint, self.pools)

    def check_host_cache(self) -> None:
        """Against the memory of the fullest host, if that is known."""
        replicas = self.replicas
        if self.settings.device == "cuda":
            replicas = min(replicas, hardware.max_replicas(self.settings, self.host.nodes[:1]))
        if self.host.has_known_memory:
            check_host_cache(self.settings, self.footprint, self.host.read_memory(), replicas)

    def check_fit(self) -> None:
        """The error names the settings that would fit."""
        if self.fits:
            return
        nodes = self.host.nodes
        placing = Placing(nodes, self.replicas) if self.host.is_counted else Placing(nodes[:1], replicas=1)
        raise refusal(self.settings, self.footprint, self.memory, self.profiles.footprint, placing)


def profiles_for(config: ModelConfig, host: Host) -> Profiles:
    def measure(settings: Settings) -> Footprint:
        from glm_ray.worker import profile_run  # only now, since torch takes seconds to import

        return profile_run.measure(settings, config, settings.device != "cuda" or host.has_fp8)

    return Profiles(measure)


def plan_application(
    settings: Settings,
    config: ModelConfig,
    host: Host,
    replicas: int,
    notify: Callable[[str], None],
    profiles: Profiles | None = None,
) -> ApplicationPlan:
    """`replicas` counts both pools. `profiles` keeps what it measures for later calls."""
    settings = hardware.resolve(settings, config, host.nodes, replicas, notify)
    memory = Memory.of_host()
    if host.gpu_bytes and settings.device == "cuda":
        memory = Memory(host.gpu_bytes, host_spare_bytes=host.read_memory().spare_bytes, host_gpus=host.nodes[0].gpus)
    profiles = profiles or profiles_for(config, host)
    footprints = measure_each_division(settings, config, profiles.footprint)
    size = choose_context_parallel_size(settings, footprints, memory, host.linked_gpus, settings.roles[0])
    settings = divided(settings, size)
    pools = make_plans(settings, footprints[size], memory)
    return ApplicationPlan(settings, config, memory, footprints, pools, host, replicas, profiles)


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
    largest, profiles = one_process, profiles_for(config, host)
    for layout in layouts:
        candidate = settings.model_copy(update=layout)
        with suppress(DeploymentError):  # there are too few GPUs, or the model can't be divided so
            plan = plan_application(candidate, config, host, len(candidate.roles), lambda _: None, profiles)
            if plan.settings.device == "cuda" and plan.fits and not plan.caveat:
                return layout
            if candidate.tensor_parallel_size > largest["tensor_parallel_size"]:
                largest = layout
    return largest
