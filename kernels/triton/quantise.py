"""Dynamic FP8 quantisation: x [tokens, width] to FP8 values and scales [tokens, width / group].

Per-token and per-128 scales are the same job once x is seen as [tokens * width / group, group], so a
program takes as many whole groups as make about 2,048 elements.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels import interface
from glm_ray.kernels.interface import FP8, Activations
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_release, pdl_wait

_FP8_MAX = tl.constexpr(interface.FP8_MAX)
_SMALLEST_PEAK = tl.constexpr(interface.SMALLEST_PEAK)


@triton.jit
def to_fp8(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 [groups, group] to FP8 values and one scale per group."""
    scale = tl.maximum(tl.max(tl.abs(groups), 1), _SMALLEST_PEAK) / _FP8_MAX
    return (groups * (1 / scale)[:, None]).to(tl.float8e4nv), scale


@Launcher
@triton.jit(do_not_specialize=["num_groups"])
def _quantise(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    num_groups: tl.tensor,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    pdl_release()
    pdl_wait()
    groups = tl.program_id(0).to(tl.int64) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    columns = tl.arange(0, TILE_WIDTH)
    offsets = groups[:, None] * GROUP + columns[None, :]
    inside = (groups < num_groups)[:, None] & (columns < GROUP)[None, :]
    quantised, scale = to_fp8(tl.load(x + offsets, inside, 0.0).to(tl.float32))
    tl.store(values + offsets, quantised, inside)
    tl.store(scales + groups, scale, groups < num_groups)


@Launcher
@triton.jit
def _widen_pages(
    cache: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    index, offsets = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    narrow = tl.load(cache + tl.load(pages + index).to(tl.int64) * PAGE_STRIDE + offsets)
    tl.store(out + index * SIZE + offsets, narrow.to(tl.float32))


def widen_pages(cache: Tensor, pages: Tensor, out: Tensor) -> None:
    """Copies some pages of an FP8 cache [pages, ...] into the first ones of `out`, which has another dtype."""
    size = cache[0].numel()
    tile = math.gcd(size, 4096)
    _widen_pages((len(pages), size // tile), (cache, pages, out), (cache.stride(0), size, tile))


def empty_fp8(like: Tensor, group: int) -> tuple[Tensor, Tensor]:
    tokens, width = like.shape
    return torch.empty_like(like, dtype=FP8), like.new_empty((tokens, width // group), dtype=torch.float32)


def quantise(x: Tensor, group: int | None) -> Activations:
    if group is None:
        return Activations(x)
    values, scales = empty_fp8(x, group)
    tile_width = next_power_of_2(group)
    tile_groups = max(1, 2048 // tile_width)
    num_groups = scales.numel()
    grid = (cdiv(num_groups, tile_groups), 1)
    _quantise(grid, (x, values, scales), (group, tile_groups, tile_width), (num_groups,))
    return Activations(values, scales)
