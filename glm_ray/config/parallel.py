"""How a replica's work and cache are divided between its ranks. No torch."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from glm_ray.config.model_config import MlaConfig, ModelConfig
from glm_ray.config.settings import TENSOR_PARALLEL_SIZES, Settings
from glm_ray.errors import DeploymentError

GroupName = Literal["tensor", "context"]
Array = Any  # of integers: numpy's on the host, or torch's on the device

# An overlapped pass has over twice the launches, and in a shorter step the GPU would wait for the host to make them.
MIN_OVERLAPPED_TOKENS = 12288


class FastPaths(NamedTuple):
    """Which of the faster ways to sum over ranks a replica takes. Each is named as the setting that allows it."""

    peer_all_reduce: bool = False
    overlap_all_reduce: bool = False

    @classmethod
    def wanted(cls, settings: Settings, chunk_tokens: int) -> Self:
        """Those that the settings allow, and that a replica with chunks of so many tokens has a use for."""
        if settings.tensor_parallel_size == 1:
            return cls()
        has_long_chunks = chunk_tokens >= MIN_OVERLAPPED_TOKENS
        return cls(
            settings.peer_all_reduce and settings.device == "cuda", settings.overlap_all_reduce and has_long_chunks
        )


class Placement(NamedTuple):
    """A cache is divided into shards, each of which several ranks may hold. This says which one rank has."""

    shard: int = 0
    num_shards: int = 1
    copy: int = 0  # which of the shard's holders it is
    num_copies: int = 1


@dataclass(frozen=True)
class ParallelLayout:
    """The ranks of one replica, which are numbered from 0, and the process groups that they form.

    Rank 0 samples, so the ranks of the last stage come first. Collectives never leave a stage.
    """

    tensor_parallel_size: int
    context_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """`settings` are those of the replica's pool. Until `auto` has been settled, the cache counts as undivided."""
        return cls(settings.tensor_parallel_size, settings.context_parallel_size or 1, settings.pipeline_parallel_size)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def stage_of(self, rank: int) -> int:
        """Stages are numbered in the order in which a step passes them."""
        return self.pipeline_parallel_size - 1 - rank // self.tensor_parallel_size

    def ranks_of(self, stage: int) -> range:
        first = (self.pipeline_parallel_size - 1 - stage) * self.tensor_parallel_size
        return range(first, first + self.tensor_parallel_size)

    def groups_of(self, rank: int) -> dict[GroupName, range]:
        """The members of each process group that `rank` is in.

        A tensor group divides a stage's weights. A context group of neighbours divides one copy of a latent cache.
        """
        if not 0 <= rank < self.world_size:
            raise ValueError(f"a replica of {self.world_size} ranks has no rank {rank}")
        first = rank - rank % self.context_parallel_size
        return {
            "tensor": self.ranks_of(self.stage_of(rank)),
            "context": range(first, first + self.context_parallel_size),
        }

    def slot_mapping(self, page_tables: Array, slots: Array, positions: Array, page_size: int) -> Array:
        """Where the tokens at `positions` of the sequences in `slots` lie, counted in tokens of the KV pool.

        That is the same on every rank. Of a latent cache that n ranks divide, rank s % n stores slot s, at s // n.
        """
        return page_tables[slots, positions // page_size] * page_size + positions % page_size


def context_parallel_sizes(settings: Settings, config: ModelConfig) -> list[int]:
    """The values that `context_parallel_size` may come to, in rising order. `settings` has a real device."""
    size, ranks = settings.context_parallel_size, settings.tensor_parallel_size
    if not isinstance(config, MlaConfig):
        if size not in (None, 1):
            raise DeploymentError(
                f"context_parallel_size is {size}, but {config.model_type} has no latent cache to divide: its ranks "
                "already divide the heads of its cache. Set it to 1, or to auto."
            )
        return [1]
    if size:
        return [size]
    if settings.device != "cuda" or settings.shards_per_gpu > 1:
        return [1]
    return [size for size in TENSOR_PARALLEL_SIZES if size <= ranks]
