"""Merges the parts of an attention whose keys were split between programs, in a fixed order.

parts [tokens, heads, splits, width] are each normalised. log_sums [tokens, heads, splits] are their log-sum-exps, to
base 2. That is minus infinity for a part that had no key, which is then not read. A program takes one head of one
token, or several heads when there are few splits. One variant has both ways, so that no number of tokens can need
another.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait

_WANTED_PROGRAMS = 264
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


def count_splits(programs: int, wanted: int = _WANTED_PROGRAMS) -> int:
    """As many splits as fill the GPU."""
    return max(1, min(_MAX_SPLITS.value, wanted // programs))


def merge_splits(parts: Tensor, log_sums: Tensor, out: Tensor, splits: int) -> None:
    """Merges into out [heads, tokens, width]."""
    heads, tokens, width = out.shape
    tile = min(width, 256)
    items = _TILE_PARTS.value // _FEW_SPLITS.value if splits <= _FEW_SPLITS.value else 1
    grid = (cdiv(tokens * heads, items), width // tile)
    _merge_splits(grid, (parts, log_sums, out), (heads, width, tile), (tokens, splits), stages=1)
