"""Lays a step out for the layers that carry state from row to row."""

from collections import defaultdict

import numpy as np
import torch

from glm_ray.kernels.interface import RUN_TILE_ROWS, Runs, Spans, upload


def lay_out(spans: Spans, device: torch.device) -> Runs:
    saves = defaultdict(list)
    for slot, length, block in spans.saves:
        saves[slot].append((length, block))
    is_single = (spans.row_counts == 1) & ~np.isin(spans.slots, list(saves))
    singles = int(np.logical_and.accumulate(is_single).sum())

    sequences: list[tuple[int, ...]] = []
    segments: list[tuple[int, ...]] = []
    tiles: list[tuple[int, ...]] = []
    first = singles
    for slot, rows, length in np.stack([spans.slots, spans.row_counts, spans.lengths], 1)[singles:].tolist():
        ends = [*sorted(saves[slot]), (length, slot)]  # the last segment is empty if a checkpoint ends the chunk
        sequences.append((slot, len(segments), len(segments) + len(ends)))
        start = first
        for end_length, block in ends:
            stop = first + rows - (length - end_length)
            segments.append((start, stop, len(tiles), block))
            tiles += [(row, min(row + RUN_TILE_ROWS, stop), first, slot) for row in range(start, stop, RUN_TILE_ROWS)]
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

    def update(self, spans: Spans) -> None:
        self.current = lay_out(spans, self._device)
