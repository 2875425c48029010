"""Lays a step out for the kernels that carry recurrent state from token to token."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from glm_ray.kernels.interface import KDA_TILE_TOKENS, HostAttentionMetadata, Runs, upload


class _Sequence(NamedTuple):
    slot: int
    first_segment: int
    stop_segment: int


class _Segment(NamedTuple):
    """A sequence's tokens up to its next checkpoint, or up to the end of its chunk."""

    first_token: int
    stop_token: int
    first_tile: int
    state_block: int  # which gets the state at the segment's end


class _Tile(NamedTuple):
    first_token: int
    stop_token: int
    sequence_first_token: int
    slot: int


def plan_runs(host_metadata: HostAttentionMetadata, device: torch.device) -> Runs:
    """The first sequences, which have one token and save no checkpoint, go to the decode kernel and need no tables."""
    checkpoints_by_slot = defaultdict(list)
    for slot, length, state_block in host_metadata.saves:
        checkpoints_by_slot[slot].append((length, state_block))
    is_single = (host_metadata.query_lens == 1) & ~np.isin(host_metadata.slots, list(checkpoints_by_slot))
    num_singles = int(np.logical_and.accumulate(is_single).sum())
    if num_singles == len(is_single):  # as in every decode step
        no_table = torch.empty(0, dtype=torch.int32, device=device)
        return Runs(num_singles, no_table, no_table, no_table)

    sequences: list[_Sequence] = []
    segments: list[_Segment] = []
    tiles: list[_Tile] = []
    first_token = num_singles
    chunks = np.stack([host_metadata.slots, host_metadata.query_lens, host_metadata.lengths], 1)[num_singles:]
    for slot, query_len, length in chunks.tolist():
        # The last segment leaves the state in the sequence's own slot. It is empty if a checkpoint ends the chunk.
        segment_ends = [*sorted(checkpoints_by_slot[slot]), (length, slot)]
        sequences.append(_Sequence(slot, len(segments), len(segments) + len(segment_ends)))
        start = first_token
        for end_length, state_block in segment_ends:
            stop = first_token + query_len - (length - end_length)
            segments.append(_Segment(start, stop, len(tiles), state_block))
            for tile_start in range(start, stop, KDA_TILE_TOKENS):
                tiles.append(_Tile(tile_start, min(tile_start + KDA_TILE_TOKENS, stop), first_token, slot))
            start = stop
        first_token += query_len
    return Runs(num_singles, *(upload(np.array(table, np.int32), device) for table in (sequences, segments, tiles)))


class RecurrentPlan:
    """Holds the layout of the step under way, for all layers."""

    runs: Runs

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def update(self, host_metadata: HostAttentionMetadata) -> None:
        self.runs = plan_runs(host_metadata, self._device)
