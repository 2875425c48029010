"""A GEMM for each head: x [heads, tokens, k] times weights [heads, k, n], in any layout of the outer dimensions.

With few tokens the time is all latency. So a program takes one head's weights for a few columns, over the whole of k,
and loads them while the previous kernel still runs. Larger batches go to cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, prefetch_and_pdl_wait
from glm_ray.kernels.sm90 import head_gemm as sm90

_MAX_TOKENS, _TILE_TOKENS, _TILE_WEIGHTS, _MAX_DEPTH = 64, 32, 16384, 512


@Launcher
@triton.jit(do_not_specialize=["num_tokens"])
def _batched_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    x_head_stride: tl.tensor,
    x_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K: tl.constexpr,
    TILES_N: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    head, depth = tl.program_id(0) // TILES_N, tl.arange(0, TILE_K)
    columns = (tl.program_id(0) % TILES_N * TILE_N + tl.arange(0, TILE_N))[None, :]
    weight_tile = prefetch_and_pdl_wait(
        weights + head * HEAD_STRIDE + depth[:, None] * K_STRIDE + columns * N_STRIDE, depth[:, None] < K
    )
    tokens = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    x += head * x_head_stride + tokens * x_token_stride + depth[None, :]
    result = tl.dot(tl.load(x, (tokens < num_tokens) & (depth[None, :] < K), 0.0), weight_tile)
    tl.store(out + head * out_head_stride + tokens * out_token_stride + columns, result, tokens < num_tokens)


def batched_gemm(x: Tensor, weights: Tensor, out: Tensor) -> None:
    (heads, tokens, k), n = x.shape, weights.shape[2]
    if sm90.suits(tokens, weights.mT):
        sm90.multiply(x, weights.mT, out)
        return
    if tokens > _MAX_TOKENS or k > _MAX_DEPTH or k % 64 or n % 64:
        torch.bmm(x, weights, out=out)
        return
    tile_k = next_power_of_2(k)
    tile_n = min(64, _TILE_WEIGHTS // tile_k)
    _batched_gemm(
        (heads * n // tile_n, cdiv(tokens, _TILE_TOKENS)),
        (x, weights, out),
        (*weights.stride(), k, n // tile_n, _TILE_TOKENS, tile_n, tile_k),
        (tokens, *x.stride()[:2], *out.stride()[:2]),
    )
