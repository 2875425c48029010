"""Keeps each sequence's last few tokens of x [tokens, width], in windows [blocks, size, width].

A program takes some columns of one sequence, and goes through its checkpoints in order. The sequence's own window is
the last that it writes, so every checkpoint still finds the old one.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import Runs
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait

_TILE = 512


@triton.jit
def _keep(
    x: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    entries, columns = tl.arange(0, TILE_SIZE)[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tokens, inside = stop - SIZE + entries, (entries < SIZE) & (columns < WIDTH)
    source = tl.where(tokens >= first, x + tokens.to(tl.int64) * WIDTH, old + (entries + stop - first) * WIDTH)
    kept = tl.load(source + columns, inside)
    tl.debug_barrier()
    tl.store(new + entries * WIDTH + columns, kept, inside)


@Launcher
@triton.jit(do_not_specialize=["singles"])
def _slide_windows(
    x: tl.tensor,
    windows: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    segments: tl.tensor,
    singles: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    index = tl.program_id(0)
    if index < singles:
        window = windows + tl.load(slots + index).to(tl.int64) * BLOCK_STRIDE
        _keep(x, window, window, index, index + 1, SIZE, WIDTH, TILE_SIZE, TILE)
    else:
        sequence = sequences + 3 * (index - singles)
        window = windows + tl.load(sequence).to(tl.int64) * BLOCK_STRIDE
        first = tl.load(segments + 4 * tl.load(sequence + 1))
        for segment in range(tl.load(sequence + 1), tl.load(sequence + 2)):
            new = windows + tl.load(segments + 4 * segment + 3).to(tl.int64) * BLOCK_STRIDE
            _keep(x, window, new, first, tl.load(segments + 4 * segment + 1), SIZE, WIDTH, TILE_SIZE, TILE)


@Launcher
@triton.jit
def _keep_windows(
    x: tl.tensor,
    windows: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    TOKENS_PER_SEQ: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    first = tl.program_id(0) * TOKENS_PER_SEQ
    window = windows + tl.load(slots + first).to(tl.int64) * BLOCK_STRIDE
    _keep(x, window, window, first, first + tl.load(counts + tl.program_id(0)), SIZE, WIDTH, TILE_SIZE, TILE)


def keep_windows(x: Tensor, windows: Tensor, slots: Tensor, counts: Tensor) -> None:
    (_, size, width), sequences = windows.shape, counts.shape[0]
    constants = (x.shape[0] // sequences, windows.stride(0), size, width, next_power_of_2(size), _TILE)
    _keep_windows((sequences, cdiv(width, _TILE)), (x, windows, slots, counts), constants)


def slide_windows(x: Tensor, windows: Tensor, slots: Tensor, runs: Runs) -> None:
    _, size, width = windows.shape
    _slide_windows(
        (runs.singles + runs.sequences.shape[0], cdiv(width, _TILE)),
        (x, windows, slots, runs.sequences, runs.segments),
        (windows.stride(0), size, width, next_power_of_2(size), _TILE),
        (runs.singles,),
    )
