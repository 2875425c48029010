"""Lays a step out for the kernels that carry recurrent state from token to token."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    """The first sequences, which have one token and save no checkpoint, go to the decode kernel and need no tables.

    Verified tokens are left out, and all that comes after them counts as chunks.
    """
    checkpoints_by_slot = defaultdict(list)
    for slot, length, state_block in host_metadata.saves:
        checkpoints_by_slot[slot].append((length, state_block))
    is_single = (host_metadata.query_lens == 1) & ~np.isin(host_metadata.slots, list(checkpoints_by_slot))
    num_singles = 0 if host_metadata.verified_tokens else int(np.logical_and.accumulate(is_single).sum())
    first_token = num_singles or host_metadata.verified_tokens
    if first_token == len(is_single):  # as in every decode step
        no_table = torch.empty(0, dtype=torch.int32, device=device)
        return Runs(num_singles, no_table, no_table, no_table)

    sequences: list[_Sequence] = []
    segments: list[_Segment] = []
    tiles: list[_Tile] = []
    chunks = np.stack([host_metadata.slots, host_metadata.query_lens, host_metadata.lengths], 1)[first_token:]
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
    """Holds the layout of the step under way, for all layers.

    Verified tokens may be rejected, so a layer leaves their state alone, and moves it in `when_kept`.
    """

    runs: Runs

    def __init__(self, device: torch.device, keeps_later: bool = False) -> None:
        """With `keeps_later`, other steps may run before the counts are known."""
        self._device, self._keeps_later = device, keeps_later
        self.verified_tokens, self.tokens_per_seq = 0, 1
        self._kept_counts: Tensor | None = None
        self._on_kept: list[Callable[[Tensor], None]] = []

    @property
    def has_runs(self) -> bool:
        return self.runs.singles > 0 or len(self.runs.sequences) > 0

    def update(self, host_metadata: HostAttentionMetadata) -> None:
        self.runs = plan_runs(host_metadata, self._device)
        self.verified_tokens, self.tokens_per_seq = host_metadata.verified_tokens, host_metadata.tokens_per_seq
        self._kept_counts, self._on_kept = None, []

    def verified_part(self, x: Tensor) -> Tensor:
        """A copy if `x` may be overwritten, or has chunks too: such large tensors must be free for the next layer."""
        part = x[: self.verified_tokens]
        return part.clone() if self.has_runs or self._keeps_later else part

    def verified_slots(self, slots: Tensor) -> Tensor:
        """These lie in the step's inputs, which only the next step overwrites."""
        return self.verified_part(slots) if self._keeps_later else slots[: self.verified_tokens]

    def when_kept(self, update_state: Callable[..., None], *arguments: object) -> None:
        """Calls it with these and the counts of kept tokens, once those are known. To the draft layer they are."""
        if self._kept_counts is None:
            self._on_kept.append(partial(update_state, *arguments))
        else:
            update_state(*arguments, self._kept_counts)

    def keep(self, counts: Tensor) -> None:
        self._kept_counts = counts
        self.take_updates()(counts)

    def take_updates(self) -> Callable[[Tensor], None]:
        """All that waits for this step's counts."""
        updates, self._on_kept = self._on_kept, []

        def update_all(counts: Tensor) -> None:
            for update_state in updates:
                update_state(counts)

        return update_all
