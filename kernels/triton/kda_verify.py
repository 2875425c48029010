"""KDA for a verify step, in which each sequence has a few tokens. The shapes are those of kda.py.

It runs twice: first for the outputs, which leaves the state alone, and then to advance the state past the tokens that
were accepted. A copy of the state for each token would cost more memory, and more traffic. Programs are tiled as for a
decode, and keep their part of the matrix in registers from token to token.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import KdaWeights
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.triton.kda import DECODE_TILE_VALUES, DECODE_WARPS, convolve, kda_layout, log_decay, unit_length


@Launcher
@triton.jit
def _kda_verify(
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
    counts: tl.tensor,
    LOWEST: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    TOKENS_PER_SEQ: tl.constexpr,
    TILE_VALUES: tl.constexpr,
) -> None:
    pdl_wait()
    ALL: tl.constexpr = HEADS * WIDTH
    first, head = tl.program_id(0) * TOKENS_PER_SEQ, tl.program_id(1) * TILE_VALUES // WIDTH
    values = (tl.program_id(1) * TILE_VALUES + tl.arange(0, TILE_VALUES))[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    channels, slot = head * WIDTH + columns, tl.load(slots + first).to(tl.int64)
    matrices += slot * MATRIX_STRIDE + values * WIDTH + columns
    matrix, window = tl.load(matrices), windows + slot * WINDOW_STRIDE
    for offset in range(TOKENS_PER_SEQ if counts is None else tl.load(counts + tl.program_id(0))):
        token = first + offset
        k = unit_length(convolve(qkv, window, taps, token, first, ALL + channels, 3 * ALL, TAPS))
        v = convolve(qkv, window, taps, token, first, 2 * ALL + values, 3 * ALL, TAPS)
        matrix *= tl.exp(log_decay(forget + token * ALL + channels, forget_bias + channels, forget_rate + head, LOWEST))
        matrix += tl.load(beta + token * HEADS + head).to(tl.float32) * (v - tl.sum(matrix * k, 1, keep_dims=True)) * k
        if out is not None:
            q = unit_length(convolve(qkv, window, taps, token, first, channels, 3 * ALL, TAPS))
            tl.store(out + token * ALL + values, tl.sum(matrix * q, 1, keep_dims=True) * WIDTH**-0.5)
    if counts is not None:
        tl.store(matrices, matrix)


def kda_verify(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    slots: Tensor,
    tokens_per_seq: int,
    out: Tensor | None,
    counts: Tensor | None,
) -> None:
    tile = min(DECODE_TILE_VALUES, matrices.shape[2])
    _kda_verify(
        (slots.shape[0] // tokens_per_seq, forget.shape[1] // tile),
        (
            qkv,
            forget,
            beta,
            weights.taps,
            weights.forget_bias,
            weights.forget_rate,
            matrices,
            windows,
            slots,
            out,
            counts,
        ),
        (*kda_layout(weights, matrices, windows), matrices.stride(0), tokens_per_seq, tile),
        warps=DECODE_WARPS,
    )
