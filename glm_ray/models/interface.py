"""What the runner needs from a model of any family, and what it gives in return."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from glm_ray.kernels.operands import Spans
from glm_ray.models.config import ModelConfig
from glm_ray.models.loader import Loader
from glm_ray.models.parallel import Group


@dataclass(frozen=True)
class Parts:
    """What every layer is built from."""

    config: ModelConfig
    loader: Loader
    group: Group
    ops: ModuleType  # the GPU kernels or their twins


@dataclass(frozen=True)
class PagedRows:
    """A layer's declaration that it caches this much per token.

    Allocation, pool sizing, prefix reuse and transfer all work from these, and know nothing else of a model.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    cache_rows: Tensor  # [rows] page * page size + offset
    caches: Mapping[str, Tensor]  # by declared name: [pages, page size, *shape]
    # Calls a function that follows the step's plan, such as attention, and so can't be part of a chunk's CUDA graph.
    outside_graph: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] = operator.call


class Model(Protocol):
    @property
    def cache(self) -> list[PagedRows]: ...

    @property
    def logits_width(self) -> int:
        """The vocabulary, padded so that the ranks divide it."""

    def plan(self, spans: Spans) -> None:
        """The host's work for the next forward pass, which a CUDA graph can't hold."""

    def forward(self, batch: Batch) -> Tensor:
        """Hidden states [rows, hidden], after the final norm."""

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Fill `logits` [rows, logits_width], on every rank."""
