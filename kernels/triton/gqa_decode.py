"""Causal GQA for decode and verify steps, in which only the device knows the positions.

q [tokens, heads, width] and cache [pages, page size, 2, key_value, width] to [tokens, heads, width]. FlashInfer is not
used because it plans from lengths on the host, which takes time, and the host doesn't yet know how many drafts the
previous step accepted.

A program takes one KV head of one sequence, with the queries of all its tokens, so drafts read no more of the cache
than one token does. Keys are split between programs to fill the GPU. Unless there are hundreds of sequences, a long
context is split even on a full GPU, or the step would wait for its few programs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait, whole_tile
from glm_ray.kernels.triton.splits import count_splits, merge_splits

_STAGES = 2
_LONG_SPLITS, _MAX_PROGRAMS = 8, 2048
_LONG_KEYS = 1024  # on a full GPU, no split is made shorter than this


@Launcher
@triton.jit(do_not_specialize=["num_splits", "filling_splits", "table_width"])
def _gqa_decode(
    q: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    filling_splits: tl.tensor,
    table_width: tl.tensor,
    TOKENS_PER_SEQ: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    LONG_KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    first_token, head, split = tl.program_id(0) // HEADS * TOKENS_PER_SEQ, tl.program_id(0) % HEADS, tl.program_id(1)
    live, columns = tl.arange(0, TILE_QUERIES) < TOKENS_PER_SEQ * GROUP, tl.arange(0, WIDTH)[None, :]
    index = tl.minimum(tl.arange(0, TILE_QUERIES), TOKENS_PER_SEQ * GROUP - 1)
    tokens = first_token + index // GROUP
    query_heads, seen = (tokens * HEADS + head) * GROUP + index % GROUP, tl.load(positions + tokens) + 1
    part, longest = query_heads * num_splits + split, tl.max(seen)
    split_keys = tl.maximum(tl.cdiv(longest, num_splits), tl.minimum(tl.cdiv(longest, filling_splits), LONG_KEYS))
    split_keys = tl.cdiv(split_keys, TILE_KEYS) * TILE_KEYS
    first, stop = split * split_keys, tl.minimum(split * split_keys + split_keys, longest)
    if first >= stop:
        tl.store(log_sums + part, float("-inf"), live)
        return

    table = page_tables + tl.load(slots + first_token) * table_width
    queries = tl.load(q + query_heads[:, None] * WIDTH + columns)
    if cache.dtype.element_ty.is_fp8():  # it widens to fp16 in one instruction, and to bf16 in several
        queries = queries.to(tl.float16)
    peak = tl.full((TILE_QUERIES,), -1e30, tl.float32)  # finite, since a token may see none of this split's keys
    sums, total = tl.zeros((TILE_QUERIES,), tl.float32), tl.zeros((TILE_QUERIES, WIDTH), tl.float32)
    for start in range(first, stop, TILE_KEYS):
        order = start + tl.arange(0, TILE_KEYS)
        position = tl.minimum(order, stop - 1)  # later entries of the cache may hold NaNs
        page = tl.load(table + position // PAGE_SIZE).to(tl.int64)
        source = cache + (page * PAGE_STRIDE + (position % PAGE_SIZE * 2 * HEADS + head) * WIDTH)[:, None] + columns
        scores = tl.dot(queries, tl.trans(tl.load(source).to(queries.dtype)))
        scores = tl.where(order[None, :] < seen[:, None], scores * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(source + HEADS * WIDTH).to(queries.dtype)
        total = tl.dot(weights.to(queries.dtype), values, total * rescale[:, None])
        peak, sums = new_peak, sums * rescale + tl.sum(weights, 1)
    has_keys = sums != 0  # also if they are NaN, which must reach the logits
    sums = tl.where(has_keys, sums, 1.0)
    if num_splits > 1:
        tl.store(log_sums + part, tl.where(has_keys, peak + tl.log2(sums), float("-inf")), live)
        tl.store(parts + part[:, None] * WIDTH + columns, total / sums[:, None], (live & has_keys)[:, None])
    else:
        tl.store(out + query_heads[:, None] * WIDTH + columns, total / sums[:, None], live[:, None])


def gqa_decode(
    q: Tensor, cache: Tensor, metadata: AttentionMetadata, tokens_per_seq: int, out: Tensor | None = None
) -> Tensor:
    (tokens, query_heads, width), (_, page_size, _, heads, _) = q.shape, cache.shape
    group, programs = query_heads // heads, tokens // tokens_per_seq * heads
    splits = max(count_splits(programs), min(_LONG_SPLITS, _MAX_PROGRAMS // programs))
    tile = max(16, next_power_of_2(tokens_per_seq * group))
    tile_keys = 128 if tile <= 32 and width <= 128 else 64  # so that it fits every GPU's shared memory
    num_parts = tokens * query_heads * splits if splits > 1 else 0
    log_sums = q.new_empty(num_parts, dtype=torch.float32)
    parts = log_sums.new_empty((num_parts, width))
    if out is None:
        out = torch.empty_like(q)
    layout = (whole_tile(width, "head_dim"), page_size, cache.stride(0))
    _gqa_decode(
        (programs, splits),
        (q, cache, metadata.positions, metadata.slots, metadata.page_tables, out, parts, log_sums),
        (tokens_per_seq, group, heads, *layout, width**-0.5 * math.log2(math.e), tile, tile_keys, _LONG_KEYS),
        (splits, count_splits(programs), metadata.page_tables.shape[1]),
        8 if tile > 64 else 4,
        _STAGES,
    )
    if splits > 1:
        merge_splits(parts, log_sums, out.view(1, -1, width), splits)
    return out
