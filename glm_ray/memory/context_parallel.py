"""Settles `context_parallel_size: auto`. No torch.

Each doubling costs decode steps more time in exchanges, so the cache is divided no further than capacity needs.
"""

from collections.abc import Mapping

from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import Footprint, Memory, make_plans

WANTED_POOL_TOKENS = 2_000_000


def divided(settings: Settings, size: int) -> Settings:
    return settings.model_copy(update={"context_parallel_size": size})


def choose_context_parallel_size(
    settings: Settings, footprints: Mapping[int, Footprint], memory: Memory, linked_gpus: int
) -> int:
    """`footprints` are by the sizes that the settings allow. `linked_gpus` is how many neighbours NVLink joins.

    It plans every pool, so that replicas of either choose alike.
    """
    if settings.context_parallel_size:
        return settings.context_parallel_size
    sizes = [size for size in sorted(footprints) if size <= linked_gpus]
    tokens = {size: _pool_tokens(divided(settings, size), footprints[size], memory) for size in sizes}
    wanted_tokens = min(WANTED_POOL_TOKENS, max(tokens.values()))  # less, if the pool has another bound
    return next(size for size in sizes if tokens[size] >= wanted_tokens) if wanted_tokens else sizes[-1]


def _pool_tokens(settings: Settings, footprint: Footprint, memory: Memory) -> int:
    """Of the smaller pool. 0 if either doesn't fit."""
    plans = make_plans(settings, footprint, memory).values()
    return min(plan.limits.pool_tokens if plan.fits else 0 for plan in plans)
