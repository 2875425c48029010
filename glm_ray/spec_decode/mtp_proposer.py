"""Proposes drafts with the checkpoint's MTP layer, and keeps what each slot needs for its next proposal."""

from typing import Protocol

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Sampled
from glm_ray.models.interface import Batch, Draft


class DraftRunner(Protocol):
    """What a proposal needs of the `ModelRunner`, which explains each method."""

    def place_tokens(self, slots: Tensor, positions: Tensor, is_live: Tensor) -> AttentionMetadata: ...

    def plan_speculative_batch(
        self, token_ids: Tensor, metadata: AttentionMetadata, tokens_per_seq: int, max_length: int
    ) -> Batch: ...

    def sample(self, hidden: Tensor, slots: Tensor, positions: Tensor, logits_buffer: Tensor) -> Sampled: ...


class MTPProposer:
    """It never waits for the device."""

    def __init__(self, draft: Draft, num_slots: int, device: torch.device) -> None:
        self._draft = draft
        # Tokens in each slot's cache. The host learns a step late how many drafts were accepted, so it has only bounds.
        self.lengths = torch.zeros(num_slots, dtype=torch.int32, device=device)
        # The draft layer's output for each slot's last token.
        self._draft_states = [
            torch.zeros((num_slots, *spec.shape), dtype=spec.dtype, device=device) for spec in draft.draft_states
        ]

    def propose(
        self,
        runner: DraftRunner,
        first_token_ids: Tensor,
        slots: Tensor,
        first_positions: Tensor,
        num_drafts: Tensor,
        tokens_per_seq: int,
        max_length: int,
        logits_buffer: Tensor,
    ) -> Tensor:
        """[sequences, tokens_per_seq]: each sequence's first token, then its `num_drafts` drafts, then padding.

        The first draft is sampled from the draft state that `update` has kept. Each further one takes the draft layer
        through one more token.
        """
        columns = [first_token_ids]
        draft_states = [by_slot[slots] for by_slot in self._draft_states] if tokens_per_seq > 1 else []
        for depth in range(1, tokens_per_seq):
            if depth > 1:
                is_live = num_drafts >= depth
                # At a position the draft layer reads the token of the next one, which is the draft at `depth - 1`.
                metadata = runner.place_tokens(slots, first_positions + (depth - 2), is_live)
                batch = runner.plan_speculative_batch(columns[-1], metadata, 1, max_length)
                last_cached = runner.place_tokens(slots, first_positions - 1, is_live)
                draft_states = self._draft.extend(batch, draft_states, last_cached)
            columns.append(runner.sample(draft_states[0], slots, first_positions + depth, logits_buffer).token_ids)
        return torch.stack(columns, 1)

    def update(self, batch: Batch, hidden: Tensor, last_indices: Tensor) -> None:
        """Take the draft layer through a step's tokens, and keep its output for the last that counts in each sequence.

        `hidden` is the model's output, and `batch.token_ids` has the token that comes after each of the step's.
        """
        draft_states = self._draft.forward(batch, hidden)
        slots = batch.metadata.slots[last_indices]
        self.lengths[slots] = batch.metadata.positions[last_indices] + 1
        for by_slot, by_token in zip(self._draft_states, draft_states, strict=True):
            by_slot[slots] = by_token[last_indices]
