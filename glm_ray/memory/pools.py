"""The memory plan of each pool on its own GPUs, as `plan`, `serve` and `rollout` make it beforehand. No torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from glm_ray.config.model_config import DsaConfig, ModelConfig
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided, measure_each_division
from glm_ray.memory.profiles import Measure
from glm_ray.memory.remedies import Placing, cramped, refusal
from glm_ray.memory.sizing import Footprint, Memory, MemoryPlan, make_plan


class PoolGpus(NamedTuple):
    """What a pool's ranks run on. On CPU it is the host."""

    memory: Memory
    measure: Measure
    linked_gpus: int = 1  # how many neighbours NVLink joins


@dataclass(frozen=True)
class PoolPlan:
    role: Role
    settings: Settings  # the pool's, with a real device, dtype and context_parallel_size
    gpus: PoolGpus
    footprints: dict[int, Footprint]  # by each context_parallel_size that was measured

    @property
    def footprint(self) -> Footprint:
        return self.footprints[self.settings.context_parallel_size or 1]

    @cached_property
    def memory_plan(self) -> MemoryPlan:
        return make_plan(self.settings, self.role, self.footprint, self.gpus.memory)

    @property
    def limits(self) -> Limits:
        return self.memory_plan.limits

    @property
    def host_cache_bytes(self) -> int:
        """Of all of a replica's stages."""
        return self.limits.num_host_pages * self.footprint.host_page_bytes * self.settings.pipeline_parallel_size

    def with_settings(self, **changes: Any) -> "PoolPlan":
        """For changes that need no other profile run than those in `footprints`."""
        return replace(self, settings=self.settings.model_copy(update=changes))


Pools = Mapping[Role, PoolPlan]


def plan_pools(settings: Settings, config: ModelConfig, gpus: Mapping[Role, PoolGpus]) -> Pools:
    """`settings` are the deployment's, with a real device and dtype."""
    pools = {}
    for role in settings.roles:
        pool, (memory, measure, linked_gpus) = settings.for_pool(role), gpus[role]
        footprints = measure_each_division(pool, config, measure)
        size = choose_context_parallel_size(pool, footprints, memory, linked_gpus, role)
        pools[role] = PoolPlan(role, divided(pool, size), gpus[role], footprints)
    if isinstance(config, DsaConfig) and len({pool.footprint.has_fp8 for pool in pools.values()}) > 1:
        raise DeploymentError(
            "Only one pool's GPUs have FP8, so the two would cache this model's indexer keys in different formats. "
            "Give both an accelerator_type with FP8, or both one without."
        )
    return pools


def caveat(pools: Pools) -> str | None:
    """A warning, if `auto` had to make some pool's sizes so small that the deployment may be of no use."""
    for pool in pools.values():
        plans = {role: pools[role].memory_plan for role in pool.settings.roles_like(pool.role)}
        if warning := cramped(pool.settings, pool.footprint, plans):
            return warning
    return None


def check_fit(pools: Pools, placing_of: Callable[[Role], Placing]) -> None:
    """The error has a line for each unlike pool that doesn't fit, which names settings that would."""
    short = {pool.settings.roles_like(role): pool for role, pool in pools.items() if not pool.memory_plan.fits}
    has_fp8 = all(pool.footprint.has_fp8 for pool in pools.values())  # both pools share kv_cache_dtype
    errors = []
    for pool in short.values():
        footprint = replace(pool.footprint, has_fp8=has_fp8)
        errors.append(refusal(pool.settings, footprint, pool.gpus.memory, pool.gpus.measure, placing_of(pool.role)))
    if errors:
        raise DeploymentError("\n".join(map(str, errors)))
