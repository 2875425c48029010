"""What the runners of all stages share: the cache, a step's inputs, and the forward pass of chunks."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS, ParallelLayout
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import AttentionMetadata
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.memory.sizing import MAX_GRAPHED_CHUNK_TOKENS, max_graphed_tokens
from glm_ray.models.interface import Batch, Model
from glm_ray.worker.cuda_graphs import Graphs, graph_sizes
from glm_ray.worker.dummy_steps import dummy_step
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.inputs import InputBuffers, StepInputs
from glm_ray.worker.page_tables import PageTables
from glm_ray.worker.pipeline.activations import ActivationBuffers, live_rows

Output = TypeVar("Output")  # of a forward pass

_MIN_GRAPHED_CHUNK_TOKENS = 64


class BaseRunner(ABC, Generic[Output]):
    def __init__(
        self,
        model: Model,
        layout: ParallelLayout,
        group: Group,
        limits: Limits,
        device: torch.device,
        encoder: ImageEncoder | None,
    ) -> None:
        self.limits, self.cache = limits, KVCacheTensors(model.cache, limits, device)
        self.chunk_graphs = Graphs[Output]()
        self._model, self._group, self._device, self._encoder = model, group, device, encoder
        self._page_tables = PageTables(layout, limits, self.cache.spare_page, device)
        self._inputs = InputBuffers(limits, self.cache, self._page_tables, device)
        specs = () if model.stage.is_first and model.stage.is_last else model.activation_specs
        self._activations = ActivationBuffers(specs, group, max_graphed_tokens(limits.max_num_seqs), device)

    @torch.inference_mode()
    def capture_chunk_graphs(self) -> None:
        """The forward pass of short chunks, but for the kernels that depend on how they divide into sequences."""
        max_tokens = min(self.limits.max_prefill_tokens, MAX_GRAPHED_CHUNK_TOKENS)
        for size in graph_sizes(max_tokens):
            if size >= min(max_tokens, _MIN_GRAPHED_CHUNK_TOKENS):
                inputs = self._prepare(dummy_step([1]), size)
                batch = self._batch(inputs, self._activations.for_graph(size), self.chunk_graphs.run_outside)
                self.chunk_graphs.capture(size, 1, partial(self._forward_in_graph, batch))

    @abstractmethod
    def _forward(self, batch: Batch) -> Output: ...

    def _forward_in_graph(self, batch: Batch) -> Output:
        return self._forward(batch)

    def _begin(self, step: SchedulerOutput) -> None:
        """All that comes before the forward pass."""
        if step.scrubbed_pages:
            self.cache.scrub(step.scrubbed_pages)
        if step.new_pages:
            self._page_tables.extend(step.new_pages)
        for slot, checkpoint in step.restores:
            self.cache.restore(slot, checkpoint)
        for slot, checkpoint in step.snapshots:
            self.cache.snapshot(slot, checkpoint)
        if self._encoder:
            for encode in step.encodes:
                self._encoder.run(encode)

    def _receive(
        self, step: SchedulerOutput, share: bytearray | None, num_rows: int, is_graph: bool, num_padded_seqs: int = 0
    ) -> list[Tensor]:
        """The activations from the stage before, if there is one, as a pass of so many rows takes them."""
        if self._model.stage.is_first:
            return []
        live = self._activations.gather(share, sum(step.query_lens))
        return self._activations.pad(live, live_rows(step, num_padded_seqs, self._device), num_rows, is_graph)

    def _prepare(self, step: SchedulerOutput, padded_tokens: int, is_decode_graph: bool = False) -> StepInputs[Tensor]:
        inputs, host_metadata = self._inputs.prepare(step, padded_tokens, is_decode_graph)
        self._model.plan(host_metadata)
        return inputs

    def _chunk_graph_size(self, step: SchedulerOutput) -> int | None:
        return self.chunk_graphs.size_for(max(step.num_tokens, len(step.slots) * step.tokens_per_seq))

    def _run_chunks(
        self, step: SchedulerOutput, share: bytearray | None, inputs: StepInputs[Tensor], graph_size: int | None
    ) -> Output:
        activations = self._receive(step, share, graph_size or step.num_tokens, bool(graph_size), step.num_fed_back)
        if graph_size:
            return self.chunk_graphs.replay(graph_size, step.num_tokens)
        exchanges = self._group.exchanges if step.num_tokens >= MIN_OVERLAPPED_TOKENS else None
        return self._forward(replace(self._batch(inputs, activations), exchanges=exchanges))

    def _batch(
        self,
        inputs: StepInputs[Tensor],
        activations: Sequence[Tensor] = (),
        outside_graph: Callable[..., Tensor] = operator.call,
    ) -> Batch:
        tables = self._page_tables.on_device
        metadata = AttentionMetadata(inputs.positions, inputs.token_slots, inputs.slot_mapping, tables)
        return Batch(inputs.token_ids, metadata, self.cache.views, outside_graph, activations=activations)
