"""Samples tokens on the device, where it keeps each slot's sampling settings and last token."""

import numpy as np
import torch
from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.integers import cdiv
from glm_ray.ipc.scheduler_output import SlotStart
from glm_ray.kernels.interface import KernelBackend, Sampled, SamplingTable, upload
from glm_ray.sampling.logits_processors import Adjustment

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
        self._table.floats.copy_(upload(self._floats, self._device))
        self._table.integers.copy_(upload(self._integers.view(np.int32), self._device))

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
                indices, processed = self._process_logits(logits, adjustments[start : start + RESAMPLED_TOKENS_AT_ONCE])
                sampled.token_ids[indices] = self._ops.sample(
                    processed, slots[indices], positions[indices], self._table
                ).token_ids
                del processed  # the memory plan has room for one such copy at a time
        self.last_token_ids[slots] = self._group.broadcast(sampled.token_ids)

    def _process_logits(self, logits: Tensor, adjustments: list[Adjustment]) -> tuple[Tensor, Tensor]:
        """The index of each adjusted sample, and a copy of its logits with the mask, penalties and biases applied."""
        vocab_size = logits.shape[1]
        bitmasks: list[np.ndarray] = []

        def add_bitmask(bitmask: np.ndarray | None) -> int:
            if bitmask is None:
                return _NO_BITMASK
            bitmasks.append(bitmask)
            return len(bitmasks) - 1

        table = [(change.row, add_bitmask(change.allowed), add_bitmask(change.repeated)) for change in adjustments]
        penalties = [change.repetition_penalty for change in adjustments]
        stacked = np.stack(bitmasks) if bitmasks else np.zeros((1, cdiv(vocab_size, 32)), np.int32)
        device_table = upload(np.array(table, np.int32), self._device)
        device_penalties = upload(np.array(penalties, np.float32), self._device)
        processed = self._ops.process_logits(logits, device_table, device_penalties, upload(stacked, self._device))

        biased = np.concatenate([change.token_ids + index * vocab_size for index, change in enumerate(adjustments)])
        if len(biased):
            amounts = np.concatenate([change.amounts for change in adjustments])
            processed.view(-1).index_add_(0, upload(biased, self._device), upload(amounts, self._device))
        return device_table[:, 0], processed
