"""The memory behind pages and recurrent state, laid out from the layers' declarations.

A page holds all layers' entries for its tokens side by side, and a block of state all layers' state of one sequence.
Moving either is then one descriptor whatever the depth of the model, and neighbouring pages merge into one.

Caches that the ranks divide in different ways lie in different regions, each with a part of every page. There are two
where DSA's latents are divided and its indexer's keys are not, and otherwise one.

Within a row, the layers that declare the same caches lie together in a `Section`, so that a transfer between unlike
layouts can treat any run of them as one array.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.parallel import Placement
from glm_ray.distributed.sharding import CachedHeads, Share
from glm_ray.errors import DeploymentError
from glm_ray.integers import round_up
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.kv_transfer import Array, Section, Units
from glm_ray.models.interface import CacheSpec, PagedCacheSpec, RecurrentStateSpec

_ALIGNMENT_BYTES = 128


class _Field(NamedTuple):
    """One declaration's part of a page, or of a block of state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    units: Units
    unit_bytes: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def repeats(self) -> int:
        return self.size_bytes // (self.units.capacity * self.unit_bytes)

    @property
    def aligned_bytes(self) -> int:
        return round_up(self.size_bytes, _ALIGNMENT_BYTES)


class PageRegion(NamedTuple):
    memory: Tensor  # [pages, bytes]
    placement: Placement


def _by_head(shape: tuple[int, ...], dtype: torch.dtype, heads: CachedHeads) -> _Field:
    start, stop, size = heads.share
    return _Field(shape, dtype, Units(start, stop, 1, size), heads.head_size * dtype.itemsize)


def _by_entry(shape: tuple[int, ...], dtype: torch.dtype, placement: Placement) -> _Field:
    units = Units(placement.shard, shape[0] * placement.num_shards, placement.num_shards, shape[0])
    return _Field(shape, dtype, units, math.prod(shape[1:]) * dtype.itemsize)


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
        field = _by_head(shape, spec.dtype, spec.heads) if spec.heads else _by_entry(shape, spec.dtype, spec.placement)
        regions.setdefault(spec.placement, {})[spec.name] = field
    return regions


def _state_fields(specs: Sequence[CacheSpec]) -> dict[str, _Field]:
    return {
        spec.name: _by_head(spec.shape, spec.dtype, spec.heads or CachedHeads(Share(0, 1, 1), math.prod(spec.shape)))
        for spec in specs
        if isinstance(spec, RecurrentStateSpec)
    }


def _by_section(fields: dict[str, _Field]) -> dict[str, list[dict[str, _Field]]]:
    """Each layer's fields, by a name for their kinds that is the same in every layout."""
    layers: dict[tuple[str, Units], dict[str, _Field]] = {}
    for name, field in fields.items():
        layers.setdefault((name.rpartition(".")[0], field.units), {})[name] = field
    sections: dict[str, list[dict[str, _Field]]] = {}
    for layer in layers.values():
        kinds = [f"{name.rpartition('.')[2]} {field.repeats}x{field.unit_bytes}" for name, field in layer.items()]
        sections.setdefault(", ".join(kinds), []).append(layer)
    return sections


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

    `pools` are the regions' memory and then `states`. `sections` say what part of the whole model's cache they hold.
    """

    def __init__(self, specs: Sequence[CacheSpec], limits: Limits, device: torch.device) -> None:
        self.spare_page, self.spare_slot = limits.num_pages, limits.max_num_seqs
        self.first_checkpoint = self.spare_slot + 1
        self.views: dict[str, Tensor] = {}
        self.pools: list[Tensor] = []
        self.sections: list[Section] = []
        self.regions = [
            PageRegion(self._allocate(fields, self.spare_page + 1, device, is_state=False), placement)
            for placement, fields in _page_fields(specs, limits.page_size).items()
        ]
        num_blocks = self.first_checkpoint + limits.num_checkpoints
        self.states = self._allocate(_state_fields(specs), num_blocks, device, is_state=True)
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

    def _allocate(self, fields: dict[str, _Field], count: int, device: torch.device, is_state: bool) -> Tensor:
        # On the host, memory that is never touched costs nothing.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        memory = allocate((count, _total_bytes(fields)), dtype=torch.uint8, device=device)
        offset = 0
        for kind, layers in _by_section(fields).items():
            self.sections.append(_describe(kind, layers, is_state, len(self.pools), offset))
            for name, field in (item for layer in layers for item in layer.items()):
                own_bytes = memory[:, offset : offset + field.size_bytes]
                self.views[name] = own_bytes.view(field.dtype).unflatten(1, field.shape)
                offset += field.aligned_bytes
        self.pools.append(memory)
        return memory


def _describe(kind: str, layers: list[dict[str, _Field]], is_state: bool, pool: int, offset: int) -> Section:
    [units] = {field.units for layer in layers for field in layer.values()}
    arrays, layer_bytes = [], 0
    for field in layers[0].values():
        arrays.append(Array(layer_bytes, field.repeats, field.unit_bytes))
        layer_bytes += field.aligned_bytes
    return Section(kind, is_state, pool, offset, len(layers), layer_bytes, tuple(arrays), units)
