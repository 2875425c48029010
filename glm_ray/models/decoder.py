"""The decoder stack of every family. A family supplies the attention and the kind of residual connection."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.interface import CrossLayerState, LoadAttention
from glm_ray.models.layers.decoder_layer import DecoderLayer
from glm_ray.models.layers.mtp import DraftLayer
from glm_ray.models.layers.residual import Residual, ResidualKind, RmsNorm
from glm_ray.models.layers.vocabulary import Vocabulary
from glm_ray.models.overlap import forward_overlapped


class Decoder(ABC):
    """One stage of it, which may be the only one. `root` is the prefix of its tensors' names."""

    def __init__(
        self, context: BuildContext, load_attention: LoadAttention, residual_kind: ResidualKind, root: str = "model"
    ) -> None:
        self.stage, self._group, self._residual_kind = context.stage, context.group, residual_kind
        self._vocabulary = Vocabulary(context, f"{root}.embed_tokens.weight", "lm_head.weight")
        # The draft layer loads before the others, so that a checkpoint that lacks it is refused at once.
        self.draft = DraftLayer(context, root, self._vocabulary, load_attention) if context.loads_draft_layer else None
        self._layers = [
            DecoderLayer(context, root, layer, load_attention, residual_kind) for layer in self.stage.layers
        ]
        if self.stage.is_last:
            self._output = residual_kind.load_output_connection(context, RmsNorm(context, f"{root}.norm"))

        self.activation_specs = residual_kind.activation_specs(context)
        self.logits_width = self._vocabulary.padded_size
        self.cache = [spec for layer in self._layers for spec in layer.attention.cache]
        if self.draft:
            self.cache += self.draft.cache

    @property
    def image_embeddings(self) -> Tensor:
        return self._vocabulary.image_embeddings

    @abstractmethod
    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """Prepare the family's attention for the next forward pass."""

    def forward(self, batch: Batch) -> Tensor:
        [hidden] = self._run(batch, lambda residual: [self._output.add_norm(residual, input_group=None).plain])
        return hidden

    def forward_stage(self, batch: Batch) -> list[Tensor]:
        return self._run(batch, self._residual_kind.hand_over)

    def keep(self, counts: Tensor) -> None:  # noqa: B027
        """Only a family with recurrent state has anything to do."""

    def keep_later(self) -> Callable[[Tensor], None]:
        return self.keep

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)

    def _run(self, batch: Batch, finish: Callable[[Residual], list[Tensor]]) -> list[Tensor]:
        kind = self._residual_kind
        if batch.exchanges:
            return forward_overlapped(batch, self._group, self._vocabulary.embed_partially, kind, self._layers, finish)
        if self.stage.is_first:
            residual = kind.start(self._vocabulary.embed(batch.token_ids))
        else:
            residual = Residual(*batch.activations)
        cross_layer = CrossLayerState()
        for layer in self._layers:
            layer(residual, batch, cross_layer)
        return finish(residual)
