"""The stack of layers around one residual stream. A family supplies the attention."""

from torch import Tensor

from glm_ray.models.interface import Batch, Parts
from glm_ray.models.layers.common import Layer, LoadAttention, Norm, Vocabulary
from glm_ray.models.layers.mtp import load_draft


class Decoder:
    def __init__(self, parts: Parts, load_attention: LoadAttention) -> None:
        self._vocabulary = Vocabulary(parts, "model.embed_tokens.weight", "lm_head.weight")
        self.draft = load_draft(parts, "model", self._vocabulary, load_attention)
        self._layers = [Layer(parts, "model", index, load_attention) for index in range(parts.config.num_hidden_layers)]
        self._norm = Norm(parts, "model.norm")
        self.cache = [declared for layer in self._layers for declared in layer.attention.cache]
        self.cache += self.draft.cache if self.draft else []
        self.logits_width = self._vocabulary.width

    def forward(self, batch: Batch) -> Tensor:
        residual = self._vocabulary.embed(batch.token_ids)  # [rows, hidden]
        part = self._layers[0](residual, None, batch)
        for layer in self._layers[1:]:
            part = layer(residual, part, batch)
        return self._norm(residual, part, None)[0]

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)
