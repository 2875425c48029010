"""Runs steps on one rank: the forward pass, logits and sampling, eagerly or from CUDA graphs.

A step is one of three kinds:

- A decode step has one token for each sequence, and is a single graph.
- A step with prompt chunks replays at most its forward pass from a graph.
- A speculative step is three graphs: draft, verify, accept. The host doesn't yet know how many drafts the step before
  accepted, so the device computes the attention metadata (positions and slot mapping).

Nothing here waits for the device, so the host prepares a step while the one before it runs.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.parallel import ParallelLayout
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, KernelBackend, Sampled, upload
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.memory.sizing import MAX_GRAPHED_CHUNK_TOKENS, max_speculating_seqs
from glm_ray.models.interface import Batch, Model
from glm_ray.sampling.prompt_logprobs import SCORED_TOKENS_AT_ONCE, score_prompt_tokens
from glm_ray.sampling.sampler import Sampler
from glm_ray.spec_decode.acceptance import count_accepted
from glm_ray.spec_decode.mtp_proposer import MTPProposer
from glm_ray.worker.cuda_graphs import Graphs, StagedGraphs, graph_sizes
from glm_ray.worker.dummy_steps import dummy_step
from glm_ray.worker.inputs import InputBuffers, NextTokens, SpeculativeInputs, StepInputs
from glm_ray.worker.page_tables import PageTables
from glm_ray.worker.pending_output import DeviceOutput, HostCopy, PendingOutput

_MIN_GRAPHED_CHUNK_TOKENS = 64


class ModelRunner:
    def __init__(
        self,
        model: Model,
        ops: KernelBackend,
        layout: ParallelLayout,
        group: Group,
        vocab_size: int,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.cache = KVCacheTensors(model.cache, limits, device)
        self._model, self._vocab_size, self._device = model, vocab_size, device
        num_slots = limits.max_num_seqs + 1  # with the spare one
        self._sampler = Sampler(ops, group, num_slots, device)
        self._page_tables = PageTables(layout, limits, self.cache.spare_page, device)
        self._inputs = InputBuffers(limits, self.cache, self._page_tables, device)
        self._proposer = MTPProposer(model.draft, num_slots, device) if model.draft else None
        self.decode_graphs = Graphs[Sampled]()
        self.chunk_graphs = Graphs[Tensor]()
        self.speculative_graphs = [StagedGraphs() for _ in range(1 + limits.speculative_tokens)]  # by number of drafts
        self._graph_logits = self._new_logits(0)  # what decode and speculative graphs write to, once they are captured

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> PendingOutput:
        self._update_slots(step)
        if self._proposer and step.is_speculative:
            return self._launch_speculative(self._proposer, step)
        # Sequences come in order of their token counts, so the last has the most.
        is_decode = step.query_lens[-1] == 1 and not (step.saves or step.scored_indices)
        if is_decode and (graph_size := self.decode_graphs.size_for(len(step.slots))):
            return self._launch_decode_graph(step, graph_size)
        return self._launch_chunks(step)

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        """Whole steps, from the token that is fed back to the one that is sampled."""
        if self._proposer:
            self._capture_speculative_graphs(self._proposer)
            return

        def run(inputs: StepInputs[Tensor]) -> Sampled:
            self._feed_back(inputs)
            hidden = self._model.forward(self._batch(inputs))
            return self._sample_last_tokens(hidden, inputs, self._graph_logits)

        self._graph_logits = self._new_logits(self.limits.max_num_seqs)
        for size in graph_sizes(self.limits.max_num_seqs):
            inputs = self._prepare(dummy_step([]), size, is_decode_graph=True)
            self.decode_graphs.capture(size, size, partial(run, inputs))

    @torch.inference_mode()
    def capture_chunk_graphs(self) -> None:
        """The forward pass of short chunks, but for the kernels that depend on how they divide into sequences."""

        def run(inputs: StepInputs[Tensor]) -> Tensor:
            return self._model.forward(self._batch(inputs, self.chunk_graphs.run_outside))

        max_tokens = min(self.limits.max_prefill_tokens, MAX_GRAPHED_CHUNK_TOKENS)
        for size in graph_sizes(max_tokens):
            if size >= min(max_tokens, _MIN_GRAPHED_CHUNK_TOKENS):
                self.chunk_graphs.capture(size, 1, partial(run, self._prepare(dummy_step([1]), size)))

    # Shared by all kinds of step.

    def _update_slots(self, step: SchedulerOutput) -> None:
        if step.scrubbed_pages:
            self.cache.scrub(step.scrubbed_pages)
        if step.starts:
            self._sampler.start(step.starts)
        if step.new_pages:
            self._page_tables.extend(step.new_pages)
        for slot, checkpoint in step.restores:
            self.cache.restore(slot, checkpoint)
        for slot, checkpoint in step.snapshots:
            self.cache.snapshot(slot, checkpoint)

    def _new_logits(self, num_samples: int) -> Tensor:
        return torch.empty((num_samples, self._model.logits_width), dtype=torch.float32, device=self._device)

    def _compute_logits(self, hidden: Tensor, logits_buffer: Tensor) -> Tensor:
        """They are the first rows of `logits_buffer`, without the columns that pad the vocabulary."""
        num_samples = len(hidden)
        self._model.project(hidden, logits_buffer[:num_samples])
        return logits_buffer[:num_samples, : self._vocab_size]

    def _resampler(
        self, step: SchedulerOutput, output: DeviceOutput, slots: Tensor, positions: Tensor
    ) -> Callable[..., None] | None:
        """Graphs sample as if no request had logits processors, and this draws those that do again."""
        if not step.processes_logits:
            return None
        return partial(self._sampler.resample, output.logits, slots, positions, output.sampled)

    # Steps whose attention metadata the host computes.

    def _launch_decode_graph(self, step: SchedulerOutput, graph_size: int) -> PendingOutput:
        num_seqs = len(step.slots)
        inputs = self._prepare(step, graph_size, is_decode_graph=True)
        sampled = self.decode_graphs.replay(graph_size, num_seqs)
        output = DeviceOutput(self._graph_logits[:num_seqs, : self._vocab_size], sampled, finish=None)
        return PendingOutput(output, step.top_logprobs, self._resampler(step, output, inputs.slots, inputs.lengths))

    def _launch_chunks(self, step: SchedulerOutput) -> PendingOutput:
        num_tokens = sum(step.query_lens)
        graph_size = self.chunk_graphs.size_for(num_tokens)
        inputs = self._prepare(step, graph_size or num_tokens)
        logits_buffer = self._new_logits(len(step.slots))
        self._feed_back(inputs)
        if graph_size:
            hidden = self.chunk_graphs.replay(graph_size, num_tokens)
        else:
            hidden = self._model.forward(self._batch(inputs))
        sampled = self._sample_last_tokens(hidden, inputs, logits_buffer)
        prompt_scores = self._score_prompts(step, hidden) if step.scored_indices else None
        finish = None
        if self._proposer:
            finish = partial(self._update_proposer, self._proposer, step, inputs, hidden, sampled)
        output = DeviceOutput(logits_buffer[:, : self._vocab_size], sampled, finish)
        resample = self._resampler(step, output, inputs.slots, inputs.lengths)
        return PendingOutput(output, step.top_logprobs, resample, prompt_scores)

    def _prepare(self, step: SchedulerOutput, padded_tokens: int, is_decode_graph: bool = False) -> StepInputs[Tensor]:
        inputs, host_metadata = self._inputs.prepare(step, padded_tokens, is_decode_graph)
        self._model.plan(host_metadata)
        return inputs

    def _feed_back(self, inputs: StepInputs[Tensor]) -> None:
        """Fill in the tokens that the step before has sampled.

        Their sequences come first and have one token each, so the nth sequence has the nth token. Its id is 0 so far.
        """
        num_seqs = len(inputs.slots)
        last_sampled = self._sampler.last_token_ids.index_select(0, inputs.slots)
        inputs.token_ids[:num_seqs].addcmul_(last_sampled, inputs.is_fed_back[:num_seqs])

    def _batch(self, inputs: StepInputs[Tensor], outside_graph: Callable[..., Tensor] = operator.call) -> Batch:
        tables = self._page_tables.on_device
        metadata = AttentionMetadata(inputs.positions, inputs.token_slots, inputs.slot_mapping, tables)
        return Batch(inputs.token_ids, metadata, self.cache.views, outside_graph)

    def _sample_last_tokens(self, hidden: Tensor, inputs: StepInputs[Tensor], logits_buffer: Tensor) -> Sampled:
        logits = self._compute_logits(hidden.index_select(0, inputs.logits_indices), logits_buffer)
        return self._sampler.sample(logits, inputs.slots, inputs.lengths)

    def _score_prompts(self, step: SchedulerOutput, hidden: Tensor) -> Tensor:
        logits_buffer = self._new_logits(min(len(step.scored_indices), SCORED_TOKENS_AT_ONCE))
        compute_logits = partial(self._compute_logits, logits_buffer=logits_buffer)
        return score_prompt_tokens(step, hidden, compute_logits, self._vocab_size)

    def _update_proposer(
        self, proposer: MTPProposer, step: SchedulerOutput, inputs: StepInputs[Tensor], hidden: Tensor, sampled: Sampled
    ) -> None:
        """Call it once the samples are final. The draft layer is in no chunk's graph, so it leaves the padding out."""
        live = slice(sum(step.query_lens))
        is_known, known_ids = upload(np.array(NextTokens.of(step), np.int32), self._device)
        metadata = AttentionMetadata(
            inputs.positions[live], inputs.token_slots[live], inputs.slot_mapping[live], self._page_tables.on_device
        )
        next_token_ids = inputs.token_ids[live].roll(-1)
        next_token_ids[inputs.logits_indices] = torch.where(is_known > 0, known_ids, sampled.token_ids)
        proposer.update(Batch(next_token_ids, metadata, self.cache.views), hidden[live], inputs.logits_indices)

    # Speculative steps, whose attention metadata the device computes. The proposer uses the three public methods too.

    def place_tokens(self, slots: Tensor, positions: Tensor, is_live: Tensor) -> AttentionMetadata:
        """The arguments broadcast, and are then flattened. Padding goes to position 0 of the spare slot."""
        positions = (positions * is_live).flatten()
        slots = torch.where(is_live, slots, self.cache.spare_slot).flatten()
        slot_mapping = self._page_tables.slot_mapping_on_device(slots, positions)
        return AttentionMetadata(positions, slots, slot_mapping, self._page_tables.on_device)

    def plan_speculative_batch(
        self, token_ids: Tensor, metadata: AttentionMetadata, tokens_per_seq: int, max_length: int
    ) -> Batch:
        """Plan the next forward pass, for sequences of which the host knows only that none passes `max_length`."""
        self._model.plan(HostAttentionMetadata.unplaced(len(token_ids), max_length))
        return Batch(token_ids, metadata, self.cache.views, tokens_per_seq=tokens_per_seq)

    def sample(self, hidden: Tensor, slots: Tensor, positions: Tensor, logits_buffer: Tensor) -> Sampled:
        """One token from each hidden state. `positions` are those of the new tokens."""
        return self._sampler.sample(self._compute_logits(hidden, logits_buffer), slots, positions)

    def _launch_speculative(self, proposer: MTPProposer, step: SchedulerOutput) -> PendingOutput:
        num_seqs, tokens_per_seq = len(step.slots), max(step.query_lens)
        graphs = self.speculative_graphs[tokens_per_seq - 1]
        self._inputs.prepare_speculative(step)
        if graph_size := graphs.size_for(num_seqs):
            logits_buffer = self._graph_logits
            stages = graphs.replay(graph_size)
        else:
            logits_buffer = self._new_logits(num_seqs * tokens_per_seq)
            inputs = self._inputs.speculative_inputs(num_seqs)
            stages = self._speculative_stages(proposer, inputs, tokens_per_seq, max(step.lengths), logits_buffer)
        token_ids = next(stages)
        drafts = None
        if step.processes_logits and tokens_per_seq > 1:
            # The host makes the masks that follow each draft while the device verifies.
            drafts = HostCopy([token_ids[:num_seqs, 1:]])
        sampled, slots, positions = next(stages)
        logits = logits_buffer[: num_seqs * tokens_per_seq, : self._vocab_size]
        output = DeviceOutput(logits, sampled, finish=lambda: next(stages)[:num_seqs])
        return PendingOutput(output, step.top_logprobs, self._resampler(step, output, slots, positions), drafts=drafts)

    def _speculative_stages(
        self,
        proposer: MTPProposer,
        inputs: SpeculativeInputs[Tensor],
        tokens_per_seq: int,
        max_length: int,
        logits_buffer: Tensor,
    ) -> Iterator[Any]:
        """Draft, verify and accept, with a yield after each: logits processors read the drafts and change the samples.

        Every sequence is padded to `tokens_per_seq`, which is its last sample and the step's most drafts.
        """
        slots, is_fed_back = inputs.slots, inputs.is_fed_back > 0
        first_positions = torch.where(is_fed_back, proposer.lengths[slots], inputs.positions)
        first_token_ids = torch.where(is_fed_back, self._sampler.last_token_ids[slots], inputs.token_ids)
        token_ids = proposer.propose(
            self, first_token_ids, slots, first_positions, inputs.num_drafts, tokens_per_seq, max_length, logits_buffer
        )
        yield token_ids

        offsets = torch.arange(tokens_per_seq, dtype=torch.int32, device=self._device)
        is_live = offsets <= inputs.num_drafts[:, None]
        metadata = self.place_tokens(slots[:, None], first_positions[:, None] + offsets, is_live)
        batch = self.plan_speculative_batch(token_ids.flatten(), metadata, tokens_per_seq, max_length)
        hidden = self._model.forward(batch)
        sample_positions = metadata.positions + 1
        sampled = self.sample(hidden, metadata.slots, sample_positions, logits_buffer)
        yield sampled, metadata.slots, sample_positions

        sampled_ids = sampled.token_ids.view(-1, tokens_per_seq)
        may_stay = is_live
        if self.limits.num_checkpoints:  # a sequence stops at each edge between pages, where its state is saved
            may_stay = is_live & (first_positions[:, None] % self.limits.page_size + offsets < self.limits.page_size)
        num_accepted = count_accepted(token_ids, sampled_ids, may_stay)
        last_indices = tokens_per_seq * torch.arange(len(slots), device=self._device) + num_accepted
        self._sampler.last_token_ids[slots] = sampled.token_ids[last_indices]
        num_kept = num_accepted + 1  # the first token is no draft, and always stays
        # Recurrent state moves before the draft layer runs, because no step may touch it after its last all-reduce.
        for update_state in batch.on_kept:
            update_state(num_kept)
        next_token_ids = torch.where(inputs.has_next_token[:, None] > 0, inputs.next_token_ids[:, None], sampled_ids)
        draft_batch = replace(batch, token_ids=next_token_ids.flatten(), kept=num_kept)
        proposer.update(draft_batch, hidden, last_indices)
        yield num_accepted

    def _capture_speculative_graphs(self, proposer: MTPProposer) -> None:
        limits = self.limits
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        shapes = [
            (num_seqs, 1 + num_drafts)
            for num_drafts in range(1 + limits.speculative_tokens)
            for num_seqs in graph_sizes(max_speculating_seqs(limits.max_num_seqs, num_drafts))
        ]
        shapes.sort(key=math.prod, reverse=True)  # they share a pool, and the smaller fit into the largest's memory
        self._graph_logits = self._new_logits(math.prod(shapes[0]))
        for num_seqs, tokens_per_seq in shapes:
            self._inputs.prepare_speculative(dummy_step([]))
            inputs = self._inputs.speculative_inputs(num_seqs)
            run = partial(
                self._speculative_stages, proposer, inputs, tokens_per_seq, limits.max_model_len, self._graph_logits
            )
            self.speculative_graphs[tokens_per_seq - 1].capture(num_seqs, run, pool, stream)
