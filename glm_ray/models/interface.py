"""What the runner needs from a model of any family, and what it gives in return."""

from collections.abc import Mapping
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
    last_rows: Tensor  # [sequences] the rows that need logits
    caches: Mapping[str, Tensor]  # by declared name: [pages, page size, *shape]


class Model(Protocol):
    @property
    def cache(self) -> list[PagedRows]: ...

    @property
    def logits_width(self) -> int:
        """The vocabulary, padded so that the ranks divide it."""

    def plan(self, spans: Spans) -> None:
        """The host's work for the next forward pass, which a CUDA graph can't hold."""

    def forward(self, batch: Batch, logits: Tensor) -> None:
        """Fill `logits` [sequences, logits_width], on every rank."""
