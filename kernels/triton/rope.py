"""Head norms, rotary positions and the write into the paged cache, straight from the fused qkv GEMM.

qkv [tokens, all heads * width] goes to q [tokens, heads, width] and cache [pages, page size, 2, key_value, width].
A program takes up to 32 heads of one token, whether query, key or value heads, and masks tell them apart.
Each element loads its rotation partner again (from L1) instead of shuffling it between lanes.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Heads
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait


@Launcher
@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    EPS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = head < Q_HEADS + 2 * KV_HEADS
    is_query = head < Q_HEADS
    is_rotated = head < Q_HEADS + KV_HEADS
    partner = tl.max_contiguous(tl.multiple_of((tl.arange(0, WIDTH) + HALF) % (2 * HALF), HALF), HALF)[None, :]

    source = qkv + (token * (Q_HEADS + 2 * KV_HEADS) + head) * WIDTH
    raw = tl.load(source + column, inside, 0.0)
    x = raw.to(tl.float32)
    other = tl.load(source + partner, inside, 0.0).to(tl.float32)
    if norms is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
        weight = norms + tl.where(is_query, 0, WIDTH)
        x *= inverse * tl.load(weight + column).to(tl.float32)
        other *= inverse * tl.load(weight + partner).to(tl.float32)

    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + column % HALF
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    rotated = tl.where(column < 2 * HALF, x * cos + other * tl.where(column < HALF, -sin, sin), x)
    y = tl.where(is_rotated, rotated.to(raw.dtype), raw)

    tl.store(queries + (token * Q_HEADS + head) * WIDTH + column, y, is_query)
    cache_index = tl.load(slot_mapping + token).to(tl.int64)
    entry = cache + cache_index // PAGE_SIZE * PAGE_STRIDE + cache_index % PAGE_SIZE * (2 * KV_HEADS * WIDTH)
    tl.store(entry + (head - Q_HEADS) * WIDTH + column, y.to(tl.float32), inside & ~is_query)  # FP8 saturates


def rope_and_store(
    qkv: Tensor,
    heads: Heads,
    norms: Tensor | None,
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> Tensor:
    tokens = qkv.shape[0]
    queries = qkv.new_empty((tokens, heads.query, heads.width))
    all_heads = heads.query + 2 * heads.key_value
    tile_heads = min(32, next_power_of_2(all_heads))
    half, page_size, page_stride = cos_sin.shape[1] // 2, cache.shape[1], cache.stride(0)
    _rope_and_store(
        (tokens, cdiv(all_heads, tile_heads)),
        (qkv, norms, cos_sin, positions, slot_mapping, cache, queries),
        (eps, heads.query, heads.key_value, heads.width, half, page_size, page_stride, tile_heads),
    )
    return queries
