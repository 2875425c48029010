"""GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention, a few dense layers, then layers of experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from glm_ray.config.model_config import GqaConfig
from glm_ray.kernels.interface import Activations, Heads, HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import Batch, PagedCacheSpec, Parts
from glm_ray.models.layers.rope import rope_frequencies


def _rope_table(parts: Parts[GqaConfig]) -> Tensor:
    """[positions, rotated width]: cosines, then sines."""
    config = parts.config
    frequencies = rope_frequencies(config, int(config.head_dim * config.partial_rotary_factor))
    angles = torch.arange(config.max_position_embeddings, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(config.rope_amplitude).to(parts.loader.device)


class Attention:
    def __init__(self, parts: Parts[GqaConfig], prefix: str, heads: Heads, attend: Any, cos_sin: Tensor) -> None:
        config, loader = parts.config, parts.loader
        self._ops, self._eps = parts.ops, config.rms_norm_eps
        self._heads, self._attend, self._cos_sin = heads, attend, cos_sin
        self.cache = [PagedCacheSpec(f"{prefix}.kv", (2, heads.key_value, heads.width), parts.kv_dtype)]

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

    def __call__(self, plain: Tensor, x: Activations, batch: Batch) -> Tensor:
        ops, dtype, metadata, cache = self._ops, plain.dtype, batch.metadata, batch.caches[self.cache[0].name]
        qkv = ops.linear(x, self._qkv, dtype, self._bias)  # [rows, (query + 2 key_value) * width]
        q = ops.rope_and_store(
            qkv, self._heads, self._norms, self._eps, self._cos_sin, metadata.positions, metadata.slot_mapping, cache
        )  # [rows, query, width]
        if batch.tokens_per_seq:
            attended = ops.gqa_decode(q, cache, metadata, batch.tokens_per_seq)
        else:
            attended = batch.outside_graph(partial(self._attend, cache=cache, metadata=metadata), q)
        return ops.linear(ops.quantise(attended.flatten(1), self._out.input_group), self._out, dtype)


class Glm4Moe(Decoder):
    def __init__(self, parts: Parts[GqaConfig]) -> None:
        config, loader = parts.config, parts.loader
        query, key_value = parts.group.share_heads(config.num_attention_heads, config.num_key_value_heads)
        heads = Heads(query.size, key_value.size, config.head_dim)
        self._attend = parts.ops.PagedAttention(heads, loader.dtype, parts.kv_dtype, loader.device)
        cos_sin = _rope_table(parts)
        super().__init__(parts, lambda prefix, _: Attention(parts, prefix, heads, self._attend, cos_sin))

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        if host_metadata.is_exact:
            self._attend.plan(host_metadata)
