"""Absorbed MLA, over all keys or DSA's selection: q [heads, tokens, rank + rope width] to [heads, tokens, rank].

Each token has its own keys, so a program takes one token, and all its heads share each tile of keys that it gathers.
One GPU has too few heads to fill the MMA's 64-wide side, so the keys lie on that side in both GEMMs. When tokens are
few, each one's keys are split between programs, and splits.py merges the parts in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, AttentionMetadata, MlaCache, Selection
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.sm90 import head_gemm
from glm_ray.kernels.sm90 import mla as sm90
from glm_ray.kernels.triton.batched_gemm import batched_gemm
from glm_ray.kernels.triton.mla_store import cache_layout
from glm_ray.kernels.triton.splits import count_splits, merge_splits
from glm_ray.kernels.triton.tiles import choose_mla_tile

MIN_SPLIT_KEYS = 64


@triton.jit
def locate(
    order: tl.tensor,
    stop: tl.tensor,
    skipped: tl.tensor,
    num_selected: tl.tensor,
    selected: tl.tensor,
    table: tl.tensor,
    POOL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where a token's keys lie in the cache. Past `stop` the last is repeated, since other entries may hold NaNs."""
    index = tl.minimum(order, stop - 1).to(tl.uint32)
    position = index + skipped
    if selected is None:
        slot_mapping = tl.load(table + position // PAGE_SIZE).to(tl.uint32) * PAGE_SIZE + position % PAGE_SIZE
    else:
        is_selected = index < num_selected
        entry = tl.load(tl.where(is_selected, selected + index // POOL, table + position // PAGE_SIZE)).to(tl.uint32)
        slot_mapping = tl.where(is_selected, entry + index % POOL, entry * PAGE_SIZE + position % PAGE_SIZE)
    return slot_mapping


@triton.jit
def count_keys(seen: tl.tensor, COUNT: tl.constexpr, POOL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A DSA token's keys are its selected pools, if any, and then the positions just before its own.

    Returns how many there are in all, and how many of them are selected.
    """
    selects = seen // POOL > COUNT
    return tl.where(selects, COUNT * POOL + seen % POOL, seen), tl.where(selects, COUNT * POOL, 0)


@triton.jit
def attend_to_keys(
    q: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    skipped: tl.tensor,
    num_selected: tl.tensor,
    selected: tl.tensor,
    table: tl.tensor,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    POOL: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_RANK: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """One token's keys from `first` to `stop`, at least one, for the heads that q [1, heads] points to.

    Returns the weighted sums as pieces [TILE_RANK, heads], the highest score, and the sum of the weights.
    """
    PIECES: tl.constexpr = RANK // TILE_RANK
    TILE_HEADS: tl.constexpr = q.shape[1]
    # FP8 widens to fp16 in one instruction, and to bf16 in several.
    dtype: tl.constexpr = tl.float16 if latents.dtype.element_ty.is_fp8() else q.dtype.element_ty
    columns, order = tl.arange(0, TILE_RANK), first + tl.arange(0, TILE_KEYS)
    queries, totals = (), ()
    for piece in tl.static_range(PIECES):
        queries += (tl.load(q + piece * TILE_RANK + columns[:, None]).to(dtype),)
        totals += (tl.zeros((TILE_RANK, TILE_HEADS), tl.float32),)
    if rope_keys is not None:
        q_rope = tl.load(q + RANK + tl.arange(0, ROPE)[:, None])
    peak = tl.full((TILE_HEADS,), float("-inf"), tl.float32)
    sums = tl.zeros((TILE_KEYS, TILE_HEADS), tl.float32)
    slot_mapping = locate(order, stop, skipped, num_selected, selected, table, POOL, PAGE_SIZE)
    for start in range(first, stop, TILE_KEYS):
        page, offset = (slot_mapping // PAGE_SIZE).to(tl.int64)[:, None], (slot_mapping % PAGE_SIZE)[:, None]
        order = start + tl.arange(0, TILE_KEYS)
        slot_mapping = locate(order + TILE_KEYS, stop, skipped, num_selected, selected, table, POOL, PAGE_SIZE)
        source, keys = latents + page * LATENT_STRIDE + offset * RANK + columns[None, :], ()
        for piece in tl.static_range(PIECES):
            keys += (tl.load(source + piece * TILE_RANK).to(dtype),)
        scores = tl.zeros((TILE_KEYS, TILE_HEADS), tl.float32)
        if rope_keys is not None:
            scores = tl.dot(
                tl.load(rope_keys + page * ROPE_STRIDE + offset * ROPE + tl.arange(0, ROPE)[None, :]), q_rope
            )
        for piece in tl.static_range(PIECES):
            scores = tl.dot(keys[piece], queries[piece], scores)
        scores = tl.where((order < stop)[:, None], scores * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, rescale = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
        peak, sums, narrow, updated = new_peak, sums * rescale + weights, weights.to(dtype), ()
        for piece in tl.static_range(PIECES):
            updated += (tl.dot(tl.trans(keys[piece]), narrow, totals[piece] * rescale),)
        totals = updated
    return totals, peak, tl.sum(sums, 0)


@Launcher
@triton.jit(do_not_specialize=["num_tokens", "num_splits", "table_width"])
def _mla_attention(
    q: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    selected: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    table_width: tl.tensor,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_RANK: tl.constexpr,
) -> None:
    pdl_wait()
    HEAD_TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, split = tl.program_id(0) // HEAD_TILES, tl.program_id(1)
    heads = tl.program_id(0) % HEAD_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    part = (token * HEADS + heads) * num_splits + split

    seen = tl.load(positions + token) + 1
    num_keys, num_selected = seen, 0
    if selected is not None:
        num_keys, num_selected = count_keys(seen, COUNT, POOL)
    split_keys = tl.cdiv(num_keys, num_splits * TILE_KEYS) * TILE_KEYS
    first, stop = split * split_keys, tl.minimum(split * split_keys + split_keys, num_keys)
    if first >= stop:
        tl.store(log_sums + part, float("-inf"), heads < HEADS)
        return

    table = page_tables + tl.load(slots + token) * table_width
    if selected is not None:
        selected += token.to(tl.int64) * COUNT
    q += (tl.minimum(heads, HEADS - 1).to(tl.int64) * num_tokens + token)[None, :] * (RANK + ROPE)
    totals, peak, weight_sum = attend_to_keys(
        q, latents, rope_keys, first, stop, seen - num_keys, num_selected, selected, table,
        RANK, ROPE, PAGE_SIZE, LATENT_STRIDE, ROPE_STRIDE, SCALE, POOL, TILE_KEYS, TILE_RANK,
    )  # fmt: skip
    columns = tl.arange(0, TILE_RANK)
    if num_splits > 1:
        tl.store(log_sums + part, peak + tl.log2(weight_sum), heads < HEADS)
    for piece in tl.static_range(RANK // TILE_RANK):
        total, out_columns = totals[piece] * (1 / weight_sum)[None, :], piece * TILE_RANK + columns[:, None]
        if num_splits > 1:
            tl.store(parts + part[None, :] * RANK + out_columns, total, (heads < HEADS)[None, :])
        else:
            tl.store(
                out + (heads.to(tl.int64) * num_tokens + token)[None, :] * RANK + out_columns,
                total,
                (heads < HEADS)[None, :],
            )


def mla_attention(
    q: Tensor,
    cache: MlaCache,
    metadata: AttentionMetadata,
    selection: Selection | None,
    scale: float,
    to_values: Tensor | None = None,
) -> Tensor:
    heads, tokens, _ = q.shape
    layout = cache_layout(cache)
    rank, is_tuned = layout.rank, sm90.suits(q, cache, layout)
    tile = choose_mla_tile(heads, q.device)
    programs = tokens * cdiv(heads, tile.heads)
    is_persistent = is_tuned and cache.latents.dtype != FP8
    splits = count_splits(tokens, sm90.resident_blocks(q.device)) if is_persistent else count_splits(programs)
    selected, pool = selection or (None, 1)
    count = 0 if selected is None else selected.shape[1]
    if count:
        splits = min(splits, cdiv(count * pool, MIN_SPLIT_KEYS))
    log2_scale = scale * math.log2(math.e)
    num_parts = tokens * heads * splits if splits > 1 else 0
    out = q.new_empty((heads, tokens, rank))
    parts, log_sums = q.new_empty((num_parts, rank), dtype=torch.float32), q.new_empty(num_parts, dtype=torch.float32)
    tensors = (q, *cache, metadata.positions, metadata.slots, metadata.page_tables, selected, out, parts, log_sums)
    integers = (tokens, splits, metadata.page_tables.shape[1])
    if is_tuned:
        # With few tokens, the kernel before is one of `absorb_queries`, and all earlier ones have ended.
        has_keys_early = to_values is not None and tokens <= head_gemm.MAX_TOKENS
        sm90.attend(tensors, integers, layout, log2_scale, heads, count, pool, has_keys_early)
    else:
        constants = (*layout, log2_scale, heads, count, pool, tile.heads, tile.keys, min(rank, tile.rank))
        _mla_attention((programs, splits), tensors, constants, integers, tile.warps, tile.stages)
    merges_later = splits > 1 and to_values is not None and head_gemm.suits_merging(tokens, to_values)
    if splits > 1 and not merges_later:
        merge_splits(parts, log_sums, out, splits)
    if to_values is None:
        return out
    values = q.new_empty((tokens, heads, to_values.shape[1])).transpose(0, 1)
    if merges_later:
        head_gemm.merge_and_multiply(parts, log_sums, splits, to_values, values)
    else:
        batched_gemm(out, to_values.mT, values)
    return values
