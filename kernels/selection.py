"""The exact best `count` of each row of scores [rows, keys], as cache rows in order of position.

A program takes one row, and reads it twice. The first reading folds it into 2 * count running maxima. The count-th
best of those is a score that at least `count` keys reach, and as a rule fewer than twice as many. The second lists
these candidates. They fit in registers, where bisection finds the exact threshold. If they don't, as when many scores
tie, the bisection reads the whole row in each round instead. Nothing is atomic, and ties go to the earlier position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.launch import Launcher, next_power_of_2
from glm_ray.kernels.operands import Places, Selection
from glm_ray.kernels.ordering import LOWEST_KEY, to_key

_WARP_KEYS = 512


@triton.jit
def _keys_of(scores: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, to_key(tl.where(scores == 0, 0.0, scores)), LOWEST_KEY)  # -0 ties with 0


@triton.jit
def _read(scores: tl.tensor, order: tl.tensor, seen: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Masking the load by the aligned width lets it take several scores at once."""
    return _keys_of(tl.load(scores + order, order < width, 0.0), order < seen)


@triton.jit
def _count_reaching(
    least: tl.tensor, keys: tl.tensor, scores: tl.tensor, count: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Among `keys`, and the row's scores from there up to `count`."""
    TILE: tl.constexpr = keys.shape[0]
    reaching = (keys >= least).to(tl.int32)
    for start in range(TILE, count, TILE):
        reaching += (_read(scores, start + tl.arange(0, TILE), count, width) >= least).to(tl.int32)
    return tl.sum(reaching)


@triton.jit
def _bisect(
    keys: tl.tensor, scores: tl.tensor, count: tl.tensor, width: tl.tensor, FEWEST: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    """A key that from FEWEST to MOST reach, or failing that the highest that FEWEST reach."""
    threshold, reaching, bit = tl.full((), LOWEST_KEY, tl.int32), tl.full((), MOST + 1, tl.int32), 31
    while (bit >= 0) & (reaching > MOST):
        trial = threshold ^ (tl.full((), 1, tl.int32) << bit)
        found = _count_reaching(trial, keys, scores, count, width)
        threshold, reaching = tl.where(found >= FEWEST, trial, threshold), tl.where(found >= FEWEST, found, reaching)
        bit -= 1
    return threshold


@Launcher
@triton.jit(do_not_specialize=["first_row", "table_width"])
def _select_best(
    scores: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_tables: tl.tensor,
    candidates: tl.tensor,
    selected: tl.tensor,
    first_row: tl.tensor,
    table_width: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    POOL: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0)
    seen = (tl.load(positions + row) + 1) // POOL
    if seen <= COUNT:
        return
    scores += tl.program_id(0) * width
    candidates += tl.program_id(0) * TILE
    lanes = tl.arange(0, TILE)

    count, pools = seen, lanes
    if seen > TILE:
        peaks = tl.full((TILE,), LOWEST_KEY, tl.int32)
        for start in range(0, seen, TILE):
            peaks = tl.maximum(peaks, _read(scores, start + lanes, seen, width))
        least = _bisect(peaks, scores, 0, width, COUNT, COUNT + COUNT // 8)
        listed = 0
        for start in range(0, seen, TILE):
            kept = (_read(scores, start + lanes, seen, width) >= least) & (start + lanes < seen)
            places = listed + tl.cumsum(kept.to(tl.int32)) - 1
            tl.store(candidates + places, start + lanes, kept & (places < TILE))
            listed += tl.sum(kept.to(tl.int32))
        tl.debug_barrier()
        if listed <= TILE:
            count, pools = listed, tl.load(candidates + lanes, lanes < listed, 0)

    keys = _keys_of(tl.load(scores + pools, lanes < count, 0.0), lanes < count)
    threshold = _bisect(keys, scores, count, width, COUNT, COUNT)
    above = tl.where(threshold == 0x7FFFFFFF, 0, _count_reaching(threshold + 1, keys, scores, count, width))
    table = page_tables + tl.load(slots + row) * table_width
    selected += row.to(tl.int64) * COUNT
    ties_left = COUNT - above
    for start in range(0, count, TILE):
        if start > 0:
            keys, pools = _read(scores, start + lanes, count, width), start + lanes
        ties = (keys == threshold) & (start + lanes < count)
        marks = tl.where(keys > threshold, 1 << 16, ties.to(tl.int32))  # two counts in one sum
        so_far, in_all = tl.cumsum(marks), tl.sum(marks)
        taken = (keys > threshold) | (ties & (so_far % (1 << 16) <= ties_left))
        position = pools * POOL
        cache_rows = tl.load(table + position // PAGE_SIZE, taken, 0) * PAGE_SIZE + position % PAGE_SIZE
        tl.store(selected + (so_far >> 16) + tl.minimum(so_far % (1 << 16), ties_left) - 1, cache_rows, taken)
        ties_taken = tl.minimum(in_all % (1 << 16), ties_left)
        selected += (in_all >> 16) + ties_taken
        ties_left -= ties_taken


def select_best(scores: Tensor, places: Places, selection: Selection, first_row: int, page_size: int) -> None:
    """The width of `scores` is a multiple of 16."""
    (rows, width), count = scores.shape, selection.cache_rows.shape[1]
    tile = max(32, 2 * next_power_of_2(count))
    candidates = scores.new_empty((rows, tile), dtype=torch.int32)
    _select_best(
        (rows, 1),
        (scores, places.positions, places.slots, places.page_tables, candidates, selection.cache_rows),
        (count, selection.pool, page_size, tile),
        (first_row, places.page_tables.shape[1], width),
        warps=min(16, max(1, tile // _WARP_KEYS)),
    )
