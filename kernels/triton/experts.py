"""Routed experts: sort the routes by expert, run two grouped GEMMs, and take each token's weighted sum.

x [tokens, hidden] and expert ids [tokens, top_k] to [tokens, hidden]. A route is one token's use of one expert. The
host never learns how many tokens an expert got: the grid covers the most tiles that any routing could need, and unused
tiles exit at once. No sum is atomic, and the weighted sum adds in the router's order, so results repeat bit for bit.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Activations, Packing, Weight
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_release, pdl_wait
from glm_ray.kernels.sm90 import gemm as sm90
from glm_ray.kernels.sm90 import pack as sm90_pack
from glm_ray.kernels.sm90 import packed as sm90_packed
from glm_ray.kernels.sm90 import skinny
from glm_ray.kernels.triton.gemm import multiply
from glm_ray.kernels.triton.packed import interleave, is_packed, unpack
from glm_ray.kernels.triton.quantise import quantise
from glm_ray.kernels.triton.tiles import Tile, expert_tiles

_MAX_TRITON_TOKENS_PER_EXPERT = 13  # above this, sm90/gemm.cu is faster
_MAX_PACKED_TOKENS_PER_EXPERT = 256  # above this, it is faster to unpack an expert once, and not for each tile


@Launcher
@triton.jit(do_not_specialize=["num_routes"])
def _pack(
    expert_ids: tl.tensor,
    routes: tl.tensor,
    tiles: tl.tensor,
    num_routes: tl.tensor,
    TILE_ROWS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """A counting sort in which each program places one expert's routes, and needs no other program."""
    pdl_wait()
    expert = tl.program_id(0)
    lanes = tl.arange(0, SCAN)
    lower = tl.zeros((SCAN,), tl.int32)
    equal = tl.zeros((SCAN,), tl.int32)
    for start in range(0, num_routes, SCAN):
        ids = tl.load(expert_ids + start + lanes, start + lanes < num_routes, expert + 1)
        lower += (ids < expert).to(tl.int32)
        equal += (ids == expert).to(tl.int32)
    first = tl.sum(lower)
    stop = first + tl.sum(equal)

    # Earlier experts need at most one tile per route, and at most one part-filled tile each.
    first_tile = tl.minimum(first, first // TILE_ROWS + expert)
    stop_tile = tl.minimum(stop, stop // TILE_ROWS + expert + 1)
    for start in range(first_tile, stop_tile, 128):
        tile = start + tl.arange(0, 128)
        tile_first = tl.minimum(first + (tile - first_tile) * TILE_ROWS, stop)
        tl.store(tiles + 3 * tile, expert, tile < stop_tile)
        tl.store(tiles + 3 * tile + 1, tile_first, tile < stop_tile)
        tl.store(tiles + 3 * tile + 2, tl.minimum(tile_first + TILE_ROWS, stop), tile < stop_tile)

    for start in range(0, tl.where(first < stop, num_routes, 0), SCAN):
        ids = tl.load(expert_ids + start + lanes, start + lanes < num_routes, expert + 1)
        is_routed_here = (ids == expert).to(tl.int32)
        tl.store(routes + first + tl.cumsum(is_routed_here) - 1, start + lanes, ids == expert)
        first += tl.sum(is_routed_here)


@Launcher
@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_release()
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < HIDDEN
    total = tl.zeros((TILE,), tl.float32)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + columns, inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        route = token * TOP_K + choice
        total += tl.load(outputs + route * HIDDEN + columns, inside).to(tl.float32) * tl.load(weights + route)
    tl.store(out + token * HIDDEN + columns, total.to(out.dtype.element_ty), inside)


def pack(expert_ids: Tensor, num_experts: int, tile_rows: int) -> Packing:
    num_routes = expert_ids.numel()
    routes = expert_ids.new_empty(num_routes)
    tiles = expert_ids.new_empty((min(num_routes, num_routes // tile_rows + num_experts), 3))
    if sm90_pack.suits(expert_ids, num_experts):
        sm90_pack.pack(expert_ids, routes, tiles, tile_rows, num_experts)
    else:
        # These depend on the tile and not on the routes, so a warm-up that meets every tile meets every variant.
        scan, warps = (512, 4) if tile_rows <= 16 else (4096, 8)
        _pack((num_experts, 1), (expert_ids, routes, tiles), (tile_rows, scan), (num_routes,), warps)
    return Packing(routes, tiles, expert_ids.shape[1])


def _outputs(
    x: Activations, expert_ids: Tensor, gate_up: Weight, down: Weight, dtype: torch.dtype, limit: float | None
) -> Tensor:
    """Each route's output, before it is weighted: [tokens * top_k, hidden]."""
    tokens, num_experts = len(expert_ids), gate_up.values.shape[0]
    if skinny.suits_experts(tokens, gate_up, down, dtype):
        hidden = skinny.multiply(x, gate_up, dtype, gated=True, limit=limit, expert_ids=expert_ids)
        return skinny.multiply_down(hidden, down, expert_ids)

    tokens_per_expert = expert_ids.numel() / num_experts
    # Between the skinny GEMMs and the large one, Triton's is the fastest. The warm-up runs only powers of two, so
    # Triton gets that range only if it reaches the first power of two above the skinny GEMMs' limit.
    is_large = tokens_per_expert * max(1, 2 * skinny.MAX_EXPERT_TOKENS / tokens) > _MAX_TRITON_TOKENS_PER_EXPERT
    if is_large and sm90.suits(gate_up, dtype, gated=True) and sm90.suits(down, dtype, gated=False):
        packing, quantises = pack(expert_ids, num_experts, sm90.TILE_ROWS), down.input_group == 128
        x = sm90.multiply(x, gate_up, gated=True, limit=limit, packing=packing, quantises=quantises)
        if not quantises:
            x = quantise(x.values, down.input_group)
        return sm90.multiply(x, down, gated=False, packing=packing).values

    gate_up_tile, down_tile = expert_tiles(tokens_per_expert, gate_up, down, packed=False)
    packing = pack(expert_ids, num_experts, gate_up_tile.rows)
    hidden = multiply(x, gate_up, dtype, gate_up_tile, gated=True, limit=limit, packing=packing)
    if skinny.suits_down(gate_up_tile.rows, down, dtype):
        return skinny.multiply_down(hidden, down, expert_ids, packing)
    return multiply(quantise(hidden, down.input_group), down, dtype, down_tile, gated=False, packing=packing)


def _packed_outputs(
    x: Activations, expert_ids: Tensor, gate_up: Weight, down: Weight, dtype: torch.dtype, limit: float | None
) -> Tensor:
    """The same, if either weight is packed."""
    (tokens, top_k), num_experts = expert_ids.shape, len(gate_up.values)
    if sm90_packed.suits_skinny(tokens, dtype, gate_up, down):
        hidden = sm90_packed.multiply_skinny(x.values, gate_up, gated=True, limit=limit, expert_ids=expert_ids)
        return sm90_packed.multiply_skinny(hidden, down, gated=False, expert_ids=expert_ids)

    # As of the next power of two, so that the warm-up, which runs only those, meets every variant.
    tokens_per_expert = next_power_of_2(tokens) * top_k / num_experts
    if sm90_packed.suits(dtype, gate_up, down) and sm90_pack.suits(expert_ids, num_experts):
        shape = sm90_packed.choose_shape(tokens_per_expert, gate_up)
        packing = pack(expert_ids, num_experts, shape.rows)
        hidden = sm90_packed.multiply(interleave(x.values), gate_up, shape, gated=True, limit=limit, packing=packing)
        return sm90_packed.multiply(hidden, down, shape, gated=False, packing=packing)

    in_registers = tokens_per_expert <= _MAX_PACKED_TOKENS_PER_EXPERT
    # The unpacked experts are then at most twice the routes' neurons, so scratch grows with the tokens as planned.
    gemm = multiply if in_registers else partial(_unpack_and_multiply, max(1, tokens * top_k // gate_up.shape[1]))
    gate_up_tile, down_tile = expert_tiles(tokens_per_expert, gate_up, down, packed=in_registers)
    packing = pack(expert_ids, num_experts, gate_up_tile.rows)
    hidden = gemm(x, gate_up, dtype, gate_up_tile, gated=True, limit=limit, packing=packing)
    return gemm(quantise(hidden, down.input_group), down, dtype, down_tile, gated=False, packing=packing)


def _unpack_and_multiply(
    count: int, x: Activations, weight: Weight, dtype: torch.dtype, tile: Tile, **options: Any
) -> Tensor:
    """Unpacks each expert once, `count` at a time."""
    if not is_packed(weight):
        return multiply(x, weight, dtype, tile, **options)
    out, num_experts = None, len(weight.values)
    for first in range(0, num_experts, count):
        experts = range(first, min(first + count, num_experts))
        out = multiply(x, unpack(weight, dtype, experts), dtype, tile, first_expert=first, out=out, **options)
    assert out is not None
    return out


def routed_experts(
    x: Activations,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    dtype: torch.dtype,
    shared: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    outputs_of = _packed_outputs if is_packed(gate_up) or is_packed(down) else _outputs
    outputs = outputs_of(x, expert_ids, gate_up, down, dtype, limit)
    (tokens, top_k), width = expert_ids.shape, outputs.shape[1]
    out = outputs.new_empty((tokens, width))
    _combine((tokens, cdiv(width, 1024)), (outputs, weights, shared, out), (width, top_k, 1024))
    return out
