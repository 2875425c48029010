"""The keys and queries of DSA's indexer: layer norm, rope, K-pool and FP8, straight from their projections.

projected [tokens, stride] goes to keys [pages, pools per page, width], and q [tokens, heads, width] to their dtype:
FP8, if the GPU has it. A program takes one token, since the norm and the scales need whole heads: all of its queries,
or the key of the pool that it ends. That pool's earlier tokens lie in this step, or in the window that the sequence
kept from the previous one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, IndexKeyWeights
from glm_ray.kernels.runtime.launch import Launcher, pdl_release, pdl_wait, whole_tile
from glm_ray.kernels.triton.mla_store import rotate_pairs
from glm_ray.kernels.triton.quantise import to_fp8


@Launcher
@triton.jit
def _store_index_keys(
    projected: tl.tensor,
    norm: tl.tensor,
    pool_bias: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_mapping: tl.tensor,
    keys: tl.tensor,
    windows: tl.tensor,
    EPS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    POOL: tl.constexpr,
    PAGE_KEYS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> None:
    pdl_release()
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    if tl.load(positions + token) % POOL != POOL - 1:
        return
    members, columns = tl.arange(0, POOL)[:, None], tl.arange(0, WIDTH)[None, :]
    tokens = token - (POOL - 1) + members
    source = projected + tokens * STRIDE
    if windows is not None:
        slot = tl.load(slots + token).to(tl.int64)
        in_step = tl.load(slots + tokens, tokens >= 0, -1) == slot
        in_window = members + tl.sum(in_step.to(tl.int32)) - 1
        source = tl.where(in_step, source, windows + slot * BLOCK_STRIDE + in_window * STRIDE)

    x = tl.load(source + columns).to(tl.float32)
    x -= tl.sum(x, 1, keep_dims=True) / WIDTH
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
    x = x * tl.load(norm + columns) + tl.load(norm + WIDTH + columns)
    if cos_sin is not None:
        x = rotate_pairs(x, cos_sin + token * ROPE, ROPE)
    if pool_bias is not None:
        gates = tl.load(source + WIDTH + columns).to(tl.float32) + tl.load(pool_bias + members * WIDTH + columns)
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        x = tl.sum(x * shares, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
    pool = tl.load(slot_mapping + token).to(tl.int64) // POOL
    tl.store(keys + pool // PAGE_KEYS * PAGE_STRIDE + pool % PAGE_KEYS * WIDTH + columns, x)


@Launcher
@triton.jit
def _index_queries(
    q: tl.tensor,
    projected: tl.tensor,
    cos_sin: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS)
    offsets = (token * HEADS + heads[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(q + offsets).to(tl.float32)
    if cos_sin is not None:
        x = rotate_pairs(x, cos_sin + token * ROPE, ROPE)
    weight = tl.load(projected + (token + 1) * STRIDE - HEADS + heads).to(tl.float32)
    if values.dtype.element_ty.is_fp8():
        x, scale = to_fp8(x)
        weight *= scale
    tl.store(values + offsets, x)
    tl.store(weights + token * HEADS + heads, weight)


def store_index_keys(
    projected: Tensor,
    weights: IndexKeyWeights,
    cos_sin: Tensor | None,
    metadata: AttentionMetadata,
    keys: Tensor,
    windows: Tensor | None,
) -> None:
    tokens, stride = projected.shape
    _, page_keys, width = keys.shape
    rope = 0 if cos_sin is None else cos_sin.shape[1]
    pool, block_stride = (1, 0) if windows is None else (windows.shape[1] + 1, windows.stride(0))
    _store_index_keys(
        (tokens, 1),
        (projected, weights.norm, weights.pool_bias, cos_sin, *metadata[:3], keys, windows),
        (
            weights.eps,
            stride,
            whole_tile(width, "index_head_dim", 32),
            rope,
            pool,
            page_keys,
            keys.stride(0),
            block_stride,
        ),
        warps=1,
    )


def index_queries(q: Tensor, projected: Tensor, cos_sin: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    tokens, heads, width = q.shape
    values, weights = torch.empty_like(q, dtype=dtype), q.new_empty((tokens, heads), dtype=torch.float32)
    constants = (
        projected.shape[1],
        whole_tile(heads, "index_n_heads"),
        width,
        0 if cos_sin is None else cos_sin.shape[1],
    )
    _index_queries((tokens, 1), (q, projected, cos_sin, values, weights), constants)
    return values, weights
