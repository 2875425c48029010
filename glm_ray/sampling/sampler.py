"""Samples tokens on the device, where it keeps each slot's sampling settings and last token."""

import numpy as np
import torch
from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.ipc.scheduler_output import SlotStart
from glm_ray.kernels.interface import KernelBackend, Sampled, SamplingTable, upload_into
from glm_ray.sampling.bitmask import bitmask_words
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.sampling.staging import upload_together

_MIN_TEMPERATURE = 1e-5  # below this a temperature counts as greedy: dividing by it could overflow
_MIN_TOP_P = 1e-30  # still above zero in float32
_NO_BITMASK = -1
RESAMPLED_TOKENS_AT_ONCE = 64


class Sampler:
    def __init__(self, ops: KernelBackend, group: Group, num_slots: int, device: torch.device) -> None:
        self._ops, self._group, self._device = ops, group, device
        self.last_token_ids = torch.zeros(num_slots, dtype=torch.int32, device=device)
        # The host's copy of the table, whose columns `SamplingTable` lists.
        self._floats = np.zeros((num_slots, 3), np.float32)
        self._integers = np.zeros((num_slots, 3), np.uint32)
        self._table = SamplingTable(
            torch.zeros((num_slots, 3), dtype=torch.float32, device=device),
            torch.zeros((num_slots, 3), dtype=torch.int32, device=device),
        )

    def start(self, starts: list[SlotStart]) -> None:
        """Take the settings of the slots that have a new owner."""
        for slot, sampling in starts:
            temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0.0
            self._floats[slot] = temperature, max(sampling.top_p, _MIN_TOP_P), sampling.min_p
            seed_high, seed_low = divmod(sampling.seed % 2**64, 2**32)
            self._integers[slot] = min(sampling.top_k, 2**31 - 1), seed_low, seed_high
        upload_into(self._floats, self._table.floats)
        upload_into(self._integers.view(np.int32), self._table.integers)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Sampled:
        """Draws tokens, which their slots then feed back."""
        sampled = self.draw(logits, slots, positions)
        self.last_token_ids[slots] = sampled.token_ids
        return sampled

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Sampled:
        """Rank 0 alone samples, so ranks can't drift apart. `positions` are those of the new tokens."""
        if self._group.rank == 0:
            sampled = self._ops.sample(logits, slots, positions, self._table)
        else:
            sampled = Sampled(torch.zeros_like(slots), logits.new_zeros(len(slots)))
        self._group.broadcast(sampled.token_ids)
        return sampled

    def resample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, sampled: Sampled, adjustments: list[Adjustment]
    ) -> None:
        """Draw some of `sampled` again, from processed copies of their logits. The normalisers stay the model's own."""
        if self._group.rank == 0:
            for start in range(0, len(adjustments), RESAMPLED_TOKENS_AT_ONCE):
                piece = adjustments[start : start + RESAMPLED_TOKENS_AT_ONCE]
                self._draw_again(logits, slots, positions, sampled, piece)
        self.last_token_ids[slots] = self._group.broadcast(sampled.token_ids)

    def _draw_again(
        self, logits: Tensor, slots: Tensor, positions: Tensor, sampled: Sampled, adjustments: list[Adjustment]
    ) -> None:
        """Its scratch is free when it returns: the memory plan has room for that of one call at a time."""
        rows, processed = self._process_logits(logits, adjustments)
        again = self._ops.sample(processed, slots.index_select(0, rows), positions.index_select(0, rows), self._table)
        sampled.token_ids.index_copy_(0, rows, again.token_ids)

    def _process_logits(self, logits: Tensor, adjustments: list[Adjustment]) -> tuple[Tensor, Tensor]:
        """The row of each adjusted sample, and a copy of its logits with the mask, penalties and biases applied."""
        vocab_size = logits.shape[1]
        bitmasks: list[np.ndarray] = []

        def add_bitmask(bitmask: np.ndarray | None) -> int:
            if bitmask is None:
                return _NO_BITMASK
            bitmasks.append(bitmask)
            return len(bitmasks) - 1

        choices = [(change.row, add_bitmask(change.allowed), add_bitmask(change.repeated)) for change in adjustments]
        arrays: list[np.ndarray] = [
            np.array([change.row for change in adjustments], np.int64),
            np.array(choices, np.int32),
            np.array([change.repetition_penalty for change in adjustments], np.float32),
            np.array(bitmasks) if bitmasks else np.zeros((1, bitmask_words(vocab_size)), np.int32),
        ]
        counts = [len(change.token_ids) for change in adjustments]
        if any(counts):
            row_starts = np.arange(len(adjustments), dtype=np.int32) * vocab_size
            arrays.append(np.concatenate([change.token_ids for change in adjustments]) + row_starts.repeat(counts))
            arrays.append(np.concatenate([change.amounts for change in adjustments]))
        rows, device_choices, penalties, sets, *biases = upload_together(arrays, self._device)
        processed = self._ops.process_logits(logits, device_choices, penalties, sets)
        if biases:
            processed.view(-1).index_add_(0, *biases)
        return rows, processed
