"""Runs steps on one rank: builds the inputs, runs the model, samples. It never waits for the device."""

import dataclasses
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.engine.cache import PagedCache
from glm_ray.engine.graphs import Graphs, graph_sizes
from glm_ray.engine.sampler import Pending, Sampler
from glm_ray.engine.sizing import MOST_GRAPHED_CHUNK_ROWS
from glm_ray.kernels.operands import Sampled, Spans, upload
from glm_ray.messages import Limits, Step
from glm_ray.models.interface import Batch, Model
from glm_ray.models.parallel import Group

_FEWEST_GRAPHED_CHUNK_ROWS = 64


class _Inputs(NamedTuple):
    """Rows of one int32 buffer, so that a step costs one copy to the device."""

    token_ids: Tensor  # by row
    is_fed_back: Tensor
    positions: Tensor
    cache_rows: Tensor
    slots: Tensor  # by sequence
    last_rows: Tensor
    lengths: Tensor


def _stride(rows: int) -> int:
    """Keeps every input 16-byte aligned; Triton would compile again for one that is not."""
    return -(-rows // 4) * 4


def blank_step(row_counts: list[int]) -> Step:
    """For start-up: sequences that have no pages yet, and so write to the spare one."""
    return Step([], [], list(range(len(row_counts))), row_counts, row_counts, 0, [0] * sum(row_counts), 1)


class Runner:
    def __init__(
        self,
        model: Model,
        ops: ModuleType,
        group: Group,
        vocab_size: int,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self.limits = limits
        self.cache = PagedCache(model.cache, limits.num_pages, limits.page_size, device)
        self.decode_graphs, self.chunk_graphs = Graphs[Sampled](), Graphs[Tensor]()
        self._model, self._vocab_size, self._device = model, vocab_size, device
        self._spare_slot = limits.max_num_seqs
        self._sampler = Sampler(ops, group, limits.max_num_seqs + 1, device)
        most_pages = -(-limits.max_model_len // limits.page_size)
        self._page_tables = np.full((limits.max_num_seqs + 1, most_pages), self.cache.spare_page, np.int32)
        most_rows = limits.max_prefill_tokens + limits.max_num_seqs
        self._inputs = torch.zeros(len(_Inputs._fields) * _stride(most_rows), dtype=torch.int32, device=device)
        self._graph_logits = self._new_logits(0)

    @torch.inference_mode()
    def launch(self, step: Step) -> Pending:
        self._sampler.start(step.starts)
        for slot, index, pages in step.new_pages:
            self._page_tables[slot, index : index + len(pages)] = pages
        count = len(step.slots)
        if step.row_counts[-1] == 1 and (size := self.decode_graphs.size_for(count)):
            self._prepare(step, size, pad_sequences=True)
            logits, sampled = self._graph_logits, self.decode_graphs.replay(size, count)
        else:
            rows = sum(step.row_counts)
            size = self.chunk_graphs.size_for(rows)
            inputs, logits = self._prepare(step, size or rows), self._new_logits(count)
            self._feed_back(inputs)
            hidden = self.chunk_graphs.replay(size, rows) if size else self._model.forward(self._batch(inputs))
            sampled = self._sample(hidden, inputs, logits)
        return Pending(logits[:count, : self._vocab_size], sampled, step.top_logprobs)

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        """Whole steps of one row per sequence, from the token that is fed back to the one that is sampled."""

        def run(inputs: _Inputs) -> Sampled:
            self._feed_back(inputs)
            hidden = self._model.forward(self._batch(inputs))
            return self._sample(hidden, inputs, self._graph_logits[: len(hidden)])

        self._graph_logits = self._new_logits(self.limits.max_num_seqs)
        for size in graph_sizes(self.limits.max_num_seqs):
            inputs = self._prepare(blank_step([]), size, pad_sequences=True)
            self.decode_graphs.capture(size, size, partial(run, inputs))

    @torch.inference_mode()
    def capture_chunk_graphs(self) -> None:
        """The forward pass of short chunks, all but attention, which depends on how they divide into sequences."""
        most = min(self.limits.max_prefill_tokens, MOST_GRAPHED_CHUNK_ROWS)
        for size in (size for size in graph_sizes(most) if size >= min(most, _FEWEST_GRAPHED_CHUNK_ROWS)):
            batch = self._batch(self._prepare(blank_step([1]), size))
            cut_batch = dataclasses.replace(batch, outside_graph=self.chunk_graphs.cut)
            self.chunk_graphs.capture(size, 1, partial(self._model.forward, cut_batch))

    def _new_logits(self, rows: int) -> Tensor:
        return torch.empty((rows, self._model.logits_width), dtype=torch.float32, device=self._device)

    def _prepare(self, step: Step, size: int, pad_sequences: bool = False) -> _Inputs:
        """Inputs of `size` rows. Rows past the step's own are token 0 at position 0, and write to the spare page."""
        page_size = self.limits.page_size
        padding = size - len(step.slots) if pad_sequences else 0
        slots = np.array(step.slots + [self._spare_slot] * padding)
        row_counts = np.array(step.row_counts + [1] * padding)
        lengths = np.array(step.lengths + [1] * padding)
        row_ends = row_counts.cumsum()
        rows, count = int(row_ends[-1]), len(slots)
        positions = np.arange(rows) + np.repeat(lengths - row_ends, row_counts)
        pages = self._page_tables[np.repeat(slots, row_counts), positions // page_size]

        host = np.zeros((len(_Inputs._fields), _stride(size)), np.int32)
        host[0, step.num_fed_back : rows - padding] = step.token_ids
        host[1, : step.num_fed_back] = 1
        host[2:4, :rows] = positions, pages * page_size + positions % page_size
        host[3, rows:] = self.cache.spare_page * page_size
        host[4:, :count] = slots, row_ends - 1, lengths
        inputs = self._inputs[: host.size].view(host.shape)
        inputs.copy_(upload(host, self._device))

        # Capture passes the whole width of the page tables: buffers that a graph keeps are sized from it.
        most_pages = -(-int(lengths.max()) // page_size) if step.slots else None
        tables = self._page_tables[slots, :most_pages]
        self._model.plan(Spans(row_counts, lengths, tables, page_size, graphed=pad_sequences))
        return _Inputs(*inputs[:4, :size], *inputs[4:, :count])

    def _feed_back(self, inputs: _Inputs) -> None:
        """Sequences that feed back come first and have one row each, so their slots line up with their rows."""
        count = len(inputs.slots)
        last_sampled = self._sampler.last_token_ids.index_select(0, inputs.slots)
        inputs.token_ids[:count].addcmul_(last_sampled, inputs.is_fed_back[:count])  # their own token id is 0

    def _batch(self, inputs: _Inputs) -> Batch:
        return Batch(inputs.token_ids, inputs.positions, inputs.cache_rows, self.cache.views)

    def _sample(self, hidden: Tensor, inputs: _Inputs, logits: Tensor) -> Sampled:
        self._model.project(hidden.index_select(0, inputs.last_rows), logits)
        return self._sampler.sample(logits[:, : self._vocab_size], inputs.slots, inputs.lengths)
