"""Proposes drafts with the checkpoint's MTP layer, and keeps what each slot needs for its next proposal."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from glm_ray.models.interface import Batch, Draft


class MTPProposer:
    """It never waits for the device."""

    def __init__(self, draft: Draft, num_slots: int, device: torch.device) -> None:
        self._draft = draft
        # The draft layer's output for each slot's last token.
        self._draft_states = [
            torch.zeros((num_slots, *spec.shape), dtype=spec.dtype, device=device) for spec in draft.draft_states
        ]

    def propose(self, slots: Tensor, batches: list[Batch], sample: Callable[[Tensor, int], Tensor]) -> Iterator[Tensor]:
        """Yields a draft for each sequence, as many times as there are `batches`, whose tokens are ignored.

        The first batch places each sequence's last cached token, and the others the positions after it. The first
        draft is sampled from the draft state that `update` has kept. Each further one takes the draft layer through
        one more token. `sample` is given hidden states and the depth, from 1.
        """
        draft_states = [by_slot[slots] for by_slot in self._draft_states]
        yield (token_ids := sample(draft_states[0], 1))
        for depth, batch in enumerate(batches[1:], 2):
            # At a position the draft layer reads the token of the next one, which is the draft before.
            draft_states = self._draft.extend(replace(batch, token_ids=token_ids), draft_states, batches[0].metadata)
            yield (token_ids := sample(draft_states[0], depth))

    def update(self, batch: Batch, hidden: Tensor, last_indices: Tensor, next_token_ids: Tensor) -> None:
        """Take the draft layer through a step's tokens, and keep its output for the last that counts in each sequence.

        `hidden` is the model's output for `batch`, and `next_token_ids` follow those last tokens.
        """
        following_ids = batch.token_ids.roll(-1)
        following_ids[last_indices] = next_token_ids
        draft_states = self._draft.forward(replace(batch, token_ids=following_ids), hidden)
        slots = batch.metadata.slots[last_indices]
        for by_slot, by_token in zip(self._draft_states, draft_states, strict=True):
            by_slot[slots] = by_token[last_indices]
