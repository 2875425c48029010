"""A product for each head: x [heads, rows, k] times weights [heads, k, n], in any layout of the outer dimensions.

With few rows it is all latency, so a program fetches its weights while the kernel before it runs. cuBLAS does the rest.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import Launcher, prefetch_and_pdl_wait

_MAX_ROWS, _TILE_ROWS, _TILE_WEIGHTS = 64, 32, 16384
_DEPTHS = (64, 128, 256, 512)


@Launcher
@triton.jit(do_not_specialize=["num_rows"])
def _multiply_by_head(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    x_head_stride: tl.tensor,
    x_row_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_row_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K: tl.constexpr,
    TILES_N: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    head, depth = tl.program_id(0) // TILES_N, tl.arange(0, K)
    columns = (tl.program_id(0) % TILES_N * TILE_N + tl.arange(0, TILE_N))[None, :]
    own = prefetch_and_pdl_wait(weights + head * HEAD_STRIDE + depth[:, None] * K_STRIDE + columns * N_STRIDE, True)
    rows = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    product = tl.dot(
        tl.load(x + head * x_head_stride + rows * x_row_stride + depth[None, :], rows < num_rows, 0.0), own
    )
    tl.store(out + head * out_head_stride + rows * out_row_stride + columns, product, rows < num_rows)


def batched_gemm(x: Tensor, weights: Tensor, out: Tensor) -> None:
    (heads, rows, k), n = x.shape, weights.shape[2]
    if rows > _MAX_ROWS or k not in _DEPTHS or n % 64:
        torch.bmm(x, weights, out=out)
        return
    tile_n = min(64, _TILE_WEIGHTS // k)
    _multiply_by_head(
        (heads * n // tile_n, cdiv(rows, _TILE_ROWS)),
        (x, weights, out),
        (*weights.stride(), k, n // tile_n, _TILE_ROWS, tile_n),
        (rows, *x.stride()[:2], *out.stride()[:2]),
    )
