"""Tile sizes of the GEMMs and of MLA. They are fixed, so that nothing is tuned or compiled while serving.

Each entry of a table spans at least a factor of two in rows, so a warm-up over the powers of two meets them all. The
entries come from a sweep on an H200. Other GPUs get as many stages as fit their shared memory.
"""

from math import inf
from typing import Literal, NamedTuple

import torch

from glm_ray.kernels.interface import Weight
from glm_ray.kernels.runtime import devices

GemmKind = Literal["dense", "expert_gate_up", "expert_down"]


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int


class _Entry(NamedTuple):
    max_rows: float  # for each matrix: all the tokens, or an expert's on average
    plain: Tile  # also for per-channel scales
    block_scaled: Tile


# The experts' two GEMMs share one packing, so their entries have the same limits and the same rows in a tile.
_TABLES: dict[GemmKind, list[_Entry]] = {
    "dense": [
        _Entry(16, Tile(16, 64, 256, 4, 6), Tile(16, 64, 128, 4, 8)),
        _Entry(128, Tile(64, 64, 128, 4, 6), Tile(64, 64, 128, 4, 6)),
        _Entry(512, Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3)),
        _Entry(2048, Tile(128, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3)),
        _Entry(inf, Tile(128, 256, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
    ],
    "expert_gate_up": [
        _Entry(13, Tile(16, 128, 128, 4, 5), Tile(16, 128, 128, 4, 5)),
        _Entry(28, Tile(32, 128, 128, 4, 5), Tile(32, 128, 128, 4, 5)),
        _Entry(96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4)),
        _Entry(inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4)),
    ],
    "expert_down": [
        _Entry(13, Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3)),
        _Entry(28, Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3)),
        _Entry(96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4)),
        _Entry(inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4)),
    ],
}
_BARRIER_BYTES = 4096  # shared memory that the compiler takes beside the stages: barriers and scales


def is_block_scaled(weight: Weight) -> bool:
    return not weight.code and weight.scale is not None and weight.scale.shape[-1] > 1


def choose_tile(kind: GemmKind, rows_per_matrix: float, weight: Weight, block_scaled: bool) -> Tile:
    entry = next(entry for entry in _TABLES[kind] if rows_per_matrix <= entry.max_rows)
    tile = entry.block_scaled if block_scaled else entry.plain
    if is_block_scaled(weight):  # a step along the depth must stay under one scale
        tile = tile._replace(depth_bytes=min(tile.depth_bytes, weight.block[1]))
    room_bytes = devices.architecture(weight.values.device).shared_memory_bytes - _BARRIER_BYTES
    stage_bytes = (tile.rows + tile.columns) * tile.depth_bytes
    if tile.stages * stage_bytes > room_bytes:
        tile = tile._replace(stages=room_bytes // stage_bytes)
    return tile


class MlaTile(NamedTuple):
    heads: int
    keys: int
    rank: int  # pieces of a key are fetched apart, so that a thread has few addresses to work out
    warps: int
    stages: int


def choose_mla_tile(heads: int, device: torch.device) -> MlaTile:
    """Never one stage: ptxas 12.8 miscompiles that loop (tests/support/descriptors.py)."""
    if devices.architecture(device).shared_memory_bytes < 200 * 1024:
        return MlaTile(16, 32, 128, 4, 2)
    return MlaTile(16, 32, 128, 4, 3) if heads <= 16 else MlaTile(32, 64, 128, 4, 2)
