"""Absorbed MLA over a divided cache: lists the keys that one cache holds, attends to them, and merges such parts.

q [ranks, tokens, heads, rank + rope width] is what an exchange between ranks delivers, and the partial attentions
[ranks, tokens, heads, rank + PARTIAL_TAIL] are what the next one sends, so nothing is rearranged in between. Attention
is tiled as in mla.py. When tokens are few their keys are split further, and those parts are merged like the ranks'.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import PARTIAL_TAIL, AttentionMetadata, HeldKeys, KeyLists, MlaCache, Selection
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait
from glm_ray.kernels.sm90 import mla as sm90
from glm_ray.kernels.triton.mla import MIN_SPLIT_KEYS, attend_to_keys, count_keys, locate
from glm_ray.kernels.triton.mla_store import cache_layout
from glm_ray.kernels.triton.splits import count_splits
from glm_ray.kernels.triton.tiles import choose_mla_tile

_MAX_SPLITS = 32  # the merge goes through them in turn
_LISTED_AT_ONCE = 2048
_TAIL, _MERGED_ROWS, _PARTS_AT_ONCE = (tl.constexpr(count) for count in (PARTIAL_TAIL, 2, 8))
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _log_sum_pointers(rows: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """`rows` point to partial attentions."""
    return (rows + RANK).to(tl.pointer_type(tl.float32))


@Launcher
@triton.jit(do_not_specialize=["first_token", "table_width", "first_owner", "num_owners", "pages_per_owner"])
def _list_keys(
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    selected: tl.tensor,
    page_indices: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    first_token: tl.tensor,
    table_width: tl.tensor,
    first_owner: tl.tensor,
    num_owners: tl.tensor,
    pages_per_owner: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    MAX_KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    seen = tl.load(positions + token) + 1
    num_keys, num_selected = count_keys(seen, COUNT, POOL)
    table, selected = page_tables + tl.load(slots + token) * table_width, selected + token * COUNT
    count = 0
    for start in range(0, num_keys, TILE):
        order = start + tl.arange(0, TILE)
        slot = locate(order, num_keys, seen - num_keys, num_selected, selected, table, POOL, PAGE_SIZE).to(tl.int32)
        owner, page = slot % RANKS - first_owner, slot // PAGE_SIZE
        if page_indices is not None:
            page = tl.load(page_indices + page)
        is_held = (order < num_keys) & (owner >= 0) & (owner < num_owners) & (page >= 0)
        entry = (owner * pages_per_owner + page) * (PAGE_SIZE // RANKS) + slot % PAGE_SIZE // RANKS
        tl.store(lists + row * MAX_KEYS + count + tl.cumsum(is_held.to(tl.int32), 0) - 1, entry, is_held)
        count += tl.sum(is_held.to(tl.int32))
    tl.store(counts + row, count)


@Launcher
@triton.jit(do_not_specialize=["num_tokens", "num_splits", "table_width"])
def _partial_attention(
    q: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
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
    RANK_HEADS: tl.constexpr,
    MAX_KEYS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_RANK: tl.constexpr,
) -> None:
    pdl_wait()
    HEAD_TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, split = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(1)
    heads = (tl.program_id(0) % HEAD_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS))[None, :]
    is_head, heads = heads < HEADS, tl.minimum(heads, HEADS - 1)
    rows = (heads // RANK_HEADS * num_tokens + token) * RANK_HEADS + heads % RANK_HEADS
    out += (split * num_tokens * HEADS + rows) * (RANK + _TAIL)
    columns = tl.arange(0, TILE_RANK)[:, None]

    num_keys = tl.load(counts + token)
    split_keys = tl.cdiv(num_keys, num_splits * TILE_KEYS) * TILE_KEYS
    first, stop = split * split_keys, tl.minimum(split * split_keys + split_keys, num_keys)
    if first >= stop:
        tl.store(_log_sum_pointers(out, RANK), float("-inf"), is_head)
        for piece in tl.static_range(RANK // TILE_RANK):
            tl.store(out + piece * TILE_RANK + columns, 0.0, is_head)
        return

    table = page_tables
    if lists is None:
        table += tl.load(slots + token) * table_width
    else:
        lists += token * MAX_KEYS
    totals, peak, weight_sum = attend_to_keys(
        q + rows * (RANK + ROPE), latents, rope_keys, first, stop, 0, num_keys, lists, table,
        RANK, ROPE, PAGE_SIZE, LATENT_STRIDE, ROPE_STRIDE, SCALE, 1, TILE_KEYS, TILE_RANK,
    )  # fmt: skip
    tl.store(_log_sum_pointers(out, RANK), (peak + tl.log2(weight_sum))[None, :], is_head)
    for piece in tl.static_range(RANK // TILE_RANK):
        tl.store(out + piece * TILE_RANK + columns, totals[piece] * (1 / weight_sum)[None, :], is_head)


@Launcher
@triton.jit(do_not_specialize=["num_rows", "num_parts"])
def _merge_partials(
    partials: tl.tensor, out: tl.tensor, num_rows: tl.tensor, num_parts: tl.tensor, RANK: tl.constexpr
) -> None:
    pdl_wait()
    rows = tl.minimum(tl.program_id(0) * _MERGED_ROWS + tl.arange(0, _MERGED_ROWS), num_rows - 1).to(tl.int64)[:, None]
    columns = tl.arange(0, RANK)[None, :]
    peak, weight_sum = tl.full((_MERGED_ROWS, 1), _LOWEST, tl.float32), tl.zeros((_MERGED_ROWS, 1), tl.float32)
    total = tl.zeros((_MERGED_ROWS, RANK), tl.float32)
    for first in range(0, num_parts, _PARTS_AT_ONCE):
        for offset in tl.static_range(_PARTS_AT_ONCE):
            part_rows = (first + offset) * num_rows + rows
            part, is_part = partials + part_rows * (RANK + _TAIL), part_rows < num_parts * num_rows
            log_sum = tl.load(_log_sum_pointers(part, RANK), is_part, float("-inf"))
            new_peak = tl.maximum(peak, log_sum)
            rescale, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            total = total * rescale + tl.load(part + columns, is_part, 0.0).to(tl.float32) * weight
            peak, weight_sum = new_peak, weight_sum * rescale + weight
    out += rows * (RANK + _TAIL)
    tl.store(out + columns, total / tl.maximum(weight_sum, 1.0))  # the best part weighs 1, if any has a key
    tl.store(_log_sum_pointers(out, RANK), peak + tl.log2(weight_sum))


def list_keys(
    metadata: AttentionMetadata, selection: Selection, first_token: int, num_tokens: int, held: HeldKeys
) -> KeyLists:
    selected, pool = selection
    counts, lists = selected.new_empty(num_tokens), selected.new_empty((num_tokens, selection.max_keys))
    tile = min(_LISTED_AT_ONCE, next_power_of_2(selection.max_keys))
    _list_keys(
        (num_tokens, 1),
        (metadata.positions, metadata.slots, metadata.page_tables, selected, held.page_indices, counts, lists),
        (held.page_size, held.num_ranks, selected.shape[1], pool, selection.max_keys, tile),
        (first_token, metadata.page_tables.shape[1], held.owners.start, len(held.owners), held.pages_per_owner),
        warps=8,
        stages=1,
    )
    return KeyLists(counts, lists)


def partial_attention(q: Tensor, cache: MlaCache, metadata: AttentionMetadata, keys: KeyLists, scale: float) -> Tensor:
    ranks, tokens, rank_heads, _ = q.shape
    heads, layout = ranks * rank_heads, cache_layout(cache)
    is_tuned, tile = sm90.suits_partial(q, layout), choose_mla_tile(heads, q.device)
    programs = tokens * cdiv(heads, tile.heads)
    splits = count_splits(tokens, sm90.resident_blocks(q.device)) if is_tuned else count_splits(programs)
    splits, max_keys = min(splits, _MAX_SPLITS), 0
    if keys.slot_mapping is not None:
        max_keys = keys.slot_mapping.shape[1]
        splits = min(splits, max_keys // (ranks * MIN_SPLIT_KEYS) + 1)  # a rank holds about its share of them
    log2_scale = scale * math.log2(math.e)
    parts = q.new_empty((splits, ranks, tokens, rank_heads, layout.rank + PARTIAL_TAIL))
    tensors = (q, *cache, *keys, metadata.slots, metadata.page_tables, parts)
    integers = (tokens, splits, metadata.page_tables.shape[1])
    if is_tuned:
        sm90.attend_partial(tensors, integers, layout, log2_scale, max_keys)
    else:
        tile_sizes = (tile.heads, tile.keys, min(layout.rank, tile.rank))
        constants = (*layout, log2_scale, heads, rank_heads, max_keys, *tile_sizes)
        _partial_attention((programs, splits), tensors, constants, integers, tile.warps, tile.stages)
    if splits == 1:
        return parts[0]
    out = torch.empty_like(parts[0])
    merge_partials(parts, out)
    return out


def merge_partials(partials: Tensor, out: Tensor) -> None:
    rows, rank = math.prod(out.shape[:-1]), out.shape[-1] - PARTIAL_TAIL
    _merge_partials((cdiv(rows, _MERGED_ROWS.value), 1), (partials, out), (rank,), (rows, len(partials)), stages=1)
