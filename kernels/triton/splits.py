"""Merges the parts of an attention whose keys were split between programs, in a fixed order.

parts [tokens, heads, splits, width] are each normalised. log_sums [tokens, heads, splits] are their log-sum-exps, to
base 2. That is minus infinity for a part that had no key, which is then not read. A program takes one head of one
token, or several heads when there are few splits. One variant has both ways, so that no number of tokens can need
another.

`add_parts` is for the parts of MLA's expanded form, which lie in another order and come a piece of context at a time.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionPart
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait

_WANTED_PROGRAMS = 264
_MAX_CHUNK_SPLITS = 16
_BLOCK_COST_TILES = 4  # starting a block and merging its part take about as long as so many tiles of keys
_FEW_SPLITS, _MAX_SPLITS, _TILE_PARTS = (tl.constexpr(count) for count in (8, 128, 32))


@triton.jit
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """An item is one head of one token."""
    ITEMS: tl.constexpr = _TILE_PARTS // AT_ONCE
    items = tl.minimum(tl.program_id(0) * ITEMS + tl.arange(0, ITEMS), num_tokens * HEADS - 1)[:, None]
    columns, every = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, MAX_SPLITS)[None, :]
    all_logs = tl.load(log_sums + items * num_splits + every, every < num_splits, float("-inf"))
    peak = tl.max(all_logs, 1, keep_dims=True)
    total = tl.zeros((ITEMS, TILE), tl.float32)
    stop = AT_ONCE if MAX_SPLITS == AT_ONCE else tl.max(tl.where(all_logs > float("-inf"), every + 1, 0))
    for first in range(0, stop, AT_ONCE):
        splits = first + tl.arange(0, AT_ONCE)[None, :]
        part = items * num_splits + splits
        logs = tl.load(log_sums + part, splits < num_splits, float("-inf"))
        values = tl.load(parts + part[:, :, None] * RANK + columns, (logs > float("-inf"))[:, :, None], 0.0)
        total += tl.sum(values * tl.exp2(logs - peak)[:, :, None], 1)
    total /= tl.sum(tl.exp2(all_logs - peak), 1, keep_dims=True)
    tl.store(out + (items % HEADS * num_tokens + items // HEADS) * RANK + columns, total)


@Launcher
@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def _merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    if num_splits <= _FEW_SPLITS:
        _merge(parts, log_sums, out, num_tokens, num_splits, HEADS, RANK, TILE, _FEW_SPLITS, _FEW_SPLITS)
    else:
        _merge(parts, log_sums, out, num_tokens, num_splits, HEADS, RANK, TILE, _MAX_SPLITS, _TILE_PARTS)


@Launcher
@triton.jit(do_not_specialize=["num_splits", "has_earlier"])
def _add_parts(
    parts: tl.tensor,
    part_log_sums: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    has_earlier: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    pdl_wait()
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    rows, columns = token * HEADS + heads, tl.arange(0, WIDTH)[None, :]
    log_sum = tl.load(log_sums + rows, has_earlier != 0, float("-inf"))
    total = tl.load(out + rows * WIDTH + columns, has_earlier != 0, 0.0).to(tl.float32)
    for split in range(num_splits):
        part_rows = (token * num_splits + split) * HEADS + heads
        part_log_sum = tl.load(part_log_sums + part_rows)
        peak = tl.maximum(log_sum, part_log_sum)
        kept, added = tl.exp2(log_sum - peak), tl.exp2(part_log_sum - peak)
        part = tl.load(parts + part_rows * WIDTH + columns).to(tl.float32)
        total = total * (kept / (kept + added)) + part * (added / (kept + added))
        log_sum = peak + tl.log2(kept + added)
    tl.debug_barrier()  # a log-sum-exp is read by several warps, and written by one
    tl.store(out + rows * WIDTH + columns, total)
    tl.store(log_sums + rows, log_sum)


def add_parts(parts: AttentionPart, heads: int, earlier: AttentionPart | None) -> AttentionPart:
    """Merges parts [tokens, splits * heads, width], each of which has a key, into `earlier` if there is one."""
    tokens, all_heads, width = parts.output.shape
    total = earlier or AttentionPart(
        parts.output.new_empty((tokens, heads, width)), parts.log_sums.new_empty((tokens, heads))
    )
    tile_heads, integers = math.gcd(heads, 4), (all_heads // heads, int(earlier is not None))
    _add_parts((tokens, heads // tile_heads), (*parts, *total), (heads, width, tile_heads), integers, tile_heads, 1)
    return total


def count_splits(programs: int, wanted: int = _WANTED_PROGRAMS) -> int:
    """As many splits as fill the GPU."""
    return max(1, min(_MAX_SPLITS.value, wanted // programs))


def choose_splits(blocks: float, key_tiles: int, max_splits: int, device: torch.device) -> int:
    """For a chunk: the quickest, if unsplit there are `blocks` that each take a multiprocessor for `key_tiles`."""
    multiprocessors = devices.multiprocessors(device)

    def duration(splits: int) -> float:
        return math.ceil(blocks * splits / multiprocessors) * (cdiv(key_tiles, splits) + _BLOCK_COST_TILES)

    return min(range(1, 1 + max(1, min(max_splits, _MAX_CHUNK_SPLITS))), key=duration)


def merge_splits(parts: Tensor, log_sums: Tensor, out: Tensor, splits: int) -> None:
    """Merges into out [heads, tokens, width]."""
    heads, tokens, width = out.shape
    tile = min(width, 256)
    items = _TILE_PARTS.value // _FEW_SPLITS.value if splits <= _FEW_SPLITS.value else 1
    grid = (cdiv(tokens * heads, items), width // tile)
    _merge_splits(grid, (parts, log_sums, out), (heads, width, tile), (tokens, splits), stages=1)
