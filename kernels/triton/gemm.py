"""out [rows, N] = x [rows, K] times weight [N, K] transposed. A row is a token, or for experts a route.

One kernel serves 16-bit, FP8 and packed weights, dense or grouped by expert. Per-channel scales are applied in the
epilogue, and block scales at each step along K. Packed weights are widened to the inputs' dtype by packed.py. With
SWIGLU, a tile's columns alternate between gate and up, so that each pair meets in one thread and only the activation
reaches memory.

Tiles of fewer than 64 rows swap the operands, to put the weight on the MMA's 64-wide side. Rows past the end repeat the
last one, which spares the main loop its masks. Consecutive programs share their rows and then their weights, so both
come from L2. tiles.py has the tile sizes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Activations, Packing, Weight
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.sm90 import gemm as sm90
from glm_ray.kernels.sm90 import packed as sm90_packed
from glm_ray.kernels.sm90 import skinny
from glm_ray.kernels.triton.packed import interleave, is_packed, load_packed_tile, operands_of, unpack
from glm_ray.kernels.triton.tiles import Tile, dense_tile

# Above these, sm90/gemm.cu is faster. With SwiGLU it has only wide tiles.
_MAX_TRITON_TOKENS, _MAX_TRITON_SWIGLU_TOKENS = 128, 512
# Above these, it is faster to unpack a matrix once, and not again for each tile of rows.
_MAX_PACKED_TOKENS, _MAX_SM90_PACKED_TOKENS = 64, 1024


@Launcher
@triton.jit(do_not_specialize=["num_rows", "first_expert", "num_experts"])
def _gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    zeros: tl.tensor,
    outer_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    tiles: tl.tensor,
    num_rows: tl.tensor,
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_CODE: tl.constexpr,
    OUTER_ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    pdl_wait()
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    SCALES_K: tl.constexpr = K // SCALE_K
    SWAPPED: tl.constexpr = TILE_M < 64
    OUT_N: tl.constexpr = N // 2 if SWIGLU else N
    TILE_OUT: tl.constexpr = TILE_N // 2 if SWIGLU else TILE_N
    UNDER_ONE_BLOCK: tl.constexpr = SCALES_K > 1 and SCALE_N % TILE_OUT == 0 and OUT_N % SCALE_N == 0
    tile_m, tile_n = tl.program_id(0) // TILES_N, tl.program_id(0) % TILES_N

    if tiles is None:
        expert, first, stop = 0, tile_m * TILE_M, num_rows
    else:
        first, stop = tl.load(tiles + 3 * tile_m + 1), tl.load(tiles + 3 * tile_m + 2)
        expert = (tl.load(tiles + 3 * tile_m) - first_expert).to(tl.int64)
        if first == stop or (expert < 0 or expert >= num_experts):
            return
    out_rows = first + tl.arange(0, TILE_M)
    live = out_rows < stop
    x_rows = tl.minimum(out_rows, stop - 1)
    if tiles is not None:
        if SWIGLU:  # the gate and up GEMM gathers from token order, and the down GEMM scatters back to it
            x_rows = tl.load(routes + x_rows) // TOP_K
        else:
            out_rows = tl.load(routes + x_rows)

    columns = tl.minimum(tile_n * TILE_N + tl.arange(0, TILE_N), N - 1)
    weight_rows = columns // 2 + columns % 2 * (N // 2) if SWIGLU else columns
    depth = tl.arange(0, TILE_K)[None, :]
    x += x_rows.to(tl.int64)[:, None] * K + depth
    if CODE is None:
        weight += expert * (N * K)
        weight += weight_rows[:, None] * K + depth
    if x_scale is not None:
        x_scale += x_rows * SCALES_K
        weight_scale += expert * (N // SCALE_N * SCALES_K)
        weight_scale += (tile_n * TILE_OUT if UNDER_ONE_BLOCK else weight_rows) // SCALE_N * SCALES_K

    total = tl.zeros((TILE_N, TILE_M) if SWAPPED else (TILE_M, TILE_N), tl.float32)
    for k in range(0, K, TILE_K):
        a = tl.load(x) if K % TILE_K == 0 else tl.load(x, depth < K - k, 0.0)
        if CODE is None:
            b = tl.load(weight) if K % TILE_K == 0 else tl.load(weight, depth < K - k, 0.0)
            weight += TILE_K
        else:
            b = load_packed_tile(
                weight, weight_scale, zeros, expert, weight_rows, k, N, K, SCALE_N, SCALE_K, CODE, SCALE_CODE, TILE_K
            ).to(a.dtype)
        left, right = (b, a) if SWAPPED else (a, b)
        if x_scale is not None and SCALES_K > 1:
            a_scale, b_scale = tl.load(x_scale + k // SCALE_K), tl.load(weight_scale + k // SCALE_K)
            if UNDER_ONE_BLOCK:  # scalars: a row then has one or two distinct factors, not one per column
                up_scale = tl.load(weight_scale + k // SCALE_K + OUT_N // SCALE_N * SCALES_K) if SWIGLU else b_scale
                b_scale = tl.where(tl.arange(0, TILE_N) % 2 == 0, b_scale, up_scale)
            left_scale, right_scale = (b_scale, a_scale) if SWAPPED else (a_scale, b_scale)
            total += tl.dot(left, tl.trans(right)) * (left_scale[:, None] * right_scale[None, :])
        else:
            total = tl.dot(left, tl.trans(right), total)
        x += TILE_K
    y = tl.trans(total) if SWAPPED else total

    if x_scale is not None and SCALES_K == 1:
        y = y * tl.load(x_scale)[:, None] * tl.load(weight_scale)[None, :]
    if outer_scale is not None:
        y *= tl.load(outer_scale + expert * (N // OUTER_ROWS) + weight_rows // OUTER_ROWS)[None, :]
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if SWIGLU:
        gate, up = tl.split(tl.reshape(y, (TILE_M, TILE_N // 2, 2)))
        if LIMIT is not None:
            gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
        y = gate * tl.sigmoid(gate) * up
    out_columns = (tile_n * TILE_OUT + tl.arange(0, TILE_OUT))[None, :]
    out += out_rows.to(tl.int64)[:, None] * OUT_N + out_columns
    tl.store(out, y.to(out.dtype.element_ty), live[:, None] & (out_columns < OUT_N))


def multiply(
    x: Activations,
    weight: Weight,
    dtype: torch.dtype,
    tile: Tile,
    *,
    gated: bool,
    limit: float | None = None,
    bias: Tensor | None = None,
    packing: Packing | None = None,
    first_expert: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """The weight may be only that of some experts, from `first_expert` on. Others' rows of `out` stay as they are."""
    n, k = weight.shape
    routes, tiles, top_k = packing or (None, None, 1)
    num_rows = (x.values if routes is None else routes).shape[0]
    num_tiles = cdiv(num_rows, tile.rows) if tiles is None else tiles.shape[0]
    if out is None:
        out = x.values.new_empty((num_rows, n // 2 if gated else n), dtype=dtype)
    block = (1, k) if weight.scale is None else weight.block
    depth, (tensors, layout) = tile.depth_bytes // x.values.itemsize, operands_of(weight)
    _gemm(
        (num_tiles * cdiv(n, tile.columns), 1),
        (x.values, x.scale, *tensors, bias, out, routes, tiles),
        (n, k, *block, *layout, weight.outer_rows, top_k, gated, limit, tile.rows, tile.columns, depth),
        (num_rows, first_expert, len(weight.values)),
        tile.warps,
        tile.stages,
    )
    return out


def _dense(x: Activations, weight: Weight, dtype: torch.dtype, gated: bool, **options: Any) -> Tensor:
    """A weight that has just been unpacked can't go to the skinny GEMM, which would fetch it too early."""
    tokens = x.values.shape[0]
    if is_packed(weight):
        if sm90_packed.suits_skinny(tokens, dtype, weight):
            return sm90_packed.multiply_skinny(x.values, weight, gated=gated, **options)
        if tokens <= _MAX_SM90_PACKED_TOKENS and sm90_packed.suits(dtype, weight):
            shape = sm90_packed.choose_shape(tokens, weight)
            return sm90_packed.multiply(interleave(x.values), weight, shape, gated=gated, **options)
        if tokens > _MAX_PACKED_TOKENS:
            weight = unpack(weight, dtype)
    elif skinny.suits_dense(tokens, weight, dtype, gated):
        return skinny.multiply(x, weight, dtype, gated=gated, **options)
    if tokens > (_MAX_TRITON_SWIGLU_TOKENS if gated else _MAX_TRITON_TOKENS) and sm90.suits(weight, dtype, gated):
        return sm90.multiply(x, weight, gated=gated, **options).values
    return multiply(x, weight, dtype, dense_tile(tokens, weight), gated=gated, **options)


def linear(x: Activations, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return _dense(x, weight, dtype, False, bias=bias)


def swiglu(x: Activations, gate_up: Weight, dtype: torch.dtype, limit: float | None = None) -> Tensor:
    return _dense(x, gate_up, dtype, True, limit=limit)


def linear_plain(x: Tensor, weight: Tensor) -> Tensor:
    if skinny.suits_plain(x, weight):
        return skinny.multiply(Activations(x), Weight(weight), x.dtype, gated=False)
    return torch.mm(x, weight.T)


def linear_float32(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiplying two 16-bit values is exact in float32, so the operands need not be widened first."""
    if out is None and skinny.suits_plain(x, weight):
        return skinny.multiply(Activations(x), Weight(weight), torch.float32, gated=False)
    return torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
