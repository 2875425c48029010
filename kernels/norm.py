"""Residual addition, RMS norm and FP8 quantisation in one pass over [rows, hidden].

A program holds a whole row in registers, so the row is read once for the sum, the norm and the peaks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.launch import Launcher, next_power_of_2
from glm_ray.kernels.operands import Rows
from glm_ray.kernels.quantise import empty_rows, to_fp8


@Launcher
@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    offsets = row * HIDDEN + columns
    inside = columns < HIDDEN
    x = tl.load(residual + offsets, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, inside)
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / HIDDEN + EPS)
    y = (wide * tl.load(weight + columns, inside, 0.0).to(tl.float32)).to(x.dtype)
    tl.store(normed + offsets, y, inside)
    if values is not None:
        quantised, scale = to_fp8(tl.reshape(y.to(tl.float32), (TILE_GROUPS, TILE // TILE_GROUPS)))
        tl.store(values + offsets, tl.reshape(quantised, (TILE,)), inside)
        groups = tl.arange(0, TILE_GROUPS)
        tl.store(scales + row * NUM_GROUPS + groups, scale, groups < NUM_GROUPS)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, group: int | None
) -> tuple[Tensor, Rows]:
    rows, hidden = residual.shape
    normed = torch.empty_like(residual)
    values, scales = (None, None) if group is None else empty_rows(residual, group)
    tile = next_power_of_2(hidden)
    group = group or hidden  # the whole row, or else a power of two
    tile_groups = tile // next_power_of_2(group)
    _add_rms_norm(
        (rows, 1),
        (residual, update, weight, normed, values, scales),
        (eps, hidden, hidden // group, tile, tile_groups),
        warps=8 if tile > 2048 else 4,
    )
    return normed, Rows(normed if values is None else values, scales)
