"""A step's activations at a cut between two stages.

Every rank has all of them, so each sends an equal share of the bytes, and the next stage's ranks gather the shares.
They have a row for each of the step's live tokens: no padding travels.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from glm_ray.distributed.group import Group, Share
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import upload, upload_into
from glm_ray.models.interface import ActivationSpec

_ALIGNMENT_BYTES = 16


def _share_of(group: Group, size_bytes: int) -> Share:
    return group.share(size_bytes, _ALIGNMENT_BYTES)


def own_share(activations: Sequence[Tensor], group: Group) -> bytes:
    """Waits for the device."""
    parts = []
    for tensor in activations:
        start, stop, _ = _share_of(group, tensor.nbytes)
        parts.append(tensor.flatten().view(torch.uint8)[start:stop].cpu().numpy())
    return b"".join(part.data for part in parts)


def live_rows(step: SchedulerOutput, num_padded_seqs: int, device: torch.device) -> Tensor | slice:
    """Where a step's tokens lie, if its first sequences are each padded to `tokens_per_seq`."""
    if not step.drafts:
        return slice(sum(step.query_lens))
    query_lens = np.array(step.query_lens)
    padding = np.where(np.arange(len(query_lens)) < num_padded_seqs, step.tokens_per_seq - query_lens, 0)
    return upload(np.arange(query_lens.sum()) + np.repeat(padding.cumsum() - padding, query_lens), device)


class ActivationBuffers:
    """`specs` is empty if the model has only one stage. No graph has more than `max_graph_tokens`."""

    def __init__(
        self, specs: Sequence[ActivationSpec], group: Group, max_graph_tokens: int, device: torch.device
    ) -> None:
        self._specs, self._group, self._max_graph_tokens, self._device = specs, group, max_graph_tokens, device

    def gather(self, share: bytearray | None, num_tokens: int) -> list[Tensor]:
        """Without a share, as for a made-up step, they are zeros."""
        activations, offset = [], 0
        for shape, dtype in self._specs:
            size_bytes = num_tokens * math.prod(shape) * dtype.itemsize
            start, stop, share_bytes = _share_of(self._group, size_bytes)
            flat = torch.zeros(share_bytes * self._group.size, dtype=torch.uint8, device=self._device)
            if share:
                upload_into(np.frombuffer(share, np.uint8, stop - start, offset), flat[start:stop])
                offset += stop - start
            self._group.gather_rows(flat)
            activations.append(flat[:size_bytes].view(dtype).view(num_tokens, *shape))
        return activations

    def for_graph(self, num_rows: int) -> list[Tensor]:
        """What every graph reads its activations from, and leaves the next stage's in."""
        return [buffer[:num_rows] for buffer in self._graph_buffers]

    def pad(self, live: list[Tensor], rows: Tensor | slice, num_rows: int, is_graph: bool) -> list[Tensor]:
        if not is_graph and isinstance(rows, slice):
            return live
        padded = self.for_graph(num_rows) if is_graph else [x.new_empty((num_rows, *x.shape[1:])) for x in live]
        for target, x in zip(padded, live, strict=True):
            target.zero_()[rows] = x
        return padded

    @cached_property
    def _graph_buffers(self) -> list[Tensor]:
        return [
            torch.zeros((self._max_graph_tokens, *shape), dtype=dtype, device=self._device)
            for shape, dtype in self._specs
        ]
