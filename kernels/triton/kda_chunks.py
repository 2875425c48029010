"""KDA for whole chunks, in tiles of 32 tokens. The shapes are those of kda.py.

Within a tile the recurrence is a triangular system that doesn't involve the state, so the first kernel solves all
tiles at once, convolutions and gates included. With G the running sum of log decays in the tile, it leaves

    A = beta * (k e^G)(k e^-G)^T below the diagonal      T = (I + A)^-1      P = (q e^G)(k e^-G)^T on and below it
    W = -T (beta k e^G)      U = T (beta v)      Q = q e^G      K = k e^(G_last - G)

The second carries the state S [value, key] through a sequence's tiles, in registers, with four GEMMs each:

    N = U + W S^T      out = Q S^T + P N      S = S e^G_last + N^T K

A log decay is above -5, so G, measured from the tile's middle, stays within 80, and its exponentials within float32.
That is what limits a tile's tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import KDA_TILE_TOKENS, KdaWeights, Runs
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.sm90 import kda as sm90
from glm_ray.kernels.triton.kda import convolve, kda_layout, log_decay, unit_length

_SOLVE_WARPS = 4
_CARRY_TILE_VALUES = 64
_CARRY_WARPS = 4
_CARRY_STAGES = 3


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Inverts I + `lower` by joining diagonal blocks in pairs. A power series would cancel badly when keys repeat."""
    SIZE: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < SIZE:
            corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@Launcher
@triton.jit
def _solve_tiles(
    qkv: tl.tensor,
    forget: tl.tensor,
    beta: tl.tensor,
    taps: tl.tensor,
    forget_bias: tl.tensor,
    forget_rate: tl.tensor,
    windows: tl.tensor,
    tiles: tl.tensor,
    solved: tl.tensor,
    decays: tl.tensor,
    LOWEST: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    ALL: tl.constexpr = HEADS * WIDTH
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, stop, first_token = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
    window = windows + tl.load(tiles + 4 * tile + 3).to(tl.int64) * WINDOW_STRIDE
    order, earlier, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :], tl.arange(0, WIDTH)[None, :]
    live, tokens, channels = first + order < stop, tl.minimum(first + order, stop - 1), head * WIDTH + columns
    solved += (tokens.to(tl.int64) * HEADS + head) * (4 * WIDTH + TILE)  # W, U, Q, K, P
    dtype = solved.dtype.element_ty

    logs = log_decay(forget + tokens.to(tl.int64) * ALL + channels, forget_bias + channels, forget_rate + head, LOWEST)
    logs = tl.where(live, logs, 0.0)
    middle = tl.sum(tl.where(order < TILE // 2, logs, 0.0), 0, keep_dims=True)
    last, logs = tl.sum(logs, 0, keep_dims=True), tl.cumsum(logs, 0)
    tl.store(decays + tl.program_id(0) * WIDTH + columns, tl.exp(last))
    k = unit_length(convolve(qkv, window, taps, tokens, first_token, ALL + channels, 3 * ALL, TAPS))
    tl.store(solved + 3 * WIDTH + columns, k * tl.exp(last - logs), live)
    faded, from_start = tl.exp(logs - middle), tl.exp(logs)
    restored = tl.trans(k * tl.exp(middle - logs))

    q = unit_length(convolve(qkv, window, taps, tokens, first_token, channels, 3 * ALL, TAPS))
    tl.store(solved + 2 * WIDTH + columns, q * from_start * WIDTH**-0.5, live)
    # Above the diagonal these values may overflow.
    tl.store(
        solved + 4 * WIDTH + earlier, tl.where(earlier <= order, tl.dot(q * faded, restored), 0.0) * WIDTH**-0.5, live
    )

    rate = tl.load(beta + tokens * HEADS + head).to(tl.float32)
    inverse = _inverse(tl.where(earlier < order, tl.dot(k * faded, restored), 0.0) * rate).to(dtype)
    tl.store(solved + columns, tl.dot(inverse, (k * from_start * -rate).to(dtype)), live)
    v = convolve(qkv, window, taps, tokens, first_token, 2 * ALL + channels, 3 * ALL, TAPS)
    tl.store(solved + WIDTH + columns, tl.dot(inverse, (v * rate).to(dtype)), live)


@Launcher
@triton.jit
def _carry_state(
    solved: tl.tensor,
    decays: tl.tensor,
    sequences: tl.tensor,
    segments: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    pdl_wait()
    sequence, head = sequences + 3 * tl.program_id(1), tl.program_id(0) * TILE_VALUES // WIDTH
    values = tl.program_id(0) % (WIDTH // TILE_VALUES) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    order, columns = tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    matrices += (head * WIDTH + values[:, None]) * WIDTH + columns
    state = tl.load(matrices + tl.load(sequence).to(tl.int64) * MATRIX_STRIDE)
    # Triton pipelines only the loads that feed a dot, so U is multiplied by the identity.
    identity = tl.where(values[:, None] == values[None, :], 1.0, 0.0).to(solved.dtype.element_ty)
    for segment in range(tl.load(sequence + 1), tl.load(sequence + 2)):
        first, stop = tl.load(segments + 4 * segment), tl.load(segments + 4 * segment + 1)
        first_tile = tl.load(segments + 4 * segment + 2)
        for tile in tl.range(tl.cdiv(stop - first, TILE), num_stages=STAGES):
            tokens = (first + tile * TILE + order)[:, None]
            live, token_heads = tokens < stop, tokens.to(tl.int64) * HEADS + head
            source = solved + token_heads * (4 * WIDTH + TILE)
            w = tl.load(source + columns, live, 0.0)
            u = tl.load(source + WIDTH + values[None, :], live, 0.0)
            q = tl.load(source + 2 * WIDTH + columns, live, 0.0)
            k = tl.load(source + 3 * WIDTH + columns, live, 0.0)
            p = tl.load(source + 4 * WIDTH + order[None, :], live, 0.0)
            decay = tl.load(decays + ((first_tile + tile) * HEADS + head) * WIDTH + columns)
            narrow = state.to(w.dtype)
            new = tl.dot(narrow, tl.trans(w), tl.dot(identity, tl.trans(u))).to(w.dtype)  # [values, tokens]
            result = tl.dot(new, tl.trans(p), tl.dot(narrow, tl.trans(q)))
            state = tl.dot(new, k, state * decay)
            tl.store(out + token_heads * WIDTH + values[None, :], tl.trans(result), live)
        tl.store(matrices + tl.load(segments + 4 * segment + 3).to(tl.int64) * MATRIX_STRIDE, state)


def kda_chunks(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    runs: Runs,
    out: Tensor,
) -> None:
    (_, heads, width, _), num_tiles = matrices.shape, runs.tiles.shape[0]
    solved = qkv.new_empty((qkv.shape[0], heads, 4 * width + KDA_TILE_TOKENS))
    decays = qkv.new_empty((num_tiles, heads, width), dtype=torch.float32)
    tensors = (
        qkv,
        forget,
        beta,
        weights.taps,
        weights.forget_bias,
        weights.forget_rate,
        windows,
        runs.tiles,
        solved,
        decays,
    )
    layout = kda_layout(weights, matrices, windows)
    if sm90.suits(qkv, layout.taps, width):
        sm90.solve_tiles(num_tiles * heads, tensors, layout.lowest_log_decay, heads, layout.window_stride)
    else:
        _solve_tiles((num_tiles * heads, 1), tensors, (*layout, KDA_TILE_TOKENS), warps=_SOLVE_WARPS)
    tile_values = min(_CARRY_TILE_VALUES, width)
    _carry_state(
        (heads * width // tile_values, runs.sequences.shape[0]),
        (solved, decays, runs.sequences, runs.segments, matrices, out),
        (heads, width, matrices.stride(0), KDA_TILE_TOKENS, tile_values, _CARRY_STAGES),
        warps=_CARRY_WARPS,
    )
