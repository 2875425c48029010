"""DSA's selection: the exact best `count` of each row of scores [tokens, keys], as a slot mapping in position order.

A program takes one token's row, and reads it twice. The first pass folds it into 2 * count running maxima. The count-th
best of those is a score that at least `count` keys reach, and as a rule fewer than twice as many. The second pass lists
these candidates. They fit in registers, where bisection finds the exact threshold. If they don't fit, as when many
scores tie, the bisection reads the whole row in each round instead. Nothing is atomic, and ties go to the earlier
position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Selection
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait
from glm_ray.kernels.sm90 import indexer as sm90
from glm_ray.kernels.triton.ordering import LOWEST_KEY, from_key, to_key

_HIGHEST_KEY = tl.constexpr(0x7FFFFFFF)
_WARP_KEYS = 512
_WORD = tl.constexpr(16)  # flags that are counted and listed together, beside their count in one int32


@triton.jit
def _keys_at(scores: tl.tensor, pools: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(scores + pools, inside, 0.0)
    return tl.where(inside, to_key(tl.where(x == 0, 0.0, x)), LOWEST_KEY)  # -0 ties with 0


@triton.jit
def _read(scores: tl.tensor, order: tl.tensor, seen: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Masking the load by the aligned width lets it take several scores at once."""
    return tl.where(order < seen, tl.load(scores + order, order < width), float("-inf"))


@triton.jit
def _count_reaching(threshold: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.sum((keys >= threshold).to(tl.int32))


@triton.jit
def _bisect(keys: tl.tensor, MIN_COUNT: tl.constexpr, MAX_COUNT: tl.constexpr) -> tl.tensor:
    """A key that from MIN_COUNT to MAX_COUNT reach, or failing that the highest that MIN_COUNT reach."""
    threshold, reaching, bit = tl.full((), LOWEST_KEY, tl.int32), tl.full((), MAX_COUNT + 1, tl.int32), 31
    while (bit >= 0) & (reaching > MAX_COUNT):
        candidate = threshold ^ (tl.full((), 1, tl.int32) << bit)
        found = _count_reaching(candidate, keys)
        threshold, reaching = (
            tl.where(found >= MIN_COUNT, candidate, threshold),
            tl.where(found >= MIN_COUNT, found, reaching),
        )
        bit -= 1
    return threshold


@triton.jit
def _bisect_row(scores: tl.tensor, seen: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """A key that at least COUNT reach and at most COUNT exceed, and how many exceed it.

    The bounds move to keys that the row has, so that a row of few values is read few times.
    """
    low, high, above = tl.full((), LOWEST_KEY, tl.int32), tl.full((), _HIGHEST_KEY, tl.int32), 0
    while (low < high) & (above < COUNT):
        candidate = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
        reaching = tl.zeros((TILE,), tl.int32)
        next_up, next_down = reaching + _HIGHEST_KEY, reaching + LOWEST_KEY
        for start in range(0, seen, TILE):
            pools = start + tl.arange(0, TILE)
            keys = _keys_at(scores, pools, pools < seen)
            reaching += (keys >= candidate).to(tl.int32)
            next_up = tl.where(keys >= candidate, tl.minimum(next_up, keys), next_up)
            next_down = tl.where(keys < candidate, tl.maximum(next_down, keys), next_down)
        found = tl.sum(reaching)
        if found > COUNT:
            low = tl.min(next_up)
        else:
            high, above = tl.max(next_down), found
    return high, above


@triton.jit
def _list_reaching(
    threshold: tl.tensor, scores: tl.tensor, seen: tl.tensor, width: tl.tensor, out: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Writes the positions of the first TILE scores that reach `threshold`, and returns how many reach it in all.

    Few scores do, so each 16 become a word of flags, and the loop runs over the flags that are set.
    """
    words, bits, listed = tl.arange(0, TILE // _WORD) * _WORD, tl.arange(0, _WORD)[None, :], 0
    for start in range(0, seen, TILE):
        order = start + words[:, None] + bits
        reaches = (tl.load(scores + order, order < width) >= threshold) & (order < seen)
        flags = tl.sum(tl.where(reaches, (1 << bits) + (1 << 16), 0), 1)
        counts, flags = flags >> 16, flags & 0xFFFF
        first_outputs = listed + tl.cumsum(counts) - counts
        for found in range(tl.max(counts)):
            lowest = ((flags & -flags).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(out + first_outputs + found, start + words + lowest, (flags != 0) & (first_outputs + found < TILE))
            flags &= flags - 1
        listed += tl.sum(counts)
    return listed


@triton.jit
def _write_best(
    scores: tl.tensor,
    pools: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    """Choose among `count` candidates: `pools`, and with WHOLE_ROW all that come after them too."""
    TILE: tl.constexpr = pools.shape[0]
    lanes = tl.arange(0, TILE)
    if WHOLE_ROW:
        threshold, above = _bisect_row(scores, count, COUNT, TILE)
    else:
        keys = _keys_at(scores, pools, lanes < count)
        threshold = _bisect(keys, COUNT, COUNT)
        above = tl.where(threshold == _HIGHEST_KEY, 0, _count_reaching(threshold + 1, keys))
    ties_left = COUNT - above
    for start in range(0, count if WHOLE_ROW else 1, TILE):
        if WHOLE_ROW:
            keys, pools = _keys_at(scores, start + lanes, start + lanes < count), start + lanes
        ties = (keys == threshold) & (start + lanes < count)
        marks = tl.where(keys > threshold, 1 << 16, ties.to(tl.int32))  # two counts in one sum
        so_far, in_all = tl.cumsum(marks), tl.sum(marks)
        is_chosen = (keys > threshold) | (ties & (so_far & 0xFFFF <= ties_left))
        position = (pools * POOL).to(tl.uint32)
        slot_mapping = tl.load(table + position // PAGE_SIZE, is_chosen, 0) * PAGE_SIZE + position % PAGE_SIZE
        tl.store(out + ((so_far >> 16) + tl.minimum(so_far & 0xFFFF, ties_left) - 1), slot_mapping, is_chosen)
        ties_taken = tl.minimum(in_all & 0xFFFF, ties_left)
        out += (in_all >> 16) + ties_taken
        ties_left -= ties_taken


@Launcher
@triton.jit(do_not_specialize=["first_token", "table_width"])
def _select_best(
    scores: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    candidates: tl.tensor,
    selected: tl.tensor,
    first_token: tl.tensor,
    table_width: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    token = first_token + tl.program_id(0)
    seen = (tl.load(positions + token) + 1) // POOL
    if seen <= COUNT:
        return
    scores += tl.program_id(0) * width
    candidates += tl.program_id(0) * TILE
    selected += token.to(tl.int64) * COUNT
    table, lanes = page_tables + tl.load(slots + token) * table_width, tl.arange(0, TILE)

    count = seen
    if seen > TILE:
        peaks = tl.full((TILE,), float("-inf"), tl.float32)
        for start in range(0, seen, TILE):
            peaks = tl.maximum(peaks, _read(scores, start + lanes, seen, width))
        threshold = from_key(_bisect(to_key(peaks), COUNT, COUNT + COUNT // 8))
        count = _list_reaching(threshold, scores, seen, width, candidates, TILE)
        tl.debug_barrier()
    if (count >= COUNT) & (count <= TILE):  # only NaNs leave too few
        pools = tl.where(seen > TILE, tl.load(candidates + lanes), lanes)
        _write_best(scores, pools, count, table, selected, COUNT, POOL, PAGE_SIZE, False)
    else:  # in smaller tiles, so that this rare path doesn't take the most registers
        _write_best(scores, tl.arange(0, TILE // 4), seen, table, selected, COUNT, POOL, PAGE_SIZE, True)


def select_best(
    scores: Tensor, metadata: AttentionMetadata, selection: Selection, first_token: int, page_size: int
) -> None:
    if sm90.suits_selecting(scores, metadata, selection, page_size):
        sm90.select(scores, metadata, selection, first_token, page_size)
        return
    (tokens, width), count = scores.shape, selection.slot_mapping.shape[1]
    tile = max(32, 2 * next_power_of_2(count))
    candidates = scores.new_empty((tokens, tile), dtype=torch.int32)
    _select_best(
        (tokens, 1),
        (
            scores,
            metadata.positions,
            metadata.slots,
            metadata.page_tables,
            candidates,
            selection.slot_mapping,
        ),
        (count, selection.pool, page_size, tile),
        (first_token, metadata.page_tables.shape[1], width),
        warps=min(16, max(1, tile // _WARP_KEYS)),
    )
