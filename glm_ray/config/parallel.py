"""How a replica's work and cache are divided between its ranks. No torch."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from glm_ray.config.settings import Settings

GroupName = Literal["tensor"]
Array = Any  # of integers: numpy's on the host, or torch's on the device


@dataclass(frozen=True)
class ParallelLayout:
    """The ranks of one replica, which are numbered from 0, and the process groups that they form."""

    tensor_parallel_size: int

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """`settings` are those of the replica's pool."""
        return cls(settings.tensor_parallel_size)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size

    def groups_of(self, rank: int) -> dict[GroupName, range]:
        """The members of each process group that `rank` is in. A tensor group divides every layer's weights."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"a replica of {self.world_size} ranks has no rank {rank}")
        return {"tensor": range(self.tensor_parallel_size)}

    def slot_mapping(self, page_tables: Array, slots: Array, positions: Array, page_size: int) -> Array:
        """Where a rank stores the tokens at `positions` of the sequences in `slots`, counted in tokens of its KV pool.

        Every rank stores every position, and all at the same place.
        """
        return page_tables[slots, positions // page_size] * page_size + positions % page_size
