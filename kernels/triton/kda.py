"""KDA for decodes, the convolutions and gates that all its kernels share, and the norm of its output.

qkv [tokens, 3 * heads * width] to out [tokens, heads * width]. A decode is bound by reading and writing the float32
state matrices [heads, value, key]. A program takes a few rows of one head's matrix, so that both sums run along a row,
and works out that head's q, k and decay for itself.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels import interface
from glm_ray.kernels.interface import KdaWeights
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait, whole_tile

_L2_EPS = tl.constexpr(interface.L2_EPS)
DECODE_TILE_VALUES = 8
DECODE_WARPS = 1  # with more, the compiler divides a matrix's row between them, and every sum needs a barrier


@triton.jit
def convolve(
    qkv: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    tokens: tl.tensor,
    first_token: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The short convolution and SiLU, in float32. The tokens of earlier steps are in the sequence's window."""
    total = tl.zeros((tokens + channels).shape, tl.float32)
    for tap in tl.static_range(TAPS):
        source = tokens - (TAPS - 1) + tap
        in_window = window + (tokens - first_token + tap) * CHANNELS
        x = tl.load(tl.where(source >= first_token, qkv + source.to(tl.int64) * CHANNELS, in_window) + channels)
        total += x.to(tl.float32) * tl.load(taps + tap * CHANNELS + channels)
    return total * tl.sigmoid(total)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(forget: tl.tensor, bias: tl.tensor, rate: tl.tensor, LOWEST: tl.constexpr) -> tl.tensor:
    return LOWEST * tl.sigmoid((tl.load(forget).to(tl.float32) + tl.load(bias)) * tl.load(rate))


@Launcher
@triton.jit
def _kda_decode(
    qkv: tl.tensor,
    forget: tl.tensor,
    beta: tl.tensor,
    taps: tl.tensor,
    forget_bias: tl.tensor,
    forget_rate: tl.tensor,
    matrices: tl.tensor,
    windows: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    LOWEST: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
) -> None:
    pdl_wait()
    ALL: tl.constexpr = HEADS * WIDTH
    token, head = tl.program_id(0), tl.program_id(1) * TILE_VALUES // WIDTH
    values = (tl.program_id(1) * TILE_VALUES + tl.arange(0, TILE_VALUES))[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    channels = head * WIDTH + columns
    slot = tl.load(slots + token).to(tl.int64)
    matrices += slot * MATRIX_STRIDE + values * WIDTH + columns
    matrix = tl.load(matrices)

    window = windows + slot * WINDOW_STRIDE
    q = unit_length(convolve(qkv, window, taps, token, token, channels, 3 * ALL, TAPS))
    k = unit_length(convolve(qkv, window, taps, token, token, ALL + channels, 3 * ALL, TAPS))
    v = convolve(qkv, window, taps, token, token, 2 * ALL + values, 3 * ALL, TAPS)
    matrix *= tl.exp(log_decay(forget + token * ALL + channels, forget_bias + channels, forget_rate + head, LOWEST))
    matrix += tl.load(beta + token * HEADS + head).to(tl.float32) * (v - tl.sum(matrix * k, 1, keep_dims=True)) * k
    tl.store(matrices, matrix)
    tl.store(out + token * ALL + values, tl.sum(matrix * q, 1, keep_dims=True) * WIDTH**-0.5)


@Launcher
@triton.jit(do_not_specialize=["num_heads"])
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_heads: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    pdl_wait()
    heads = (tl.program_id(0).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    offsets, inside = heads * WIDTH + columns, heads < num_heads
    y = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + EPS) * tl.load(weight + columns)
    tl.store(out + offsets, y * tl.sigmoid(tl.load(gate + offsets, inside, 0.0).to(tl.float32)), inside)


class KdaLayout(NamedTuple):
    """The first constants of the KDA kernels, in their order."""

    lowest_log_decay: float
    taps: int
    heads: int
    width: int
    window_stride: int  # from one block of state to the next


def kda_layout(weights: KdaWeights, matrices: Tensor, windows: Tensor) -> KdaLayout:
    _, heads, width, _ = matrices.shape
    width = whole_tile(width, "linear_attn_config.head_dim")
    return KdaLayout(weights.lowest_log_decay, weights.taps.shape[0], heads, width, windows.stride(0))


def kda_decode(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    slots: Tensor,
    out: Tensor,
) -> None:
    tile = min(DECODE_TILE_VALUES, matrices.shape[2])
    _kda_decode(
        (slots.shape[0], out.shape[1] // tile),
        (qkv, forget, beta, weights.taps, weights.forget_bias, weights.forget_rate, matrices, windows, slots, out),
        (*kda_layout(weights, matrices, windows), matrices.stride(0), tile),
        warps=DECODE_WARPS,
    )


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, width, tile_heads = torch.empty_like(x), weight.shape[0], 16
    num_heads = x.numel() // width
    _gated_norm((cdiv(num_heads, tile_heads), 1), (x, gate, weight, out), (eps, width, tile_heads), (num_heads,))
    return out
