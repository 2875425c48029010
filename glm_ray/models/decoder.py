"""The decoder stack of every family. A family supplies the attention and the kind of residual connection."""

from abc import ABC, abstractmethod

from torch import Tensor

from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.interface import CrossLayerState, LoadAttention
from glm_ray.models.layers.decoder_layer import DecoderLayer
from glm_ray.models.layers.mtp import DraftLayer
from glm_ray.models.layers.residual import ResidualKind, RmsNorm
from glm_ray.models.layers.vocabulary import Vocabulary
from glm_ray.models.overlap import forward_overlapped


class Decoder(ABC):
    """`root` is the prefix of its tensors' names."""

    def __init__(
        self, context: BuildContext, load_attention: LoadAttention, residual_kind: ResidualKind, root: str = "model"
    ) -> None:
        self._group, self._residual_kind = context.group, residual_kind
        self._vocabulary = Vocabulary(context, f"{root}.embed_tokens.weight", "lm_head.weight")
        # The draft layer loads before the others, so that a checkpoint that lacks it is refused at once.
        self.draft = DraftLayer(context, root, self._vocabulary, load_attention) if context.loads_draft_layer else None
        self._layers = [
            DecoderLayer(context, root, layer, load_attention, residual_kind)
            for layer in range(context.config.num_hidden_layers)
        ]
        self._output = residual_kind.load_output_connection(context, RmsNorm(context, f"{root}.norm"))

        self.logits_width = self._vocabulary.padded_size
        self.image_embeddings = self._vocabulary.image_embeddings
        self.cache = [spec for layer in self._layers for spec in layer.attention.cache]
        if self.draft:
            self.cache += self.draft.cache

    @abstractmethod
    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        """Prepare the family's attention for the next forward pass."""

    def forward(self, batch: Batch) -> Tensor:
        if batch.exchanges:
            embed = self._vocabulary.embed_partially
            return forward_overlapped(batch, self._group, embed, self._residual_kind, self._layers, self._output)
        residual = self._residual_kind.start(self._vocabulary.embed(batch.token_ids))
        cross_layer = CrossLayerState()
        for layer in self._layers:
            layer(residual, batch, cross_layer)
        return self._output.add_norm(residual, input_group=None).plain  # [tokens, hidden]

    def keep(self, counts: Tensor) -> None:  # noqa: B027
        """Only a family with recurrent state has anything to do."""

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)
