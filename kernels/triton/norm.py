"""Residual addition, RMS norm and FP8 quantisation in one pass over [tokens, hidden].

A program holds a whole token in registers, so it is read once for the sum, the norm and the FP8 scales.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import Activations
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_release, prefetch_and_pdl_wait
from glm_ray.kernels.triton.quantise import empty_fp8, to_fp8

_FEW_TOKENS = 256  # their time is one program's, which more warps shorten


@triton.jit
def store_normed(
    x: tl.tensor,
    token: tl.tensor,
    weights: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    """Stores the norm of one token: plain, and quantised if `values` is given. `x` and `weights` end in zeros."""
    TILE: tl.constexpr = x.shape[0]
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS)
    y = (wide * weights.to(tl.float32)).to(x.dtype)
    tl.store(normed + token * WIDTH + columns, y, inside)
    if values is not None:
        quantised, scale = to_fp8(tl.reshape(y.to(tl.float32), (TILE_GROUPS, TILE // TILE_GROUPS)))
        tl.store(values + token * WIDTH + columns, tl.reshape(quantised, (TILE,)), inside)
        groups = tl.arange(0, TILE_GROUPS)
        tl.store(scales + token * NUM_GROUPS + groups, scale, groups < NUM_GROUPS)


class NormOutputs:
    """The outputs and the arguments of a kernel that ends in `store_normed`."""

    def __init__(self, tokens: int, weight: Tensor, eps: float, group: int | None) -> None:
        width = weight.shape[0]
        plain = weight.new_empty((tokens, width))
        values, scales = (None, None) if group is None else empty_fp8(plain, group)
        tile = next_power_of_2(width)
        group = group or width  # a group is the whole width, or else a power of two
        self.tensors = weight, plain, values, scales
        self.constants = eps, width, width // group, tile // next_power_of_2(group), tile
        self.warps = max(4, min(32 if tokens <= _FEW_TOKENS else 8, tile // 256))
        self.result = plain, Activations(plain if values is None else values, scales)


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
    TILE_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    offsets, inside = token * HIDDEN + columns, columns < HIDDEN
    pdl_release()
    weights = prefetch_and_pdl_wait(weight + columns, inside)
    x = tl.load(residual + offsets, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, inside)
    store_normed(x, token, weights, normed, values, scales, EPS, HIDDEN, NUM_GROUPS, TILE_GROUPS)


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, group: int | None
) -> tuple[Tensor, Activations]:
    tokens = residual.shape[0]
    out = NormOutputs(tokens, weight, eps, group)
    _add_rms_norm((tokens, 1), (residual, update, *out.tensors), out.constants, warps=out.warps)
    return out.result
