"""Runs steps on a rank of any stage but the last: the forward pass alone.

The host knows every token here. So to a model without recurrent state, each token that is fed back or drafted is a
sequence of its own, and a verify step replays the graph of a decode step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from glm_ray.config.parallel import ParallelLayout
from glm_ray.distributed.group import Group
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import upload, upload_into
from glm_ray.kv_cache.tensors import state_bytes
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.models.interface import Batch, Model
from glm_ray.worker.base_runner import BaseRunner
from glm_ray.worker.cuda_graphs import Graphs, graph_sizes
from glm_ray.worker.dummy_steps import dummy_step
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.pipeline.activations import live_rows, own_share


class StageOutput(NamedTuple):
    activations: list[Tensor]  # of the live tokens. The next step may overwrite them
    group: Group
    # After a verify step with recurrent state: takes that through so many of each sequence's tokens.
    keep: Callable[[list[int]], None] | None = None

    def own_share(self) -> bytes:
        """Waits for the step, so the next stage never begins one that this rank has not ended."""
        return own_share(self.activations, self.group)


def _fed_back_tokens(step: SchedulerOutput) -> np.ndarray:
    """[sequences that feed back, tokens per sequence]: the last sample, the drafts, and then zeros."""
    token_ids = np.zeros((step.num_fed_back, step.tokens_per_seq), np.int32)
    token_ids[:, 0] = step.fed_back_ids
    for row, drafts in zip(token_ids, step.drafts.copied if step.drafts else [], strict=False):
        row[1 : 1 + len(drafts)] = drafts
    return token_ids


def _as_chunks(step: SchedulerOutput) -> SchedulerOutput:
    """The same tokens, of which none is fed back."""
    count = step.num_fed_back
    query_lens, offsets = np.array(step.query_lens[:count], np.int64), np.arange(step.tokens_per_seq)
    is_live = offsets < query_lens[:, None]
    lengths = (np.array(step.lengths[:count], np.int64) - query_lens)[:, None] + offsets + 1
    return replace(
        step,
        slots=np.repeat(step.slots[:count], query_lens).tolist() + step.slots[count:],
        query_lens=[1] * int(query_lens.sum()) + step.query_lens[count:],
        lengths=lengths[is_live].tolist() + step.lengths[count:],
        num_fed_back=0,
        token_ids=_fed_back_tokens(step)[is_live].tolist() + step.token_ids,
        next_token_ids=[],
        drafts=None,
    )


class StageRunner(BaseRunner[list[Tensor]]):
    def __init__(
        self,
        model: Model,
        layout: ParallelLayout,
        group: Group,
        limits: Limits,
        device: torch.device,
        encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__(model, layout, group, limits, device, encoder)
        self.decode_graphs = Graphs[list[Tensor]]()
        self._has_state = state_bytes(model.cache) > 0

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput, share: bytearray | None = None) -> StageOutput:
        """`share` is this rank's of the activations from the stage before."""
        self._begin(step)
        if step.drafts and self._has_state:
            return self._launch_verify(step, share)
        step = _as_chunks(step)
        is_decode_step = step.num_tokens == len(step.slots) and not step.saves
        if is_decode_step and (graph_size := self.decode_graphs.size_for(step.num_tokens)):
            self._prepare(step, graph_size, is_decode_graph=True)
            self._receive(step, share, graph_size, is_graph=True)
            activations = self.decode_graphs.replay(graph_size, step.num_tokens)
        else:
            graph_size = self._chunk_graph_size(step)
            activations = self._run_chunks(step, share, self._prepare(step, graph_size or step.num_tokens), graph_size)
        return StageOutput([x[: step.num_tokens] for x in activations], self._group)

    @torch.inference_mode()
    def capture_decode_graphs(self) -> None:
        limits = self.limits
        all_drafts = range(1 if self._has_state else 1 + limits.speculative_tokens)
        max_tokens = max(max_speculating_seqs(limits.max_num_seqs, drafts) * (1 + drafts) for drafts in all_drafts)
        for size in graph_sizes(max_tokens):
            inputs = self._prepare(dummy_step([]), size, is_decode_graph=True)
            batch = self._batch(inputs, self._activations.for_graph(size))
            self.decode_graphs.capture(size, size, partial(self._forward_in_graph, batch))

    def _forward(self, batch: Batch) -> list[Tensor]:
        return self._model.forward_stage(batch)

    def _forward_in_graph(self, batch: Batch) -> list[Tensor]:
        """No size keeps an output of its own."""
        return [target.copy_(x) for target, x in zip(batch.activations, self._forward(batch), strict=True)]

    def _launch_verify(self, step: SchedulerOutput, share: bytearray | None) -> StageOutput:
        """Recurrent layers keep copies of these tokens' inputs, which a whole graph's next replay would overwrite."""
        graph_size, token_ids = self._chunk_graph_size(step), _fed_back_tokens(step).flatten()
        inputs = self._prepare(step, graph_size or step.num_tokens)
        upload_into(token_ids, inputs.token_ids[: len(token_ids)])
        activations = self._run_chunks(step, share, inputs, graph_size)
        rows, update_state = live_rows(step, step.num_fed_back, self._device), self._model.keep_later()

        @torch.inference_mode()
        def keep(counts: list[int]) -> None:
            update_state(upload(np.array(counts, np.int32), self._device))

        return StageOutput([x[rows] for x in activations], self._group, keep)
