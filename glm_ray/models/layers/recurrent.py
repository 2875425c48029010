"""Lays a step out for the layers that carry state from row to row."""

from collections import defaultdict

import numpy as np
import torch

from glm_ray.kernels.interface import KDA_TILE_TOKENS, HostAttentionMetadata, Runs, upload


def lay_out(host_metadata: HostAttentionMetadata, device: torch.device) -> Runs:
    saves = defaultdict(list)
    for slot, length, block in host_metadata.saves:
        saves[slot].append((length, block))
    is_single = (host_metadata.query_lens == 1) & ~np.isin(host_metadata.slots, list(saves))
    singles = int(np.logical_and.accumulate(is_single).sum())

    sequences: list[tuple[int, ...]] = []
    segments: list[tuple[int, ...]] = []
    tiles: list[tuple[int, ...]] = []
    first = singles
    for slot, rows, length in np.stack([host_metadata.slots, host_metadata.query_lens, host_metadata.lengths], 1)[
        singles:
    ].tolist():
        ends = [*sorted(saves[slot]), (length, slot)]  # the last segment is empty if a checkpoint ends the chunk
        sequences.append((slot, len(segments), len(segments) + len(ends)))
        start = first
        for end_length, block in ends:
            stop = first + rows - (length - end_length)
            segments.append((start, stop, len(tiles), block))
            tiles += [
                (row, min(row + KDA_TILE_TOKENS, stop), first, slot) for row in range(start, stop, KDA_TILE_TOKENS)
            ]
            start = stop
        first += rows
    tables = [np.array(table, np.int32) for table in (sequences, segments, tiles)]
    if not sequences:  # as in every decode step
        return Runs(singles, *[torch.empty(0, dtype=torch.int32, device=device)] * len(tables))
    return Runs(singles, *(upload(table, device) for table in tables))


class RunPlan:
    """Holds the layout of the step under way, for all layers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def update(self, host_metadata: HostAttentionMetadata) -> None:
        self.current = lay_out(host_metadata, self._device)
