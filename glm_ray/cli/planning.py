"""The memory plan of an application before any cluster exists, and the layout that suits this host."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import DEMO, TENSOR_PARALLEL_SIZES, Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.kernels.runtime import capabilities
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided
from glm_ray.memory.host import read_host_memory
from glm_ray.memory.remedies import cramped, refusal
from glm_ray.memory.sizing import Footprint, Memory, MemoryPlan, make_plans


@dataclass(frozen=True)
class Host:
    num_gpus: int
    gpu_bytes: int | None  # of the smallest
    linked_gpus: int = 1  # how many neighbours NVLink joins
    capability: int | None = None  # of the oldest. GPUs of an unknown one are taken to have FP8


@dataclass(frozen=True)
class ApplicationPlan:
    settings: Settings  # with a real device, dtype and context_parallel_size
    config: ModelConfig
    memory: Memory
    footprints: dict[int, Footprint]  # by each context_parallel_size that was measured
    pools: dict[Role, MemoryPlan]
    linked_gpus: int

    @property
    def footprint(self) -> Footprint:
        return self.footprints[self.settings.context_parallel_size or 1]

    @property
    def fits(self) -> bool:
        return all(plan.fits for plan in self.pools.values())

    @property
    def caveat(self) -> str | None:
        return cramped(self.settings, self.footprint, self.pools)

    def check_fit(self) -> None:
        """The error names the settings that would fit."""
        from glm_ray.worker.profile_run import measure

        if not self.fits:
            measure_other = partial(measure, config=self.config, has_fp8=self.footprint.has_fp8)
            raise refusal(self.settings, self.footprint, self.memory, measure_other)


def plan_application(
    settings: Settings, config: ModelConfig, host: Host, replicas: int, notify: Callable[[str], None]
) -> ApplicationPlan:
    """`replicas` counts both pools."""
    node = hardware.Node(host.num_gpus, Memory.of_host().total_bytes)
    settings = hardware.resolve(settings, config, [node], replicas, notify)

    from glm_ray.worker.profile_run import measure_each_division  # only now, since torch takes seconds to import

    memory, has_fp8 = Memory.of_host(), True
    if host.gpu_bytes and settings.device == "cuda":
        host_gpus = min(host.num_gpus, max(TENSOR_PARALLEL_SIZES))  # any more are those of other hosts
        memory = Memory(host.gpu_bytes, host_spare_bytes=read_host_memory().spare_bytes, host_gpus=host_gpus)
        has_fp8 = host.capability is None or capabilities.has_fp8(host.capability)
    footprints = measure_each_division(settings, config, has_fp8)
    size = choose_context_parallel_size(settings, footprints, memory, host.linked_gpus)
    settings = divided(settings, size)
    pools = make_plans(settings, footprints[size], memory)
    return ApplicationPlan(settings, config, memory, footprints, pools, host.linked_gpus)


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
    largest = one_process
    for layout in layouts:
        candidate = settings.model_copy(update=layout)
        with suppress(DeploymentError):  # there are too few GPUs, or the model can't be divided so
            plan = plan_application(candidate, config, host, len(candidate.roles), lambda _: None)
            if plan.settings.device == "cuda" and plan.fits and not plan.caveat:
                return layout
            if candidate.tensor_parallel_size > largest["tensor_parallel_size"]:
                largest = layout
    return largest
