"""The memory behind pages and recurrent state, laid out from the layers' declarations.

A page holds its tokens' rows of all layers side by side, and a block of state all layers' state of one sequence.
Moving either is then one descriptor whatever the depth of the model, and neighbouring pages merge into one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.models.interface import CacheSpec, PagedCacheSpec, RecurrentStateSpec

_ALIGNMENT_BYTES = 128

_Fields = dict[str, tuple[tuple[int, ...], torch.dtype]]


def _page_fields(declared: Sequence[CacheSpec], page_size: int) -> _Fields:
    paged = [rows for rows in declared if isinstance(rows, PagedCacheSpec)]
    for rows in paged:
        if page_size % rows.tokens_per_entry:
            raise DeploymentError(
                f"page_size is {page_size}, but the model caches {rows.tokens_per_entry} tokens together. "
                "Set it to a multiple of that."
            )
    return {rows.name: ((page_size // rows.tokens_per_entry, *rows.shape), rows.dtype) for rows in paged}


def _state_fields(declared: Sequence[CacheSpec]) -> _Fields:
    return {state.name: (state.shape, state.dtype) for state in declared if isinstance(state, RecurrentStateSpec)}


def _bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def _aligned(num_bytes: int) -> int:
    return math.ceil(num_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _total_bytes(fields: _Fields) -> int:
    return sum(_aligned(_bytes(*field)) for field in fields.values())


def page_bytes(declared: Sequence[CacheSpec], page_size: int) -> int:
    return _total_bytes(_page_fields(declared, page_size))


def state_bytes(declared: Sequence[CacheSpec]) -> int:
    return _total_bytes(_state_fields(declared))


class KVCacheTensors:
    """The blocks of `states` are the slots, a spare one, and then the checkpoints."""

    def __init__(self, declared: Sequence[CacheSpec], limits: Limits, device: torch.device) -> None:
        # The spares take the writes of rows that only fill up a CUDA graph.
        self.spare_page, self.spare_slot = limits.num_pages, limits.max_num_seqs
        self.first_checkpoint = self.spare_slot + 1
        self.views: dict[str, Tensor] = {}
        self.pages = self._allocate(_page_fields(declared, limits.page_size), self.spare_page + 1, device)
        self.states = self._allocate(_state_fields(declared), self.first_checkpoint + limits.num_checkpoints, device)
        self.pages[self.spare_page] = self.states[self.spare_slot] = 0
        self.same_pages_on_all_ranks = all(
            rows.same_on_all_ranks for rows in declared if isinstance(rows, PagedCacheSpec)
        )

    def restore(self, slot: int, checkpoint: int | None) -> None:
        self.states[slot] = 0 if checkpoint is None else self.states[self.first_checkpoint + checkpoint]

    def scrub(self, pages: list[int]) -> None:
        for page in pages:
            self.pages[page] = 0

    def _allocate(self, fields: _Fields, count: int, device: torch.device) -> Tensor:
        # On the host, memory that is never touched costs nothing.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        memory, offset = allocate((count, _total_bytes(fields)), dtype=torch.uint8, device=device), 0
        for name, (shape, dtype) in fields.items():
            size = _bytes(shape, dtype)
            self.views[name] = memory[:, offset : offset + size].view(dtype).unflatten(1, shape)
            offset += _aligned(size)
        return memory
