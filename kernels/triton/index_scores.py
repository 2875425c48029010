"""The scores of DSA's indexer: q [tokens, heads, width] against paged keys of its dtype, to float32 [tokens, keys].

A program keeps the queries of a few tokens of one sequence, and goes through a share of their keys. The keys are the
MMA's left operand, so the sum over heads stays almost wholly within a thread.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionMetadata, Selection
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.sm90 import indexer as sm90


class _Tile(NamedTuple):
    tokens: int
    keys: int
    warps: int
    stages: int


# By the bytes of an element. The 16-bit ones fit in 99 KiB, the least shared memory of a GPU without FP8.
_CHUNK_TILES = {1: _Tile(tokens=8, keys=64, warps=4, stages=5), 2: _Tile(tokens=4, keys=64, warps=4, stages=5)}
_DECODE_TILES = {1: _Tile(tokens=1, keys=128, warps=4, stages=5), 2: _Tile(tokens=1, keys=64, warps=4, stages=5)}
_WANTED_PROGRAMS = 1024


@Launcher
@triton.jit(do_not_specialize=["first_token", "num_tokens", "table_width"])
def _index_scores(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    scores: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    table_width: tl.tensor,
    scores_width: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_KEYS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    pdl_wait()
    tile_first = tl.program_id(0) * TILE_TOKENS
    last_token = first_token + tl.minimum(tile_first + TILE_TOKENS, num_tokens) - 1
    seen = (tl.load(positions + last_token) + 1) // POOL
    share = tl.cdiv(seen, tl.num_programs(1) * TILE_KEYS) * TILE_KEYS
    first, stop = tl.program_id(1) * share, tl.minimum(tl.program_id(1) * share + share, seen)
    if (seen <= COUNT) | (first >= stop):
        return

    table = page_tables + tl.load(slots + last_token) * table_width
    columns, tokens = tl.arange(0, WIDTH), tile_first + tl.arange(0, TILE_TOKENS)
    heads = tl.minimum(
        (first_token + tile_first) * HEADS + tl.arange(0, TILE_TOKENS * HEADS), (last_token + 1) * HEADS - 1
    )
    queries = tl.load(q + heads.to(tl.int64)[None, :] * WIDTH + columns[:, None])
    weight = tl.load(weights + heads)[None, :]
    for start in range(first, stop, TILE_KEYS):
        order = start + tl.arange(0, TILE_KEYS)
        index = tl.minimum(order, stop - 1)
        page = tl.load(table + index // PAGE_KEYS).to(tl.int64)
        tile = tl.load(keys + (page * PAGE_STRIDE + index % PAGE_KEYS * WIDTH)[:, None] + columns[None, :])
        by_head = tl.maximum(tl.dot(tile, queries), 0.0) * weight
        total = tl.sum(tl.reshape(by_head, (TILE_KEYS, TILE_TOKENS, HEADS)), 2)
        inside = (order < scores_width)[:, None] & (tokens < num_tokens)[None, :]
        tl.store(scores + tokens[None, :] * scores_width + order[:, None], total, inside)


def index_scores(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    metadata: AttentionMetadata,
    selection: Selection,
    first_token: int,
    scores: Tensor,
    one_sequence: bool,
) -> None:
    if one_sequence and sm90.suits_scoring(q, keys):
        sm90.score(q, weights, keys, metadata, selection, first_token, scores)
        return
    tokens, scores_width = scores.shape
    tile_tokens, tile_keys, warps, stages = (_CHUNK_TILES if one_sequence else _DECODE_TILES)[keys.itemsize]
    tiles, count = cdiv(tokens, tile_tokens), selection.slot_mapping.shape[1]
    _index_scores(
        (tiles, min(cdiv(_WANTED_PROGRAMS, tiles), cdiv(scores_width, 2 * tile_keys))),
        (q, weights, keys, metadata.positions, metadata.slots, metadata.page_tables, scores),
        (*q.shape[1:], keys.shape[1], keys.stride(0), count, selection.pool, tile_tokens, tile_keys),
        (first_token, tokens, metadata.page_tables.shape[1], scores_width),
        warps,
        stages,
    )
