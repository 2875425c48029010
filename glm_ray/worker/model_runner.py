"""Runs steps on one rank: builds the inputs, runs the model, samples. It never waits for the device."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, KernelBackend, Sampled, upload
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.memory.sizing import MAX_GRAPHED_CHUNK_TOKENS
from glm_ray.models.interface import Batch, Model
from glm_ray.sampling.prompt_logprobs import score
from glm_ray.sampling.sampler import Pending, Sampler
from glm_ray.spec_decode.speculator import Speculator
from glm_ray.worker.cuda_graphs import Graphs, aligned_tokens, graph_sizes

_MIN_GRAPHED_CHUNK_ROWS = 64


class _Inputs(NamedTuple):
    """Rows of one int32 buffer, so that a step costs one copy to the device."""

    token_ids: Tensor  # by row
    is_fed_back: Tensor
    positions: Tensor
    row_slots: Tensor
    slot_mapping: Tensor
    slots: Tensor  # by sequence
    logits_indices: Tensor
    lengths: Tensor


def dummy_step(query_lens: list[int], lengths: list[int] | None = None, top_logprobs: int = 1) -> SchedulerOutput:
    """For start-up: sequences that have no pages yet, and so write to the spare one."""
    slots = list(range(len(query_lens)))
    return SchedulerOutput([], [], slots, query_lens, lengths or query_lens, 0, [0] * sum(query_lens), top_logprobs)


def dummy_verify_step(sequences: int, drafts: int, length: int, top_logprobs: int = 1) -> SchedulerOutput:
    """As `dummy_step`, and speculative."""
    step = dummy_step([1 + drafts] * sequences, [length] * sequences, top_logprobs)
    step.token_ids, step.is_speculative = [0] * sequences, True
    return step


class ModelRunner:
    def __init__(
        self,
        model: Model,
        ops: KernelBackend,
        group: Group,
        vocab_size: int,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.cache = KVCacheTensors(model.cache, limits, device)
        self.decode_graphs, self.chunk_graphs = Graphs[Sampled](), Graphs[Tensor]()
        self._model, self._vocab_size, self._device = model, vocab_size, device
        self._sampler = Sampler(ops, group, limits.max_num_seqs + 1, device)
        most_pages = -(-limits.max_model_len // limits.page_size)
        self._page_tables = np.full((limits.max_num_seqs + 1, most_pages), self.cache.spare_page, np.int32)
        self._device_tables = torch.tensor(self._page_tables, device=device)
        most_rows = limits.max_prefill_tokens + limits.max_num_seqs
        self._inputs = torch.zeros(len(_Inputs._fields) * aligned_tokens(most_rows), dtype=torch.int32, device=device)
        self._graph_logits = self._new_logits(0)
        self.speculator = model.draft and Speculator(
            model, model.draft, self._sampler, self.cache, self._device_tables, vocab_size, limits
        )

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> Pending:
        if step.scrubbed_pages:
            self.cache.scrub(step.scrubbed_pages)
        self._sampler.start(step.starts)
        if step.new_pages:
            self._extend_tables(step.new_pages)
        for slot, checkpoint in step.restores:
            self.cache.restore(slot, checkpoint)
        if self.speculator and step.is_speculative:
            return self.speculator.launch(step)
        count, scores, finish = len(step.slots), None, None
        is_decode = step.query_lens[-1] == 1 and not (step.saves or step.scored_indices)
        if is_decode and (size := self.decode_graphs.size_for(count)):
            inputs = self._prepare(step, size, pad_sequences=True)
            logits, sampled = self._graph_logits, self.decode_graphs.replay(size, count)
        else:
            rows = sum(step.query_lens)
            size = self.chunk_graphs.size_for(rows)
            inputs, logits = self._prepare(step, size or rows), self._new_logits(count)
            self._feed_back(inputs)
            hidden = self.chunk_graphs.replay(size, rows) if size else self._model.forward(self._batch(inputs))
            sampled = self._sample(hidden, inputs, logits)
            if step.scored_indices:
                scores = score(self._model, hidden, step, self._vocab_size)
            if self.speculator:
                finish = partial(
                    self.speculator.run_draft_layer, step, self._batch(inputs), hidden, inputs.logits_indices, sampled
                )
        logits = logits[:count, : self._vocab_size]
        redraw = partial(self._sampler.resample, logits, inputs.slots, inputs.lengths, sampled)
        return Pending(logits, sampled, step.top_logprobs, scores, redraw if step.processes_logits else None, finish)

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        """Whole steps of one row per sequence, from the token that is fed back to the one that is sampled."""
        if self.speculator:
            self.speculator.capture()
            return

        def run(inputs: _Inputs) -> Sampled:
            self._feed_back(inputs)
            hidden = self._model.forward(self._batch(inputs))
            return self._sample(hidden, inputs, self._graph_logits[: len(hidden)])

        self._graph_logits = self._new_logits(self.limits.max_num_seqs)
        for size in graph_sizes(self.limits.max_num_seqs):
            inputs = self._prepare(dummy_step([]), size, pad_sequences=True)
            self.decode_graphs.capture(size, size, partial(run, inputs))

    @torch.inference_mode()
    def capture_chunk_graphs(self) -> None:
        """The forward pass of short chunks, but for what depends on how they divide into sequences."""

        def run(inputs: _Inputs) -> Tensor:
            return self._model.forward(self._batch(inputs, self.chunk_graphs.cut))

        most = min(self.limits.max_prefill_tokens, MAX_GRAPHED_CHUNK_TOKENS)
        for size in (size for size in graph_sizes(most) if size >= min(most, _MIN_GRAPHED_CHUNK_ROWS)):
            self.chunk_graphs.capture(size, 1, partial(run, self._prepare(dummy_step([1]), size)))

    def _extend_tables(self, new_pages: list[tuple[int, int, list[int]]]) -> None:
        width = self._page_tables.shape[1]
        metadata = np.concatenate([slot * width + index + np.arange(len(pages)) for slot, index, pages in new_pages])
        for slot, index, pages in new_pages:
            self._page_tables[slot, index : index + len(pages)] = pages
        # Read back, since a slot may have changed hands within the list.
        entries = upload(np.stack([metadata, self._page_tables.take(metadata)]), self._device)
        self._device_tables.put_(entries[0], entries[1].int())

    def _new_logits(self, rows: int) -> Tensor:
        return torch.empty((rows, self._model.logits_width), dtype=torch.float32, device=self._device)

    def _prepare(self, step: SchedulerOutput, size: int, pad_sequences: bool = False) -> _Inputs:
        """Inputs of `size` rows. Rows past the step's own are token 0 at position 0, of the spare slot and page."""
        page_size = self.limits.page_size
        padding = size - len(step.slots) if pad_sequences else 0
        slots = np.array(step.slots + [self.cache.spare_slot] * padding)
        query_lens = np.array(step.query_lens + [1] * padding)
        lengths = np.array(step.lengths + [1] * padding)
        row_ends = query_lens.cumsum()
        rows, count = int(row_ends[-1]), len(slots)
        positions = np.arange(rows) + np.repeat(lengths - row_ends, query_lens)
        row_slots = np.repeat(slots, query_lens)
        pages = self._page_tables[row_slots, positions // page_size]

        host = np.zeros((len(_Inputs._fields), aligned_tokens(size)), np.int32)
        host[0, step.num_fed_back : rows - padding] = step.token_ids
        host[1, : step.num_fed_back] = 1
        host[2:5, :rows] = positions, row_slots, pages * page_size + positions % page_size
        host[3:5, rows:] = [self.cache.spare_slot], [self.cache.spare_page * page_size]
        host[5:, :count] = slots, row_ends - 1, lengths
        inputs = self._inputs[: host.size].view(host.shape)
        inputs.copy_(upload(host, self._device))

        # Capture passes the whole width of the page tables: buffers that a graph keeps are sized from it.
        most_pages = -(-int(lengths.max()) // page_size) if step.slots else None
        tables = self._page_tables[slots, :most_pages]
        saves = [(slot, length, self.cache.first_checkpoint + checkpoint) for slot, length, checkpoint in step.saves]
        self._model.plan(
            HostAttentionMetadata(query_lens, lengths, tables, page_size, slots, saves, graphed=pad_sequences)
        )
        return _Inputs(*inputs[:5, :size], *inputs[5:, :count])

    def _feed_back(self, inputs: _Inputs) -> None:
        """Sequences that feed back come first and have one row each, so their slots line up with their rows."""
        count = len(inputs.slots)
        last_sampled = self._sampler.last_token_ids.index_select(0, inputs.slots)
        inputs.token_ids[:count].addcmul_(last_sampled, inputs.is_fed_back[:count])  # their own token id is 0

    def _batch(self, inputs: _Inputs, outside_graph: Callable[..., Tensor] = operator.call) -> Batch:
        metadata = AttentionMetadata(inputs.positions, inputs.row_slots, inputs.slot_mapping, self._device_tables)
        return Batch(inputs.token_ids, metadata, self.cache.views, outside_graph)

    def _sample(self, hidden: Tensor, inputs: _Inputs, logits: Tensor) -> Sampled:
        self._model.project(hidden.index_select(0, inputs.logits_indices), logits)
        return self._sampler.sample(logits[:, : self._vocab_size], inputs.slots, inputs.lengths)
