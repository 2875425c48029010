"""Grouped top-k: router logits [tokens, experts] to expert ids and weights [tokens, top_k], in one kernel.

It is compiled per scoring function, renormalisation and group count, so unused steps cost nothing.
One warp takes one token: each round's maximum and its lowest index are then single warp reductions,
with no shared memory and no barrier.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import Routing
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, prefetch_and_pdl_wait
from glm_ray.kernels.sm90 import top_k as sm90
from glm_ray.kernels.triton.ordering import LOWEST_KEY, from_key, to_key


@triton.jit
def _first_best(keys: tl.tensor, indexes: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(keys == tl.max(keys), indexes, 0x7FFFFFFF))


@triton.jit
def _drop_groups(
    keys: tl.tensor, experts: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Lower the keys of all but the KEPT groups whose two best experts add up highest."""
    group_of = experts // GROUP_SIZE
    group_keys = tl.full(keys.shape, LOWEST_KEY, tl.int32)  # each expert holds its group's key
    for group in tl.static_range(GROUPS):
        members = tl.where(group_of == group, keys, LOWEST_KEY)
        best = tl.max(members)
        second = tl.max(tl.where(experts == _first_best(members, experts), LOWEST_KEY, members))
        group_keys = tl.where(group_of == group, to_key(from_key(best) + from_key(second)), group_keys)
    kept = tl.full(keys.shape, LOWEST_KEY, tl.int32)
    for _ in tl.static_range(KEPT):
        chosen = group_of == _first_best(group_keys, group_of)
        kept = tl.where(chosen, keys, kept)
        group_keys = tl.where(chosen, LOWEST_KEY, group_keys)
    return kept


@Launcher
@triton.jit
def _grouped_top_k(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    FACTOR: tl.constexpr,
    ROUTES: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, TILE_EXPERTS)
    inside = experts < EXPERTS
    biases = prefetch_and_pdl_wait(bias + experts, inside)
    x = tl.load(logits + token * EXPERTS + experts, inside, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        peak = tl.max(x)
        total = tl.sum(tl.exp(x - peak))
        scores = tl.exp(x - peak) / total
    keys = tl.where(inside, to_key(scores + biases), LOWEST_KEY)
    if GROUPS > 1:
        keys = _drop_groups(keys, experts, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)

    choices = tl.arange(0, TILE_CHOICES)
    chosen = tl.full((TILE_CHOICES,), EXPERTS, tl.int32)
    for choice in tl.static_range(TOP_K):
        expert = _first_best(keys, experts)
        chosen = tl.where(choices == choice, expert, chosen)
        keys = tl.where(experts == expert, LOWEST_KEY, keys)

    # Scoring the few winners again is cheaper than one more reduction per round.
    x = tl.load(logits + token * EXPERTS + chosen, choices < TOP_K, float("-inf"))
    weight = tl.sigmoid(x) if SIGMOID else tl.exp(x - peak) / total
    if RENORMALISE:
        weight /= tl.sum(weight) + 1e-20
    tl.store(expert_ids + token * ROUTES + choices, chosen, choices < ROUTES)
    tl.store(weights + token * ROUTES + choices, tl.where(choices < TOP_K, weight * FACTOR, 1.0), choices < ROUTES)


def grouped_top_k(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    routes = routing.top_k + 1 if routing.adds_shared else routing.top_k
    expert_ids = logits.new_empty((tokens, routes), dtype=torch.int32)
    weights = logits.new_empty((tokens, routes))
    if sm90.suits(logits, routing):
        sm90.choose(logits, bias, routing, expert_ids, weights)
        return expert_ids, weights
    scoring = (routing.scoring == "sigmoid", routing.renormalise, routing.num_groups, routing.kept_groups)
    tile = (next_power_of_2(experts), next_power_of_2(routes))
    constants = (experts, routing.top_k, *scoring, routing.factor, routes, *tile)
    _grouped_top_k((tokens, 1), (logits, bias, expert_ids, weights), constants, warps=1)
    return expert_ids, weights
