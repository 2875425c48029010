"""One rank's speculative steps: draft, verify, and keep what was right. It never waits for the device.

A stream with L tokens in its cache verifies its last sample and k drafts, at positions L to L + k, and samples after
each. A draft is accepted if it is the very token that was sampled there. The noise depends on seed and position alone,
so the output is what it would be without drafts, sampled or greedy. Drafts are drawn with that same noise, which makes
them agree about as often as the two distributions do.

Rejected rows lie past the stream's length, and are overwritten before anything reads them. Recurrent state moves only
once it is known how many rows are kept. The host learns that a step later, so lengths are kept on the device.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, Sampled, upload
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.models.interface import Batch, Draft, Model
from glm_ray.sampling.sampler import Fetch, Pending, Sampler
from glm_ray.worker.cuda_graphs import Stages, aligned_tokens, graph_sizes


class _Inputs(NamedTuple):
    """By sequence, in one int32 buffer."""

    slots: Tensor
    drafts: Tensor
    is_fed_back: Tensor
    token_ids: Tensor  # these two count if it is not
    positions: Tensor
    has_next: Tensor
    next_token_ids: Tensor


def _known_next(step: SchedulerOutput) -> list[list[int]]:
    """By sequence: whether the token after its last row is known and not sampled, and which it is."""
    known = [None] * (len(step.slots) - len(step.next_token_ids)) + step.next_token_ids
    return [[each is not None for each in known], [each or 0 for each in known]]


class Speculator:
    def __init__(
        self,
        model: Model,
        draft: Draft,
        sampler: Sampler,
        cache: KVCacheTensors,
        tables: Tensor,
        vocab_size: int,
        limits: Limits,
    ) -> None:
        self._model, self._draft, self._sampler, self._cache = model, draft, sampler, cache
        self._tables, self._vocab_size, self._limits = tables, vocab_size, limits
        self._lengths = tables.new_zeros(len(tables))  # by slot, as are the leads of its last row
        self._draft_states = [
            tables.new_zeros((len(tables), *lead.shape), dtype=lead.dtype) for lead in draft.draft_states
        ]
        self._inputs = tables.new_zeros((len(_Inputs._fields), aligned_tokens(limits.max_num_seqs)))
        self.graphs = [Stages() for _ in range(1 + limits.speculative_tokens)]  # by number of drafts
        self._graph_logits = self._new_logits(0)

    def launch(self, step: SchedulerOutput) -> Pending:
        count, tokens_per_seq = len(step.slots), max(step.query_lens)
        graphs = self.graphs[tokens_per_seq - 1]
        if size := graphs.size_for(count):
            self._prepare(step, size)
            logits, stages = self._graph_logits, graphs.replay(size)
        else:
            logits = self._new_logits(count * tokens_per_seq)
            stages = self._stages(self._prepare(step, count), tokens_per_seq, max(step.lengths), logits)
        token_ids = next(stages)
        # Their masks are made while it verifies.
        drafts = Fetch([token_ids[:count, 1:]]) if step.processes_logits and tokens_per_seq > 1 else None
        sampled, slots, positions = next(stages)
        logits = logits[: count * tokens_per_seq, : self._vocab_size]
        redraw = partial(self._sampler.resample, logits, slots, positions, sampled) if step.processes_logits else None
        return Pending(logits, sampled, step.top_logprobs, None, redraw, lambda: next(stages)[:count], drafts)

    def run_draft_layer(
        self, step: SchedulerOutput, batch: Batch, hidden: Tensor, logits_indices: Tensor, sampled: Sampled
    ) -> None:
        """Take the draft layer through the rows of a step that the host has placed, once its tokens are final."""
        rows = sum(step.query_lens)
        has_next, known = upload(np.array(_known_next(step), np.int32), hidden.device)
        positions, slots, slot_mapping, _ = batch.metadata
        metadata = AttentionMetadata(positions[:rows], slots[:rows], slot_mapping[:rows], self._tables)
        token_ids = batch.token_ids[:rows].roll(-1)
        token_ids[logits_indices] = torch.where(has_next > 0, known, sampled.token_ids)
        self._remember(
            self._draft.forward(Batch(token_ids, metadata, batch.caches), hidden[:rows]), metadata, logits_indices
        )

    def capture(self) -> None:
        limits, pool, stream = self._limits, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        shapes = [
            (size, 1 + drafts)
            for drafts in range(len(self.graphs))
            for size in graph_sizes(max_speculating_seqs(limits.max_num_seqs, drafts))
        ]
        shapes.sort(key=math.prod, reverse=True)
        self._graph_logits = self._new_logits(math.prod(shapes[0]))
        for size, tokens_per_seq in shapes:
            inputs = self._prepare(SchedulerOutput([], [], [], [], [], 0, [], 0), size)
            run = partial(self._stages, inputs, tokens_per_seq, limits.max_model_len, self._graph_logits)
            self.graphs[tokens_per_seq - 1].capture(size, run, pool, stream)

    def _new_logits(self, rows: int) -> Tensor:
        return self._tables.new_empty((rows, self._model.logits_width), dtype=torch.float32)

    def _prepare(self, step: SchedulerOutput, size: int) -> _Inputs:
        """Sequences past the step's own have one row, at position 0 of the spare slot."""
        count, fed_back = len(step.slots), step.num_fed_back
        host = np.zeros(self._inputs.shape, np.int32)
        host[0] = self._cache.spare_slot
        host[0, :count], host[1, :count] = step.slots, np.subtract(step.query_lens, 1)
        host[2, :fed_back], host[3, fed_back:count] = 1, step.token_ids
        host[4, :count], host[5:, :count] = np.subtract(step.lengths, step.query_lens), _known_next(step)
        return _Inputs(*self._inputs.copy_(upload(host, self._inputs.device))[:, :size])

    def _stages(self, inputs: _Inputs, tokens_per_seq: int, longest: int, logits: Tensor) -> Iterator[Any]:
        """Steering comes between them: it reads the drafts, and changes the samples."""
        slots, is_fed_back = inputs.slots, inputs.is_fed_back > 0
        starts = torch.where(is_fed_back, self._lengths[slots], inputs.positions)
        first_token_ids = torch.where(is_fed_back, self._sampler.last_token_ids[slots], inputs.token_ids)
        token_ids = self._guess(
            inputs, starts, first_token_ids, tokens_per_seq, longest, logits
        )  # [sequences, rows each]
        yield token_ids

        offsets = torch.arange(tokens_per_seq, dtype=torch.int32, device=slots.device)
        is_live = offsets <= inputs.drafts[:, None]
        metadata = self._metadata(slots[:, None], starts[:, None] + offsets, is_live)
        batch = self._batch(token_ids.flatten(), metadata, tokens_per_seq, longest)
        hidden, positions = self._model.forward(batch), metadata.positions + 1
        sampled = self._sample(hidden, metadata.slots, positions, logits)
        yield sampled, metadata.slots, positions

        drawn = sampled.token_ids.view(-1, tokens_per_seq)
        is_right = is_live[:, 1:] & (token_ids[:, 1:] == drawn[:, :-1])
        accepted = is_right.cumprod(1).sum(1, dtype=torch.int32)
        logits_indices = tokens_per_seq * torch.arange(len(slots), device=slots.device) + accepted
        self._sampler.last_token_ids[slots] = sampled.token_ids[logits_indices]
        kept = accepted + 1
        for move_state in batch.on_kept:  # before the draft layer, which has the step's last all-reduce
            move_state(kept)
        following = torch.where(inputs.has_next[:, None] > 0, inputs.next_token_ids[:, None], drawn).flatten()
        draft_states = self._draft.forward(replace(batch, token_ids=following, shared={}, kept=kept), hidden)
        self._remember(draft_states, metadata, logits_indices)
        yield accepted

    def _guess(
        self, inputs: _Inputs, starts: Tensor, token_ids: Tensor, tokens_per_seq: int, longest: int, logits: Tensor
    ) -> Tensor:
        """The first draft comes from the leads of the stream's last row, and each further one takes a row more."""
        slots, columns = inputs.slots, [token_ids]
        draft_states = [each[slots] for each in self._draft_states] if tokens_per_seq > 1 else []
        for depth in range(1, tokens_per_seq):
            if depth > 1:
                is_live = inputs.drafts >= depth
                batch = self._batch(columns[-1], self._metadata(slots, starts + (depth - 2), is_live), 1, longest)
                draft_states = self._draft.extend(batch, draft_states, self._metadata(slots, starts - 1, is_live))
            columns.append(self._sample(draft_states[0], slots, starts + depth, logits).token_ids)
        return torch.stack(columns, 1)

    def _metadata(self, slots: Tensor, positions: Tensor, is_live: Tensor) -> AttentionMetadata:
        page_size, positions = self._limits.page_size, (positions * is_live).flatten()
        slots = torch.where(is_live, slots, self._cache.spare_slot).flatten()
        slot_mapping = self._tables[slots, positions // page_size] * page_size + positions % page_size
        return AttentionMetadata(positions, slots, slot_mapping, self._tables)

    def _batch(self, token_ids: Tensor, metadata: AttentionMetadata, tokens_per_seq: int, longest: int) -> Batch:
        self._model.plan(HostAttentionMetadata.unplaced(len(token_ids), longest))
        return Batch(token_ids, metadata, self._cache.views, tokens_per_seq=tokens_per_seq)

    def _sample(self, hidden: Tensor, slots: Tensor, positions: Tensor, logits: Tensor) -> Sampled:
        self._model.project(hidden, logits[: len(hidden)])
        return self._sampler.sample(logits[: len(hidden), : self._vocab_size], slots, positions)

    def _remember(self, draft_states: list[Tensor], metadata: AttentionMetadata, logits_indices: Tensor) -> None:
        slots = metadata.slots[logits_indices]
        self._lengths[slots] = metadata.positions[logits_indices] + 1
        for by_slot, lead in zip(self._draft_states, draft_states, strict=True):
            by_slot[slots] = lead[logits_indices]
