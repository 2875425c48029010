"""The memory behind pages and recurrent state, laid out from the layers' declarations.

A page holds all layers' entries for its tokens side by side, and a block of state all layers' state of one sequence.
Moving either is then one descriptor whatever the depth of the model, and neighbouring pages merge into one.

Caches that the ranks divide in different ways lie in different regions, each with a part of every page. There are two
where DSA's latents are divided and its indexer's keys are not, and otherwise one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.parallel import Placement
from glm_ray.errors import DeploymentError
from glm_ray.integers import round_up
from glm_ray.ipc.admission import Limits
from glm_ray.models.interface import CacheSpec, PagedCacheSpec, RecurrentStateSpec

_ALIGNMENT_BYTES = 128


class _Field(NamedTuple):
    """One declaration's part of a page, or of a block of state."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def aligned_bytes(self) -> int:
        return round_up(self.size_bytes, _ALIGNMENT_BYTES)


class PageRegion(NamedTuple):
    memory: Tensor  # [pages, bytes]
    placement: Placement


def _page_fields(specs: Sequence[CacheSpec], page_size: int) -> dict[Placement, dict[str, _Field]]:
    regions: dict[Placement, dict[str, _Field]] = {}
    for spec in specs:
        if not isinstance(spec, PagedCacheSpec):
            continue
        if page_size % spec.tokens_per_entry:
            raise DeploymentError(
                f"page_size is {page_size}, but the model caches {spec.tokens_per_entry} tokens together. "
                "Set it to a multiple of that."
            )
        shape = (page_size // spec.tokens_per_entry, *spec.shape)
        regions.setdefault(spec.placement, {})[spec.name] = _Field(shape, spec.dtype)
    return regions


def _state_fields(specs: Sequence[CacheSpec]) -> dict[str, _Field]:
    return {spec.name: _Field(spec.shape, spec.dtype) for spec in specs if isinstance(spec, RecurrentStateSpec)}


def _total_bytes(fields: dict[str, _Field]) -> int:
    return sum(field.aligned_bytes for field in fields.values())


def page_bytes(specs: Sequence[CacheSpec], page_size: int) -> int:
    """On one rank."""
    return sum(map(_total_bytes, _page_fields(specs, page_size).values()))


def host_page_bytes(specs: Sequence[CacheSpec], page_size: int) -> int:
    """On all ranks together, with what several of them hold counted once."""
    regions = _page_fields(specs, page_size).items()
    return sum(placement.num_shards * _total_bytes(fields) for placement, fields in regions)


def state_bytes(specs: Sequence[CacheSpec]) -> int:
    return _total_bytes(_state_fields(specs))


class KVCacheTensors:
    """`regions` and `states` are bytes, with a row for each page or block. `views` has each declaration's part of them.

    The last page is a spare. The blocks of `states` are the slots, a spare one, and then the checkpoints. The spares
    take the writes of the tokens that only pad a CUDA graph.
    """

    def __init__(self, specs: Sequence[CacheSpec], limits: Limits, device: torch.device) -> None:
        self.spare_page, self.spare_slot = limits.num_pages, limits.max_num_seqs
        self.first_checkpoint = self.spare_slot + 1
        self.views: dict[str, Tensor] = {}
        self.regions = [
            PageRegion(self._allocate(fields, self.spare_page + 1, device), placement)
            for placement, fields in _page_fields(specs, limits.page_size).items()
        ]
        self.states = self._allocate(_state_fields(specs), self.first_checkpoint + limits.num_checkpoints, device)
        self.scrub([self.spare_page])
        self.states[self.spare_slot] = 0

    def restore(self, slot: int, checkpoint: int | None) -> None:
        """Give a slot's new owner the state of a checkpoint, or with None the zeros that a sequence starts from."""
        self.states[slot] = 0 if checkpoint is None else self.states[self.first_checkpoint + checkpoint]

    def snapshot(self, slot: int, checkpoint: int) -> None:
        self.states[self.first_checkpoint + checkpoint] = self.states[slot]

    def scrub(self, pages: list[int]) -> None:
        for region in self.regions:
            for page in pages:
                region.memory[page] = 0

    def _allocate(self, fields: dict[str, _Field], count: int, device: torch.device) -> Tensor:
        # On the host, memory that is never touched costs nothing.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        memory = allocate((count, _total_bytes(fields)), dtype=torch.uint8, device=device)
        offset = 0
        for name, field in fields.items():
            self.views[name] = memory[:, offset : offset + field.size_bytes].view(field.dtype).unflatten(1, field.shape)
            offset += field.aligned_bytes
        return memory
