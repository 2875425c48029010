"""GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention, a few dense layers, then layers of experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from glm_ray.kernels.operands import Heads, Rows, Spans
from glm_ray.models.interface import Batch, PagedRows, Parts
from glm_ray.models.layers import DenseMlp, MixtureOfExperts, Norm, Vocabulary


def _rope_table(parts: Parts) -> Tensor:
    """[positions, rotated width]: cosines, then sines."""
    config = parts.config
    width = int(config.head_dim * config.partial_rotary_factor)
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    angles = torch.arange(config.max_position_embeddings, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).to(parts.loader.device)


class Attention:
    def __init__(self, parts: Parts, prefix: str, heads: Heads, attend: Any, cos_sin: Tensor) -> None:
        config, loader = parts.config, parts.loader
        self._ops, self._eps = parts.ops, config.rms_norm_eps
        self._heads, self._attend, self._cos_sin = heads, attend, cos_sin
        self.cache = PagedRows(f"{prefix}.kv", (2, heads.key_value, heads.width), loader.dtype)

        query, key_value = parts.group.share_heads(config.num_attention_heads, config.num_key_value_heads)
        query, key_value = query.times(heads.width), key_value.times(heads.width)
        q_width, kv_width = config.num_attention_heads * heads.width, config.num_key_value_heads * heads.width
        projections = [
            (f"{prefix}.q_proj", q_width, query),
            (f"{prefix}.k_proj", kv_width, key_value),
            (f"{prefix}.v_proj", kv_width, key_value),
        ]
        self._qkv = loader.concatenate(
            [loader.matrix(f"{name}.weight", (width, config.hidden_size), own) for name, width, own in projections]
        )
        self._out = loader.matrix(f"{prefix}.o_proj.weight", (config.hidden_size, q_width), columns=query)
        self._bias = self._norms = None
        if config.attention_bias:
            self._bias = torch.cat([loader.vector(f"{name}.bias", width, own) for name, width, own in projections])
        if config.use_qk_norm:
            self._norms = torch.stack([loader.vector(f"{prefix}.{x}_norm.weight", heads.width) for x in "qk"])
        self.input_group = self._qkv.input_group

    def __call__(self, x: Rows, batch: Batch) -> Tensor:
        ops, dtype, cache = self._ops, self.cache.dtype, batch.caches[self.cache.name]
        qkv = ops.linear(x, self._qkv, dtype, self._bias)  # [rows, (query + 2 key_value) * width]
        q = ops.rope_and_store(
            qkv, self._heads, self._norms, self._eps, self._cos_sin, batch.positions, batch.cache_rows, cache
        )  # [rows, query, width]
        attended = batch.outside_graph(partial(self._attend, cache=cache), q).flatten(1)  # [rows, query * width]
        return ops.linear(ops.quantise(attended, self._out.input_group), self._out, dtype)


class Layer:
    def __init__(self, parts: Parts, index: int, heads: Heads, attend: Any, cos_sin: Tensor) -> None:
        prefix = f"model.layers.{index}"
        self._group = parts.group
        self._attention_norm = Norm(parts, f"{prefix}.input_layernorm")
        self.attention = Attention(parts, f"{prefix}.self_attn", heads, attend, cos_sin)
        self._mlp_norm = Norm(parts, f"{prefix}.post_attention_layernorm")
        self._mlp = (
            DenseMlp(parts, f"{prefix}.mlp", parts.config.intermediate_size)
            if index < parts.config.first_k_dense_replace
            else MixtureOfExperts(parts, f"{prefix}.mlp")
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Each norm first adds the update before it to `residual`, so a layer returns its last update."""
        _, x = self._attention_norm(residual, update, self.attention.input_group)
        update = self._group.all_reduce(self.attention(x, batch))
        return self._group.all_reduce(self._mlp(*self._mlp_norm(residual, update, self._mlp.input_group)))


class Glm4Moe:
    def __init__(self, parts: Parts) -> None:
        config = parts.config
        query, key_value = parts.group.share_heads(config.num_attention_heads, config.num_key_value_heads)
        heads = Heads(query.size, key_value.size, config.head_dim)
        self._attend = parts.ops.PagedAttention(heads, parts.loader.dtype, parts.loader.device)
        cos_sin = _rope_table(parts)
        self._vocabulary = Vocabulary(parts, "model.embed_tokens.weight", "lm_head.weight")
        self._layers = [Layer(parts, i, heads, self._attend, cos_sin) for i in range(config.num_hidden_layers)]
        self._norm = Norm(parts, "model.norm")
        self.cache = [layer.attention.cache for layer in self._layers]
        self.logits_width = self._vocabulary.width

    def plan(self, spans: Spans) -> None:
        self._attend.plan(spans)

    def forward(self, batch: Batch) -> Tensor:
        residual = self._vocabulary.embed(batch.token_ids)  # [rows, hidden]
        update = self._layers[0](residual, None, batch)
        for layer in self._layers[1:]:
            update = layer(residual, update, batch)
        return self._norm(residual, update, None)[0]

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        self._vocabulary.project(hidden, logits)
