"""Launches skinny_gemm.cu and skinny_down.cu, the GEMMs for few tokens. A step is 128 bytes of k."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Activations, Packing, Weight
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.launch import next_power_of_2
from glm_ray.kernels.runtime.nvrtc import Kernel, tensor_map
from glm_ray.kernels.sm90 import KIBIBYTES_BY_RESIDENT
from glm_ray.kernels.sm90.gemm import takes_weight, weight_format

MAX_DENSE_TOKENS, MAX_EXPERT_TOKENS = 128, 16
_MAX_DOWN_DEPTH = 2048  # a row passes through eight threads' registers
_EXPERT_TILE_ROWS = 16
_MIN_WIDE_SPLIT_STEPS = 12
_PACED_BYTES_PER_CYCLE = 1900  # a little under an H200's bandwidth
_kernel, _down_kernel = Kernel("skinny_gemm", uses_pdl=True), Kernel("skinny_down", uses_pdl=True)


class _Shape(NamedTuple):
    rows: int  # of a tile
    splits: int  # blocks that divide k
    stage_steps: int
    resident: int  # blocks on a multiprocessor


class _DownShape(NamedTuple):
    max_tiles: int  # of a block
    resident: int


def _dense_shape(tokens: int, tiles: int, steps: int, multiprocessors: int) -> _Shape:
    """k is split for as long as all blocks fit the GPU at once. More tokens need a whole multiprocessor's stages."""
    if tokens <= 16:
        tile_rows, resident = 16, 2
    elif tokens <= 32 or 16 * tiles * cdiv(tokens, 64) <= multiprocessors:
        tile_rows, resident = 32, 1
    else:
        tile_rows, resident = 64, 1
    max_splits = resident * multiprocessors // (tiles * cdiv(next_power_of_2(tokens), tile_rows))
    if tile_rows == 64:  # their parts take long to exchange
        max_splits = min(max_splits, steps // _MIN_WIDE_SPLIT_STEPS)
    splits = max((count for count in (2, 4, 8) if steps % count == 0 and count <= max_splits), default=1)
    return _Shape(tile_rows, splits, 2, resident)


def _gate_up_shape(blocks: int, steps: int, multiprocessors: int) -> _Shape:
    if blocks <= 2 * multiprocessors:
        splits = 2 if 3 * blocks <= 2 * multiprocessors and steps % 2 == 0 else 1
        return _Shape(_EXPERT_TILE_ROWS, splits, stage_steps=4, resident=2)
    return _Shape(_EXPERT_TILE_ROWS, splits=1, stage_steps=2, resident=1)


def _down_shape(tokens: int, steps: int) -> _DownShape:
    """Narrow experts need many tiles to repay a block's start, and wide ones few, or there would be too few blocks."""
    if tokens == 1:
        return _DownShape(max_tiles=min(4, cdiv(16, steps)), resident=3)
    return _DownShape(max_tiles=min(8, cdiv(24, steps)), resident=3)


def _has_few_tokens(tokens: int, weight: Tensor) -> bool:
    """Beyond one tile of rows, only if all blocks fit the GPU at once."""
    blocks = cdiv(len(weight), 64) * cdiv(tokens, 64)
    return tokens <= 64 or (tokens <= MAX_DENSE_TOKENS and blocks <= devices.multiprocessors(weight.device))


def suits_plain(x: Tensor, weight: Tensor) -> bool:
    (tokens, k), n = x.shape, len(weight)
    has_shape = n % 16 == 0 and k % 64 == 0 and x.dtype == torch.bfloat16
    return has_shape and _kernel.runs_on(x.device) and _has_few_tokens(tokens, weight)


def suits_dense(tokens: int, weight: Weight, dtype: torch.dtype, gated: bool) -> bool:
    runs = _kernel.runs_on(weight.values.device)
    return runs and _has_few_tokens(tokens, weight.values) and takes_weight(weight, dtype, gated)


def suits_down(tile_rows: int, down: Weight, dtype: torch.dtype) -> bool:
    has_shape = tile_rows == _EXPERT_TILE_ROWS and down.values.shape[2] <= _MAX_DOWN_DEPTH
    return has_shape and _down_kernel.runs_on(down.values.device) and takes_weight(down, dtype, gated=False)


def suits_experts(tokens: int, gate_up: Weight, down: Weight, dtype: torch.dtype) -> bool:
    """skinny_down.cu reads the output of skinny_gemm.cu, so an architecture that has the one has the other."""
    has_few_tokens = tokens <= MAX_EXPERT_TOKENS
    return has_few_tokens and suits_down(_EXPERT_TILE_ROWS, down, dtype) and takes_weight(gate_up, dtype, gated=True)


def _steps(weight: Weight) -> int:
    return weight.values.shape[-1] * weight.values.itemsize // 128


def _boxes(weight: Weight, gated: bool) -> bytes:
    n = weight.values.shape[-2]
    return tensor_map(weight.values, (8, 2, 1, 4), (1, n // 2, 8, 8) if gated else (1, 8, 16, 16))


def multiply(
    x: Activations,
    weight: Weight,
    dtype: torch.dtype,
    *,
    gated: bool,
    limit: float | None = None,
    bias: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> Tensor:
    n, steps, tokens = weight.values.shape[-2], _steps(weight), len(x.values)
    top_k = 0 if expert_ids is None else expert_ids.shape[1]
    tiles, multiprocessors = cdiv(n, 64), devices.multiprocessors(x.values.device)
    if top_k:
        shape = _gate_up_shape(tiles * tokens * top_k, steps, multiprocessors)
    else:
        shape = _dense_shape(tokens, tiles, steps, multiprocessors)
    out = x.values.new_empty((tokens * max(1, top_k), n // 2 if gated else n), dtype=dtype)
    steps_per_split = steps // shape.splits
    stage_steps = math.gcd(steps_per_split, shape.stage_steps)
    # These sizes are those of `Shared` in the kernel, where a static_assert checks that it fits.
    stage_bytes = stage_steps * (64 * 128 + shape.rows * 132) + 16
    other_bytes = shape.splits * cdiv(shape.rows, shape.splits) * 272 + 8 * steps_per_split + 8 * shape.rows + 528
    stages = min(
        steps_per_split // stage_steps, (KIBIBYTES_BY_RESIDENT[shape.resident] * 1024 - other_bytes) // stage_bytes
    )
    kibibytes = cdiv(stages * stage_bytes + other_bytes, 1024)
    is_paced = not top_k and shape.rows == 16
    running_blocks = min(tiles * shape.splits, shape.resident * multiprocessors)
    _kernel(
        (tiles * shape.splits, len(out) if top_k else cdiv(tokens, shape.rows)),
        kibibytes * 1024,
        (x.values, x.scale, weight.scale, bias, out, expert_ids),
        (len(out), n, math.inf if limit is None else float(limit)),
        _boxes(weight, gated),
        FORMAT=weight_format(weight),
        TOP_K=top_k,
        MAX_ROUTES=MAX_EXPERT_TOKENS * top_k,
        GATED=gated,
        IN_FLOAT32=dtype == torch.float32,
        ROWS=shape.rows,
        STEPS=steps,
        SPLITS=shape.splits,
        STAGE_STEPS=stage_steps,
        STAGES=stages,
        RESIDENT=shape.resident,
        PACE=running_blocks * 64 * 128 // _PACED_BYTES_PER_CYCLE if is_paced else 0,
        KIBIBYTES=kibibytes,
    )
    return out


def multiply_down(hidden: Tensor, weight: Weight, expert_ids: Tensor, packing: Packing | None = None) -> Tensor:
    routes, row_tiles, _ = packing or (None, None, 0)
    n, steps = weight.values.shape[1], _steps(weight)
    max_tiles, resident = _down_shape(len(expert_ids), steps)
    tiles = max(count for count in range(1, 1 + max_tiles) if n // 64 % count == 0)
    stage_steps = math.gcd(steps, 2)
    stage_bytes, other_bytes = stage_steps * 64 * 128 + 16, (steps * 132 + 4) * _EXPERT_TILE_ROWS + 256 * tiles
    # Wide inputs leave little room for the stages, so fewer blocks then share a multiprocessor.
    while resident > 1 and KIBIBYTES_BY_RESIDENT[resident] * 1024 < other_bytes + 3 * stage_bytes:
        resident -= 1
    stages = min(tiles * steps // stage_steps, (KIBIBYTES_BY_RESIDENT[resident] * 1024 - other_bytes) // stage_bytes)
    kibibytes = cdiv(stages * stage_bytes + other_bytes, 1024)
    out = hidden.new_empty((len(hidden), n))
    _down_kernel(
        (n // 64 // tiles, len(hidden if row_tiles is None else row_tiles)),
        kibibytes * 1024,
        (hidden, weight.scale, out, expert_ids, routes, row_tiles),
        (len(hidden), n),
        _boxes(weight, gated=False),
        FORMAT=weight_format(weight),
        MAX_ROUTES=MAX_EXPERT_TOKENS * expert_ids.shape[1],
        ROWS=_EXPERT_TILE_ROWS,
        STEPS=steps,
        TILES=tiles,
        IS_SORTED=packing is not None,
        STAGE_STEPS=stage_steps,
        STAGES=stages,
        KIBIBYTES=kibibytes,
    )
    return out
