"""What the model runner needs from a model of any family, and what it gives the model in return."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import ParallelLayout, Placement
from glm_ray.config.settings import Settings
from glm_ray.config.stages import Stage
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.distributed.group import Group
from glm_ray.distributed.sharding import CachedHeads
from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import FP8, AttentionMetadata, HostAttentionMetadata, KernelBackend
from glm_ray.models.loader.weights import WeightLoader

Config = TypeVar("Config", bound=ModelConfig, covariant=True)


@dataclass(frozen=True)
class RankContext(Generic[Config]):
    """Where and how one rank computes."""

    config: Config
    group: Group  # the tensor-parallel ranks
    context_group: Group  # those of them that divide a latent cache with this one
    ops: KernelBackend
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    has_fp8: bool = True  # False on a GPU such as the A100: weights may be stored in FP8, but nothing else is

    @staticmethod
    def of(
        settings: Settings,
        config: ModelConfig,
        rank: int,
        ops: KernelBackend,
        device: torch.device,
        has_fp8: bool = True,
    ) -> "RankContext[ModelConfig]":
        """`settings` has a real dtype. The groups have not joined."""
        if settings.kv_cache_dtype == "fp8" and not has_fp8:
            raise DeploymentError(
                "kv_cache_dtype: fp8 needs a GPU with FP8 (sm_89 or later), and this one has none. "
                "Set kv_cache_dtype: auto."
            )
        layout, dtype = ParallelLayout.from_settings(settings), getattr(torch, settings.dtype)
        group, context_group = Group.from_layout(layout, "tensor", rank), Group.from_layout(layout, "context", rank)
        kv_dtype = FP8 if settings.kv_cache_dtype == "fp8" else dtype
        return RankContext(config, group, context_group, ops, device, dtype, kv_dtype, has_fp8)

    @property
    def quantises_activations(self) -> bool:
        """To FP8, for FP8 weights and in DSA's indexer. float32 asks for exact arithmetic."""
        return self.has_fp8 and self.dtype != torch.float32


@dataclass(frozen=True, kw_only=True)
class BuildContext(RankContext[Config]):
    """What every layer of one rank is built from. No layer keeps it: the loader holds the checkpoint's files open."""

    loader: WeightLoader
    stage: Stage
    loads_draft_layer: bool = False
    num_image_rows: int = 0


@dataclass(frozen=True)
class PagedCacheSpec:
    """A layer's declaration that each rank caches this much per token, or per group of tokens.

    Its name is the layer's, a dot, and the kind of cache. The shards of `placement` divide its `heads`. If it has none,
    they take turns: of n shards, shard s holds the whole cache's entries s, s + n, and so on.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placement: Placement = field(default=Placement(), repr=False)
    tokens_per_entry: int = 1
    heads: CachedHeads | None = field(default=None, repr=False)


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A layer's declaration that it carries this much per sequence from one step to the next, starting from zeros.

    The layer must also write it to the checkpoints that `HostAttentionMetadata.saves` names.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    heads: CachedHeads | None = field(default=None, repr=False)  # None: every rank holds all of it


# Allocation, sizing, prefix reuse and KV transfer all work from these, and know nothing else of a model.
CacheSpec = PagedCacheSpec | RecurrentStateSpec


class ActivationSpec(NamedTuple):
    """One of the tensors that a stage hands to the next, for each token."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass."""

    token_ids: Tensor  # [tokens]
    metadata: AttentionMetadata
    caches: Mapping[str, Tensor]  # by declared name: [pages, entries per page, *shape] or [blocks, *shape]
    # A layer calls through this any function of tensors that depends on `Model.plan`. A chunk's CUDA graph can't hold
    # such a function, and is cut around it.
    outside_graph: Callable[..., Tensor] = operator.call
    exchanges: ExchangeStream | None = None  # with it, the pass is overlapped: see overlap.py
    activations: Sequence[Tensor] = ()  # from the stage before, if there is one. The pass overwrites them


class Draft(Protocol):
    @property
    def draft_states(self) -> Sequence[RecurrentStateSpec]:
        """What each token hands on to the next draft. The first is the hidden state, which `Model.project` takes."""

    def forward(self, batch: Batch, hidden: Tensor) -> list[Tensor]:
        """The draft states of a pass's tokens, from the model's `hidden`. `batch` has the token that follows each."""

    def extend(self, batch: Batch, draft_states: list[Tensor], first: AttentionMetadata) -> list[Tensor]:
        """Go one drafted token further in each sequence.

        `first` is the attention metadata of the token that gave the step's first draft.
        """


class Model(Protocol):
    @property
    def draft(self) -> Draft | None: ...

    @property
    def cache(self) -> Sequence[CacheSpec]: ...

    @property
    def stage(self) -> Stage: ...

    @property
    def activation_specs(self) -> Sequence[ActivationSpec]: ...

    @property
    def logits_width(self) -> int:
        """The vocabulary, padded so that the ranks divide it."""

    @property
    def image_embeddings(self) -> Tensor:
        """[rows, hidden], for the caller to fill. A negative token id counts from its end."""

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """Do the host's work for the next forward pass, which a CUDA graph can't hold."""

    def forward(self, batch: Batch) -> Tensor:
        """On the last stage: hidden states [tokens, hidden], after the final norm."""

    def forward_stage(self, batch: Batch) -> list[Tensor]:
        """On any other: the activations for the next."""

    def keep(self, counts: Tensor) -> None:
        """After verifying, take recurrent state through the first `counts` of each sequence's tokens."""

    def keep_later(self) -> Callable[[Tensor], None]:
        """The same for a stage before the last, which may run other steps before it learns the counts."""

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Fill `logits` [tokens, logits_width], on every rank."""
