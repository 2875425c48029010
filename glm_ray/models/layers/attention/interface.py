"""What a decoder layer needs from any kind of attention."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata
from glm_ray.models.interface import Batch, CacheSpec
from glm_ray.models.layers.halves import Gathered, Half
from glm_ray.models.layers.linear import Normed


@dataclass
class CrossLayerState:
    """What one layer's attention computes for the later layers of the same forward pass."""

    cos_sin: Tensor | None = None  # [tokens, rope width], from the first MLA layer
    own_slots: Tensor | None = None  # [tokens], from the same layer: where this rank stores each one's latent
    selected: Tensor | None = None  # [tokens, selected pools] cache slots, from the latest DSA layer with an indexer
    # A draft may reuse the selection of earlier tokens. This is then those tokens' metadata, and no indexer runs.
    selected_for: AttentionMetadata | None = None

    def cos_sin_of(self, tokens: slice) -> Tensor | None:
        return None if self.cos_sin is None else self.cos_sin[tokens]


class Attention(Protocol):
    @property
    def cache(self) -> Sequence[CacheSpec]: ...

    @property
    def input_group(self) -> int | None:
        """How the norm before it must quantise its output."""

    def __call__(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Tensor:
        """[tokens, hidden]. Ranks divide the heads, so it is a partial sum."""

    # The same in three parts, for an overlapped pass.

    def prepare_share(self, x: Normed) -> Gathered:
        """All that is the same on every rank and needs no other token."""

    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        """The heads' outputs for each half."""

    def project_attended(self, attended: Tensor) -> Tensor: ...


LoadAttention = Callable[[str, int], Attention]  # takes the prefix of its tensors' names, and the layer's index
