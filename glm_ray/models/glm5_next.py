"""GLM-5.3-Flash, text only: KDA and sparse latent attention, around four residual streams (mHC).

Before each sublayer, gates computed from the streams say how it reads them, how much of its output each one gets,
and how they mix with each other meanwhile. As with a single stream, an output is added in the next norm's kernel.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from glm_ray.config.model_config import HybridConfig
from glm_ray.kernels.interface import Activations, HostAttentionMetadata, MhcWeights
from glm_ray.models.interface import Batch, Parts
from glm_ray.models.layers.attention.dsa import DsaAttention, Selector
from glm_ray.models.layers.attention.kda import KdaAttention
from glm_ray.models.layers.attention.mla import Rope
from glm_ray.models.layers.common import Attention, LoadAttention, RankSum, Vocabulary, load_mlp
from glm_ray.models.layers.mtp import load_draft
from glm_ray.models.layers.recurrent import RunPlan


@dataclass
class Residual:
    streams: Tensor  # [rows, streams, hidden]
    update: Tensor | None = None  # [rows, hidden], the last sublayer's output, not added yet
    gates: Tensor | None = None  # [rows, gates], that sublayer's


class StreamNorm:
    def __init__(self, parts: Parts[HybridConfig], name: str, connection: MhcWeights) -> None:
        self._ops, self._eps, self._connection = parts.ops, parts.config.rms_norm_eps, connection
        self._weight = parts.loader.vector(f"{name}.weight", parts.config.hidden_size)

    def __call__(self, residual: Residual, group: int | None) -> tuple[Tensor, Activations]:
        plain, x, residual.gates = self._ops.mhc_mix(
            residual.streams, residual.update, residual.gates, self._connection, self._weight, self._eps, group
        )
        return plain, x


def _load_connection(parts: Parts[HybridConfig], prefix: str) -> MhcWeights:
    config, loader = parts.config, parts.loader
    counts = [config.hc_mult, config.hc_mult, config.hc_mult**2]
    scales = loader.float32(f"{prefix}_scale", (len(counts),))
    return MhcWeights(
        loader.plain_matrix(f"{prefix}_fn", (sum(counts), config.hc_mult * config.hidden_size)),
        torch.cat([scale.expand(count) for scale, count in zip(scales, counts, strict=True)]),
        loader.float32(f"{prefix}_base", (sum(counts),)),
        config.hc_eps,
        config.hc_sinkhorn_iters,
    )


def _averaging(like: MhcWeights, streams: int) -> MhcWeights:
    """Constant gates that read the plain mean of the streams, as the output head does."""
    logit = -math.log(streams - 1)
    return MhcWeights(like.projection, torch.zeros_like(like.scale), torch.full_like(like.base, logit), 0.0, 1)


class Layer:
    def __init__(self, parts: Parts[HybridConfig], root: str, index: int, load_attention: LoadAttention) -> None:
        prefix = f"{root}.layers.{index}"
        self._sum, self.attention = RankSum(parts), load_attention(f"{prefix}.self_attn", index)
        self.connections = [_load_connection(parts, f"{prefix}.hc_{name}") for name in ("attn", "ffn")]
        self._attention_norm = StreamNorm(parts, f"{prefix}.input_layernorm", self.connections[0])
        self._mlp_norm = StreamNorm(parts, f"{prefix}.post_attention_layernorm", self.connections[1])
        self._mlp = load_mlp(parts, f"{prefix}.mlp", index)

    def __call__(self, residual: Residual, batch: Batch) -> None:
        plain, x = self._attention_norm(residual, self.attention.input_group)
        residual.update = self._sum(self.attention(plain, x, batch))
        residual.update = self._sum(self._mlp(*self._mlp_norm(residual, self._mlp.input_group)))


class Glm5Next:
    def __init__(self, parts: Parts[HybridConfig]) -> None:
        config = parts.config
        root = "model.language_model" if config.model_type == "glm5_next" else "model"
        self._streams = config.hc_mult
        self._selector, self._runs, rope = Selector(parts), RunPlan(parts.loader.device), Rope(parts)
        self._vocabulary = Vocabulary(parts, f"{root}.embed_tokens.weight", "lm_head.weight")

        def load_attention(prefix: str, index: int) -> Attention:
            if config.is_latent(index):
                return DsaAttention(parts, prefix, index, rope, self._selector, self._runs)
            return KdaAttention(parts, prefix, index, self._runs)

        self.draft = load_draft(parts, root, self._vocabulary, load_attention)
        self._layers = [Layer(parts, root, index, load_attention) for index in range(config.num_hidden_layers)]
        self._norm = StreamNorm(parts, f"{root}.norm", _averaging(self._layers[0].connections[0], self._streams))
        self.cache = [declared for layer in self._layers for declared in layer.attention.cache]
        self.cache += self.draft.cache if self.draft else []
        self.logits_width = self._vocabulary.width

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._selector.plan(host_metadata)
        self._runs.update(host_metadata)

    def forward(self, batch: Batch) -> Tensor:
        residual = Residual(self._vocabulary.embed(batch.token_ids)[:, None].repeat(1, self._streams, 1))
        for layer in self._layers:
            layer(residual, batch)
        return self._norm(residual, None)[0]

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)
