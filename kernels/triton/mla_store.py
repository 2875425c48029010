"""MLA's work between its projections: norms, rope on adjacent pairs of columns, and the cache write.

A norm needs a whole token, so one program takes one token of the fused down projection [tokens, query rank + rank +
rope width + padding], or the rope parts of all heads of one token of q [tokens, heads, width].
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import Activations, MlaCache, MlaLayout
from glm_ray.kernels.runtime.launch import (
    Launcher,
    next_power_of_2,
    pdl_release,
    pdl_wait,
    prefetch_and_pdl_wait,
    whole_tile,
)
from glm_ray.kernels.sm90 import head_gemm as sm90
from glm_ray.kernels.triton.batched_gemm import batched_gemm
from glm_ray.kernels.triton.norm import NormOutputs, store_normed


@triton.jit
def rotate_pairs(x: tl.tensor, cos_sin: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """Rotates the first ROPE columns of float32 x [any, width], by the cosines and sines at `cos_sin`."""
    pairs = 2 * tl.arange(0, x.shape[1] // 2)[None, :]
    cos, sin = tl.load(cos_sin + pairs, pairs < ROPE, 1.0), tl.load(cos_sin + pairs + 1, pairs < ROPE, 0.0)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (x.shape[0], x.shape[1]))


@Launcher
@triton.jit
def _store_mla_cache(
    projected: tl.tensor,
    cos_sin: tl.tensor,
    slot_mapping: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    QUERY_RANK: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_release()
    weights = prefetch_and_pdl_wait(weight + tl.arange(0, TILE), tl.arange(0, TILE) < QUERY_RANK)
    token = tl.program_id(0).to(tl.int64)
    projected += token * STRIDE
    query = tl.load(projected + tl.arange(0, TILE), tl.arange(0, TILE) < QUERY_RANK, 0.0)
    latent = tl.load(projected + QUERY_RANK + tl.arange(0, RANK)).to(tl.float32)
    cache_index = tl.load(slot_mapping + token).to(tl.int64)
    if cos_sin is not None:  # before the branch, so that no load waits for another
        columns = tl.arange(0, ROPE)[None, :]
        key = tl.load(projected + QUERY_RANK + RANK + columns).to(tl.float32)
        key = rotate_pairs(key, cos_sin + token * ROPE, ROPE)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS)
    if cache_index >= 0:
        page, offset = cache_index // PAGE_SIZE, cache_index % PAGE_SIZE
        tl.store(latents + page * LATENT_STRIDE + offset * RANK + tl.arange(0, RANK), latent)
        if cos_sin is not None:
            tl.store(rope_keys + page * ROPE_STRIDE + offset * ROPE + columns, key)
    store_normed(query, token, weights, normed, values, scales, EPS, QUERY_RANK, NUM_GROUPS, TILE_GROUPS)


@Launcher
@triton.jit
def _rotate_ends(
    q: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    heads, ends = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, ROPE)[None, :] - ROPE
    x = tl.load(q + (token * HEADS + heads + 1) * WIDTH + ends, heads < HEADS)
    rotated = rotate_pairs(x.to(tl.float32), cos_sin + token * ROPE, ROPE)
    tl.debug_barrier()  # a small tile is read by several warps, and written by one
    tl.store(out + token * out_token_stride + heads * out_head_stride + OUT_WIDTH + ends, rotated, heads < HEADS)


def cache_layout(cache: MlaCache) -> MlaLayout:
    latents, rope_keys = cache
    _, page_size, rank = latents.shape
    rope_width = rope_stride = 0
    if rope_keys is not None:
        rope_width, rope_stride = whole_tile(rope_keys.shape[2], "qk_rope_head_dim"), rope_keys.stride(0)
    return MlaLayout(whole_tile(rank, "kv_lora_rank"), rope_width, page_size, latents.stride(0), rope_stride)


def store_mla_cache(
    projected: Tensor,
    query_norm: Tensor,
    eps: float,
    group: int | None,
    cos_sin: Tensor | None,
    slot_mapping: Tensor,
    cache: MlaCache,
) -> tuple[Tensor, Activations]:
    tokens, stride = projected.shape
    out = NormOutputs(tokens, query_norm, eps, group)
    tensors = (projected, cos_sin, slot_mapping, *cache, *out.tensors)
    _store_mla_cache((tokens, 1), tensors, (stride, *cache_layout(cache), *out.constants), warps=out.warps)
    return out.result


def rotate_ends(q: Tensor, cos_sin: Tensor) -> None:
    _rotate_into(q, cos_sin, q)


def _rotate_into(q: Tensor, cos_sin: Tensor, out: Tensor) -> None:
    tokens, heads, width = q.shape
    constants = (heads, width, out.shape[2], cos_sin.shape[1], next_power_of_2(heads))
    _rotate_ends((tokens, 1), (q, cos_sin, out), constants, out.stride()[:2])


def absorb_queries(q: Tensor, cos_sin: Tensor | None, to_latent: Tensor, out: Tensor) -> None:
    """The last kernel that this launches waits before it lets the next start, which `mla_attention` relies on."""
    _, rank, nope_width = to_latent.shape
    if sm90.suits(len(q), to_latent, out.shape[2] - rank):
        sm90.multiply(q.transpose(0, 1), to_latent, out, cos_sin)
        return
    batched_gemm(q[..., :nope_width].transpose(0, 1), to_latent.mT, out[..., :rank])
    if cos_sin is not None:
        _rotate_into(q, cos_sin, out.transpose(0, 1))
