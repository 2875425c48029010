"""Tile sizes of the matrix products and of latent attention, fixed so that nothing is tuned or compiled while serving.

Each step of a table spans at least a factor of two in rows, so a warm-up over the powers of two meets
every entry. The entries come from a sweep on an H200; other GPUs get as many stages as fit.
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


# (most rows per matrix, tile for plain or per-channel weights, tile for block-scaled weights).
# The two expert products share one packing, so their entries have the same limits and tile rows.
_TABLES: dict[GemmKind, list[tuple[float, Tile, Tile]]] = {
    "dense": [
        (16, Tile(16, 64, 256, 4, 6), Tile(16, 64, 128, 4, 8)),
        (128, Tile(64, 64, 128, 4, 6), Tile(64, 64, 128, 4, 6)),
        (512, Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3)),
        (2048, Tile(128, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3)),
        (inf, Tile(128, 256, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
    ],
    "expert_gate_up": [
        (13, Tile(16, 128, 128, 4, 5), Tile(16, 128, 128, 4, 5)),
        (28, Tile(32, 128, 128, 4, 5), Tile(32, 128, 128, 4, 5)),
        (96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4)),
        (inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4)),
    ],
    "expert_down": [
        (13, Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3)),
        (28, Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3)),
        (96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4)),
        (inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4)),
    ],
}
_BARRIER_BYTES = 4096  # shared memory that the compiler takes beside the stages: barriers and scales


def is_block_scaled(weight: Weight) -> bool:
    return weight.scale is not None and weight.scale.shape[-1] > 1


def choose_tile(kind: GemmKind, rows_per_matrix: float, weight: Weight, block_scaled: bool) -> Tile:
    entry = next(entry for entry in _TABLES[kind] if rows_per_matrix <= entry[0])
    tile = entry[2] if block_scaled else entry[1]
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
