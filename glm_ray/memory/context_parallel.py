"""Settles `context_parallel_size: auto`. No torch.

Each doubling costs decode steps more time in exchanges, so the cache is divided no further than capacity needs.
"""

import operator
from collections.abc import Mapping
from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import context_parallel_sizes
from glm_ray.config.settings import Role, Settings
from glm_ray.memory.profiles import Measure
from glm_ray.memory.sizing import Footprint, Memory, make_plan

WANTED_POOL_TOKENS = 2_000_000


class _Room(NamedTuple):
    """A pool of a set size may fit only because `auto` has shrunk the other two, which is not enough."""

    pool_tokens: int
    chunk_tokens: int
    num_slots: int


def divided(settings: Settings, size: int) -> Settings:
    return settings.model_copy(update={"context_parallel_size": size})


def measure_each_division(settings: Settings, config: ModelConfig, measure: Measure) -> dict[int, Footprint]:
    """By each `context_parallel_size` that the settings allow."""
    return {size: measure(divided(settings, size)) for size in context_parallel_sizes(settings, config)}


def choose_context_parallel_size(
    settings: Settings, footprints: Mapping[int, Footprint], memory: Memory, linked_gpus: int, role: Role
) -> int:
    """`footprints` are by the sizes that the settings allow. `linked_gpus` is how many neighbours NVLink joins.

    `settings` are those of the pool of `role`. Unless the pools are unlike it plans both, so that they choose alike.
    """
    if settings.context_parallel_size:
        return settings.context_parallel_size
    sizes = [size for size in sorted(footprints) if size <= linked_gpus]
    roles = (role,) if settings.has_unlike_pools else settings.roles
    rooms = {size: _room(divided(settings, size), roles, footprints[size], memory) for size in sizes}
    most = rooms[sizes[-1]]
    wanted = most._replace(pool_tokens=min(WANTED_POOL_TOKENS, most.pool_tokens))
    return next(size for size in sizes if all(map(operator.ge, rooms[size], wanted))) if most.pool_tokens else sizes[-1]


def _room(settings: Settings, roles: tuple[Role, ...], footprint: Footprint, memory: Memory) -> _Room:
    """The least of either pool. All 0 if one doesn't fit."""
    plans = [make_plan(settings, role, footprint, memory) for role in roles]
    if not all(plan.fits for plan in plans):
        return _Room(0, 0, 0)
    pools = [plan.limits for plan in plans]
    # With recurrent state the slots are a share of whatever is left, so each division would give more.
    num_slots = 0 if footprint.state_bytes else min(limits.max_num_seqs for limits in pools)
    return _Room(min(limits.pool_tokens for limits in pools), pools[0].max_prefill_tokens, num_slots)
