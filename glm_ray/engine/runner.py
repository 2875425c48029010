"""Runs steps on one rank: builds the inputs, runs the model, samples. It never waits for the device."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.engine.cache import PagedCache
from glm_ray.engine.graphs import Graphs, graph_sizes
from glm_ray.engine.sampler import Pending, Sampler
from glm_ray.kernels.operands import Sampled, Spans, upload
from glm_ray.messages import Limits, Step
from glm_ray.models.interface import Batch, Model
from glm_ray.models.parallel import Group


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
        self.graphs = Graphs[Sampled]()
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
        size = self.graphs.size_for(count) if step.row_counts[-1] == 1 else None
        if size:
            self._prepare(step, size)
            logits, sampled = self._graph_logits, self.graphs.replay(size)
        else:
            logits = self._new_logits(count)
            sampled = self._forward(self._prepare(step, None), logits)
        return Pending(logits[:count, : self._vocab_size], sampled, step.top_logprobs)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self._graph_logits = self._new_logits(self.limits.max_num_seqs)
        only_padding = Step([], [], [], [], [], 0, [], 0)
        for size in reversed(graph_sizes(self.limits.max_num_seqs)):
            batch = self._prepare(only_padding, size)
            self.graphs.capture(size, partial(self._forward, batch, self._graph_logits[:size]))

    def _new_logits(self, rows: int) -> Tensor:
        return torch.empty((rows, self._model.logits_width), dtype=torch.float32, device=self._device)

    def _prepare(self, step: Step, graph_size: int | None) -> _Inputs:
        page_size = self.limits.page_size
        padding = graph_size - len(step.slots) if graph_size else 0
        slots = np.array(step.slots + [self._spare_slot] * padding)
        row_counts = np.array(step.row_counts + [1] * padding)
        lengths = np.array(step.lengths + [1] * padding)
        row_ends = row_counts.cumsum()
        rows, count = int(row_ends[-1]), len(slots)
        positions = np.arange(rows) + np.repeat(lengths - row_ends, row_counts)
        pages = self._page_tables[np.repeat(slots, row_counts), positions // page_size]

        host = np.zeros((len(_Inputs._fields), _stride(rows)), np.int32)
        host[0, step.num_fed_back : rows - padding] = step.token_ids
        host[1, : step.num_fed_back] = 1
        host[2:4, :rows] = positions, pages * page_size + positions % page_size
        host[4:, :count] = slots, row_ends - 1, lengths
        inputs = self._inputs[: host.size].view(host.shape)
        inputs.copy_(upload(host, self._device))

        # Capture passes the whole width of the page tables: buffers that a graph keeps are sized from it.
        most_pages = -(-int(lengths.max()) // page_size) if step.slots else None
        tables = self._page_tables[slots, :most_pages]
        self._model.plan(Spans(row_counts, lengths, tables, page_size, graphed=graph_size is not None))
        return _Inputs(*inputs[:4, :rows], *inputs[4:, :count])

    def _forward(self, inputs: _Inputs, logits: Tensor) -> Sampled:
        # Sequences that feed back come first and have one row each, so their slots line up with their rows.
        leading = inputs.token_ids[: len(inputs.slots)]
        fed_back = self._sampler.last_token_ids.index_select(0, inputs.slots)
        leading.addcmul_(fed_back, inputs.is_fed_back[: len(leading)])  # their own token id is 0
        batch = Batch(inputs.token_ids, inputs.positions, inputs.cache_rows, inputs.last_rows, self.cache.views)
        self._model.forward(batch, logits)
        return self._sampler.sample(logits[:, : self._vocab_size], inputs.slots, inputs.lengths)
