"""Merges the parts of an attention whose keys were split between programs, in a fixed order.

parts [rows, heads, splits, width] are each normalised, and log_sums [rows, heads, splits] are the base-2 logarithms of
their softmax's sums: minus infinity for a part that had no key, which is then not read.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.launch import Launcher, follow

_WANTED_PROGRAMS = 264
_MOST_SPLITS = 32


@Launcher
@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def _merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    follow()
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    columns, splits = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, TILE_SPLITS)
    part = tl.program_id(0) * num_splits + splits
    logs = tl.load(log_sums + part, splits < num_splits, float("-inf"))
    values = tl.load(parts + part[:, None] * RANK + columns[None, :], (logs > float("-inf"))[:, None], 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + (head * num_rows + row) * RANK + columns, tl.sum(values * weights[:, None], 0) / tl.sum(weights))


def count_splits(programs: int) -> int:
    """As many as fill the card."""
    return max(1, min(_MOST_SPLITS, _WANTED_PROGRAMS // programs))


def merge_splits(parts: Tensor, log_sums: Tensor, out: Tensor, splits: int) -> None:
    """Into out [heads, rows, width]."""
    heads, rows, width = out.shape
    tile = min(width, 256)
    constants = (heads, width, _MOST_SPLITS, tile)
    _merge_splits((rows * heads, width // tile), (parts, log_sums, out), constants, (rows, splits))
