"""The stack of layers around one residual stream. A family supplies the attention."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from glm_ray.kernels.operands import Rows
from glm_ray.models.interface import Batch, Cached, Parts
from glm_ray.models.layers import Norm, Vocabulary, load_mlp


class Attention(Protocol):
    @property
    def cache(self) -> Sequence[Cached]: ...

    @property
    def input_group(self) -> int | None: ...

    def __call__(self, plain: Tensor, x: Rows, batch: Batch) -> Tensor:
        """From the normed input, plain and quantised by `input_group`, to this rank's part of the output."""


LoadAttention = Callable[[str, int], Attention]  # from its tensors' prefix and the layer's index


class Layer:
    def __init__(self, parts: Parts, index: int, load_attention: LoadAttention) -> None:
        prefix = f"model.layers.{index}"
        self._group = parts.group
        self._attention_norm = Norm(parts, f"{prefix}.input_layernorm")
        self.attention = load_attention(f"{prefix}.self_attn", index)
        self._mlp_norm = Norm(parts, f"{prefix}.post_attention_layernorm")
        self._mlp = load_mlp(parts, f"{prefix}.mlp", index)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Each norm first adds the update before it to `residual`, so a layer returns its last update."""
        plain, x = self._attention_norm(residual, update, self.attention.input_group)
        update = self._group.all_reduce(self.attention(plain, x, batch))
        return self._group.all_reduce(self._mlp(*self._mlp_norm(residual, update, self._mlp.input_group)))


class Decoder:
    def __init__(self, parts: Parts, load_attention: LoadAttention) -> None:
        self._vocabulary = Vocabulary(parts, "model.embed_tokens.weight", "lm_head.weight")
        self._layers = [Layer(parts, index, load_attention) for index in range(parts.config.num_hidden_layers)]
        self._norm = Norm(parts, "model.norm")
        self.cache = [declared for layer in self._layers for declared in layer.attention.cache]
        self.logits_width = self._vocabulary.width

    def forward(self, batch: Batch) -> Tensor:
        residual = self._vocabulary.embed(batch.token_ids)  # [rows, hidden]
        update = self._layers[0](residual, None, batch)
        for layer in self._layers[1:]:
            update = layer(residual, update, batch)
        return self._norm(residual, update, None)[0]

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)
