"""What the runner needs from a model of any family, and what it gives in return."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from glm_ray.config.model_config import ModelConfig
from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, KernelBackend
from glm_ray.models.loader.loader import Loader

Config = TypeVar("Config", bound=ModelConfig, covariant=True)


@dataclass(frozen=True)
class Parts(Generic[Config]):
    """What every layer is built from."""

    config: Config
    loader: Loader
    group: Group
    ops: KernelBackend  # the GPU kernels or their twins
    kv_dtype: torch.dtype
    drafts: bool = False  # whether to load the draft layer


@dataclass(frozen=True)
class PagedCacheSpec:
    """A layer's declaration that it caches this much per token, or per group of tokens."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    same_on_all_ranks: bool = False
    tokens_per_entry: int = 1


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A layer's declaration that it carries this much per sequence from one step to the next, starting from zeros.

    The layer must also write it to the checkpoints that `HostAttentionMetadata.saves` names.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


# Allocation, sizing, prefix reuse and transfer all work from these, and know nothing else of a model.
CacheSpec = PagedCacheSpec | RecurrentStateSpec


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    token_ids: Tensor  # [rows]
    metadata: AttentionMetadata
    caches: Mapping[str, Tensor]  # by declared name: [pages, rows per page, *shape] or [blocks, *shape]
    # Calls a function of tensors that follows the step's plan, and so can't be part of a chunk's CUDA graph.
    outside_graph: Callable[..., Tensor] = operator.call
    shared: dict[str, Tensor] = field(default_factory=dict)  # what a layer works out for later ones too
    # Of each sequence, in a speculative step, whose plan has only bounds. Rows that a sequence doesn't need come last,
    # at position 0 of the spare slot.
    tokens_per_seq: int | None = None
    kept: Tensor | None = None  # how many of each sequence's rows count, if that is known already
    on_kept: list[Callable[[Tensor], None]] = field(default_factory=list)  # to be called with that, once it is
    selected_by: AttentionMetadata | None = None  # earlier rows whose selection, already in `shared`, these attend to

    @property
    def is_verify_step(self) -> bool:
        """Rows may be rejected, so a layer leaves its state alone, and gives what moves it to `when_kept`."""
        return (self.tokens_per_seq or 1) > 1

    def when_kept(self, move_state: Callable[[Tensor], None]) -> None:
        if self.kept is None:
            self.on_kept.append(move_state)
        else:
            move_state(self.kept)


class Draft(Protocol):
    @property
    def draft_states(self) -> Sequence[RecurrentStateSpec]:
        """What a row hands to the next draft. `Model.project` makes logits of the first."""

    def forward(self, batch: Batch, hidden: Tensor) -> list[Tensor]:
        """Leads for the rows of a forward pass, from its result and the token that comes after each."""

    def extend(self, batch: Batch, draft_states: list[Tensor], first: AttentionMetadata) -> list[Tensor]:
        """One row further for each sequence, with a drafted token. `first` is the last row that was followed."""


class Model(Protocol):
    @property
    def draft(self) -> Draft | None: ...

    @property
    def cache(self) -> Sequence[CacheSpec]: ...

    @property
    def logits_width(self) -> int:
        """The vocabulary, padded so that the ranks divide it."""

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """The host's work for the next forward pass, which a CUDA graph can't hold."""

    def forward(self, batch: Batch) -> Tensor:
        """Hidden states [rows, hidden], after the final norm."""

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Fill `logits` [rows, logits_width], on every rank."""
