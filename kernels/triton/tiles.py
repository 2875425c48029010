"""Tile sizes of the GEMMs and of MLA. They are fixed, so that nothing is tuned or compiled while serving.

Each entry of a table spans at least a factor of two in rows, so a warm-up over the powers of two meets them all. The
`shared` table comes from a sweep on an H200. The `registers` table has not been timed: its tiles are ones that fit the
registers and 99 KiB of shared memory.
"""

from math import inf
from typing import NamedTuple

import torch

from glm_ray.kernels.interface import Weight
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.triton.packed import is_packed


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
    packed: Tile | None = None  # None: a weight is unpacked beforehand for so many rows


class _Table(NamedTuple):
    """The experts' two GEMMs share one packing, so their entries have the same limits and the same rows in a tile."""

    dense: list[_Entry]
    expert_gate_up: list[_Entry]
    expert_down: list[_Entry]


_EXPERTS_IN_REGISTERS = [
    _Entry(13, Tile(16, 128, 128, 4, 4), Tile(16, 128, 128, 4, 4), Tile(16, 64, 256, 4, 4)),
    _Entry(28, Tile(32, 128, 128, 4, 4), Tile(32, 128, 128, 4, 4), Tile(32, 64, 256, 4, 4)),
    _Entry(96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 8, 3), Tile(64, 128, 128, 8, 3)),
    _Entry(inf, Tile(128, 128, 128, 8, 3), Tile(64, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
]
_TABLES = {
    "shared": _Table(
        dense=[
            _Entry(16, Tile(16, 64, 256, 4, 6), Tile(16, 64, 128, 4, 8), Tile(16, 32, 512, 2, 3)),
            _Entry(128, Tile(64, 64, 128, 4, 6), Tile(64, 64, 128, 4, 6), Tile(64, 64, 128, 4, 4)),
            _Entry(512, Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3)),
            _Entry(2048, Tile(128, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3)),
            _Entry(inf, Tile(128, 256, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
        ],
        expert_gate_up=[
            _Entry(13, Tile(16, 128, 128, 4, 5), Tile(16, 128, 128, 4, 5), Tile(16, 64, 256, 4, 4)),
            _Entry(28, Tile(32, 128, 128, 4, 5), Tile(32, 128, 128, 4, 5), Tile(32, 128, 128, 4, 3)),
            _Entry(96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3)),
            _Entry(inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
        ],
        expert_down=[
            _Entry(13, Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3), Tile(16, 128, 256, 4, 3)),
            _Entry(28, Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3), Tile(32, 128, 128, 4, 3)),
            _Entry(96, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 4, 4), Tile(64, 128, 128, 4, 3)),
            _Entry(inf, Tile(128, 256, 128, 8, 4), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
        ],
    ),
    "registers": _Table(
        dense=[
            _Entry(16, Tile(16, 64, 256, 4, 4), Tile(16, 64, 128, 4, 8), Tile(16, 32, 512, 4, 3)),
            _Entry(128, Tile(64, 64, 128, 4, 5), Tile(64, 64, 128, 4, 5), Tile(64, 64, 128, 4, 4)),
            _Entry(512, Tile(64, 128, 128, 4, 3), Tile(64, 128, 128, 8, 3)),
            _Entry(inf, Tile(128, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
        ],
        expert_gate_up=_EXPERTS_IN_REGISTERS,
        expert_down=_EXPERTS_IN_REGISTERS,
    ),
}


def dense_tile(tokens: int, weight: Weight) -> Tile:
    return _choose(_table_for(weight).dense, tokens, weight, _is_block_scaled(weight), is_packed(weight))


def expert_tiles(rows_per_expert: float, gate_up: Weight, down: Weight, packed: bool) -> tuple[Tile, Tile]:
    """`packed`: whether a GEMM unpacks its weight in registers."""
    table, kind = _table_for(gate_up), (_is_block_scaled(gate_up) or _is_block_scaled(down), packed)
    return (
        _choose(table.expert_gate_up, rows_per_expert, gate_up, *kind),
        _choose(table.expert_down, rows_per_expert, down, *kind),
    )


def _table_for(weight: Weight) -> _Table:
    return _TABLES[devices.architecture(weight.values.device).tile_table]


def _is_block_scaled(weight: Weight) -> bool:
    return weight.input_group is not None and weight.input_group < weight.shape[1]


def _choose(entries: list[_Entry], rows: float, weight: Weight, block_scaled: bool, packed: bool) -> Tile:
    entry = next(entry for entry in entries if rows <= entry.max_rows)
    tile = entry.packed if packed else entry.block_scaled if block_scaled else entry.plain
    assert tile is not None
    if _is_block_scaled(weight):  # a step along the depth must stay under one scale
        return tile._replace(depth_bytes=min(tile.depth_bytes, weight.block[1]))
    return tile


class MlaTile(NamedTuple):
    heads: int
    keys: int
    rank: int  # pieces of a key are fetched apart, so that a thread has few addresses to work out
    warps: int
    stages: int


def choose_mla_tile(heads: int, device: torch.device) -> MlaTile:
    """Never one stage: ptxas 12.8 miscompiles that loop (tests/support/descriptors.py)."""
    architecture = devices.architecture(device)
    if architecture.tile_table == "registers":
        return MlaTile(16, 32, 128, 4, 2)
    if heads <= 16:
        return MlaTile(16, 32, 128, 4, 3)
    # On sm_100, Triton 3.6 gives Hopper's tile more shared memory than there is.
    return MlaTile(32, 64, 128, 4, 2) if architecture == ARCHITECTURES[90] else MlaTile(32, 32, 128, 4, 3)
