"""The device's part of a step with drafts: it proposes them, lays them out to be verified, and keeps the right ones.

The host may not know yet how many drafts the step before accepted, so the device works out the positions.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata
from glm_ray.kv_cache.tensors import KVCacheTensors, state_bytes
from glm_ray.models.interface import Batch, Model
from glm_ray.sampling.sampler import Sampler
from glm_ray.spec_decode.acceptance import count_accepted
from glm_ray.spec_decode.mtp_proposer import MTPProposer
from glm_ray.worker.draft_inputs import DraftInputs
from glm_ray.worker.page_tables import PageTables


class Verified(NamedTuple):
    """Each is [sequences, tokens per sequence]: the last sample, the drafts, and then padding."""

    token_ids: Tensor
    positions: Tensor
    is_live: Tensor


class Accepted(NamedTuple):
    """For each sequence of the step."""

    counts: Tensor  # of drafts
    last_samples: Tensor  # the index of the sample that it goes on from
    token_ids: Tensor  # of that sample


class Speculator:
    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        group: Group,
        cache: KVCacheTensors,
        page_tables: PageTables,
        limits: Limits,
    ) -> None:
        self._model, self._sampler, self._group = model, sampler, group
        self._cache, self._page_tables, self._limits = cache, page_tables, limits
        self._has_state = state_bytes(model.cache) > 0
        self._device = page_tables.on_device.device
        self.inputs = DraftInputs(limits, cache.spare_slot, self._device)
        self._accepted = torch.zeros_like(sampler.last_token_ids)  # by slot: the drafts that its last verify step kept
        self._proposed = self._accepted.new_zeros((limits.speculative_tokens, self.inputs.max_seqs))  # by depth

    def propose(
        self,
        proposer: MTPProposer,
        num_seqs: int,
        depth: int,
        max_length: int,
        compute_logits: Callable[[Tensor], Tensor],
    ) -> None:
        """Fills `_proposed`. All depths are placed at once, because that takes a dozen small kernels."""
        inputs = self.inputs.aligned(num_seqs)
        rows = torch.arange(depth + 2, dtype=torch.int32, device=self._device)[:, None]
        positions = inputs.positions + self._accepted[inputs.slots] * inputs.is_uncertain + (rows - 1)
        placed = self._place(inputs.slots, positions[:depth], inputs.num_proposed > rows[:depth])
        slots = inputs.slots[:num_seqs]
        batches = [self._batch(slots, *(part[row, :num_seqs] for part in placed)) for row in range(depth)]

        def sample(hidden: Tensor, depth: int) -> Tensor:
            return self._sampler.draw(compute_logits(hidden), slots, positions[depth + 1, :num_seqs]).token_ids

        self._model.plan(HostAttentionMetadata.unplaced(num_seqs, 1, max_length))
        for row, token_ids in enumerate(proposer.propose(slots, batches, sample)):
            self._proposed[row, :num_seqs] = token_ids

    def lay_out(self, num_seqs: int, tokens_per_seq: int) -> Verified:
        """Call it after `propose`, if any sequence's drafts are the draft layer's. Padding is token 0."""
        inputs = self.inputs.first(num_seqs)
        offsets = torch.arange(tokens_per_seq, dtype=torch.int32, device=self._device)
        shifted = (self._accepted[inputs.slots] * inputs.is_uncertain)[:, None] + offsets
        drafts = self.inputs.copied[:num_seqs].gather(1, shifted[:, :-1].long())
        if self._model.draft:
            proposed = self._proposed[: tokens_per_seq - 1, :num_seqs].T
            drafts = torch.where(inputs.num_proposed[:, None] > 0, proposed, drafts)
        first_ids = inputs.token_ids.addcmul(self._sampler.last_token_ids[inputs.slots], inputs.is_fed_back)
        is_live = offsets <= inputs.num_drafts[:, None]
        token_ids = torch.cat([first_ids[:, None], drafts], 1) * is_live
        return Verified(token_ids, inputs.positions[:, None] + shifted, is_live)

    def plan_verifying(self, verified: Verified, max_length: int) -> Batch:
        """For a step with nothing else in it, of whose sequences the host knows only that none passes `max_length`."""
        num_seqs, tokens_per_seq = verified.token_ids.shape
        placed = self._place(self.inputs.first(num_seqs).slots[:, None], verified.positions, verified.is_live)
        self._model.plan(HostAttentionMetadata.unplaced(num_seqs, tokens_per_seq, max_length))
        return self._batch(verified.token_ids.flatten(), *(part.flatten() for part in placed))

    def accept(self, verified: Verified, slots: Tensor, sampled_ids: Tensor) -> Accepted:
        """`slots` are of all the step's sequences, which each have as many samples. The verified ones come first."""
        (num_verified, tokens_per_seq), may_stay = verified.token_ids.shape, verified.is_live
        if self._limits.num_checkpoints:  # a sequence stops at each edge between pages, where its state is saved
            pages = verified.positions // self._limits.page_size
            may_stay = may_stay & (pages == pages[:, :1])
        counts = count_accepted(verified.token_ids, sampled_ids.view(-1, tokens_per_seq)[:num_verified], may_stay)
        if self._has_state:
            self._model.keep(counts + 1)  # the first token is no draft, and always stays
            if not self._model.draft:  # whose all-reduces follow. No step may touch state after its last one
                self._group.all_reduce(torch.zeros(1, device=self._device))
        if num_verified < len(slots):
            counts = functional.pad(counts, (0, len(slots) - num_verified))
        last_samples = torch.arange(0, len(sampled_ids), tokens_per_seq, device=self._device) + counts
        self._accepted[slots] = counts
        self._sampler.last_token_ids[slots] = token_ids = sampled_ids[last_samples]
        return Accepted(counts, last_samples, token_ids)

    def _place(self, slots: Tensor, positions: Tensor, is_live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Positions, slots and slot mapping, broadcast. Padding goes to position 0 of the spare slot."""
        positions, slots = positions * is_live, torch.where(is_live, slots, self._cache.spare_slot)
        return positions, slots, self._page_tables.slot_mapping_on_device(slots, positions)

    def _batch(self, token_ids: Tensor, positions: Tensor, slots: Tensor, slot_mapping: Tensor) -> Batch:
        metadata = AttentionMetadata(positions, slots, slot_mapping, self._page_tables.on_device)
        return Batch(token_ids, metadata, self._cache.views)
