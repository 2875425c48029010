"""Launches skinny_gemm.cu and skinny_down.cu."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Activations, Weight
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel, tensor_map
from glm_ray.kernels.sm90.gemm import takes_weight, weight_format

MAX_DENSE_ROWS, MAX_EXPERT_ROWS = 64, 16
_MAX_DOWN_DEPTH = 2048  # a row passes through eight threads' registers
_EXPERT_TILE_ROWS = 16
_KIBIBYTES = {1: 225, 2: 112, 3: 74}  # by the blocks on a multiprocessor
_kernel, _down_kernel = Kernel("skinny_gemm", early=True), Kernel("skinny_down", early=True)


class _Shape(NamedTuple):
    rows: int
    splits: int
    stage_steps: int
    resident: int


def _dense_shape(rows: int, tiles: int, steps: int, room: int) -> _Shape:
    """k is split for as long as all blocks fit the GPU at once. More rows need a whole multiprocessor's stages."""
    tile_rows = 16 if rows <= 16 else 32 if rows <= 32 or 16 * tiles <= room else 64
    resident = 2 if rows <= 16 else 1
    splits = max((each for each in (2, 4, 8) if steps % each == 0 and each * tiles <= resident * room), default=1)
    return _Shape(tile_rows, splits, 2, resident)


def _first_shape(blocks: int, room: int) -> _Shape:
    return _Shape(_EXPERT_TILE_ROWS, 1, 4, 2) if blocks <= 2 * room else _Shape(_EXPERT_TILE_ROWS, 1, 2, 1)


def _down_shape(rows: int) -> tuple[int, int]:
    """A block's most tiles, and the blocks on a multiprocessor."""
    return (4, 3) if rows <= 2 else (12, 2) if rows <= 8 else (6, 3)


def suits_plain(x: Tensor, weight: Tensor) -> bool:
    (rows, k), n = x.shape, len(weight)
    return _kernel.runs_on(x.device) and x.dtype == torch.bfloat16 and rows <= MAX_DENSE_ROWS and n % 16 == k % 64 == 0


def suits_dense(rows: int, weight: Weight, dtype: torch.dtype, gated: bool) -> bool:
    return rows <= MAX_DENSE_ROWS and _kernel.runs_on(weight.values.device) and takes_weight(weight, dtype, gated)


def suits_experts(rows: int, gate_up: Weight, down: Weight, dtype: torch.dtype) -> bool:
    """skinny_down.cu reads the output of skinny_gemm.cu, so an architecture that has the one has the other."""
    return (
        rows <= MAX_EXPERT_ROWS
        and down.values.shape[2] <= _MAX_DOWN_DEPTH
        and _down_kernel.runs_on(down.values.device)
        and takes_weight(gate_up, dtype, gated=True)
        and takes_weight(down, dtype, gated=False)
    )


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
    n, steps, rows = weight.values.shape[-2], _steps(weight), len(x.values)
    top_k = 0 if expert_ids is None else expert_ids.shape[1]
    tiles, room = cdiv(n, 64), devices.multiprocessors(x.values.device)
    shape = _first_shape(tiles * rows * top_k, room) if top_k else _dense_shape(rows, tiles, steps, room)
    out = x.values.new_empty((rows * max(1, top_k), n // 2 if gated else n), dtype=dtype)
    own_steps = steps // shape.splits
    stage_steps = math.gcd(own_steps, shape.stage_steps)
    stage_bytes = stage_steps * (64 * 128 + shape.rows * 132) + 16
    other_bytes = shape.splits * cdiv(shape.rows, shape.splits) * 272 + 8 * own_steps + 8 * shape.rows + 528
    stages = min(own_steps // stage_steps, (_KIBIBYTES[shape.resident] * 1024 - other_bytes) // stage_bytes)
    kibibytes = cdiv(stages * stage_bytes + other_bytes, 1024)
    _kernel(
        (tiles * shape.splits, len(out) if top_k else cdiv(rows, shape.rows)),
        kibibytes * 1024,
        (x.values, x.scale, weight.scale, bias, out, expert_ids),
        (len(out), n, math.inf if limit is None else float(limit)),
        _boxes(weight, gated),
        FORMAT=weight_format(weight),
        TOP_K=top_k,
        MAX_ROUTES=MAX_EXPERT_ROWS * top_k,
        GATED=gated,
        IN_FLOAT32=dtype == torch.float32,
        ROWS=shape.rows,
        STEPS=steps,
        SPLITS=shape.splits,
        STAGE_STEPS=stage_steps,
        STAGES=stages,
        RESIDENT=shape.resident,
        KIBIBYTES=kibibytes,
    )
    return out


def multiply_down(hidden: Tensor, weight: Weight, expert_ids: Tensor) -> Tensor:
    n, steps = weight.values.shape[1], _steps(weight)
    most_tiles, resident = _down_shape(len(expert_ids))
    tiles = max(each for each in range(1, 1 + most_tiles) if n // 64 % each == 0)
    stage_steps = math.gcd(steps, 2)
    stage_bytes, other_bytes = stage_steps * 64 * 128 + 16, (steps * 132 + 4) * _EXPERT_TILE_ROWS + 256 * tiles
    while resident > 1 and _KIBIBYTES[resident] * 1024 < other_bytes + 3 * stage_bytes:  # wide rows leave little room
        resident -= 1
    stages = min(tiles * steps // stage_steps, (_KIBIBYTES[resident] * 1024 - other_bytes) // stage_bytes)
    kibibytes = cdiv(stages * stage_bytes + other_bytes, 1024)
    out = hidden.new_empty((len(hidden), n))
    _down_kernel(
        (n // 64 // tiles, len(hidden)),
        kibibytes * 1024,
        (hidden, weight.scale, out, expert_ids),
        (len(hidden), n),
        _boxes(weight, gated=False),
        FORMAT=weight_format(weight),
        MAX_ROUTES=MAX_EXPERT_ROWS * expert_ids.shape[1],
        ROWS=_EXPERT_TILE_ROWS,
        STEPS=steps,
        TILES=tiles,
        STAGE_STEPS=stage_steps,
        STAGES=stages,
        KIBIBYTES=kibibytes,
    )
    return out
