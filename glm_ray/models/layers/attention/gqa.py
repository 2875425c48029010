"""Grouped-query attention (GQA): several query heads share each head of keys and values."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import GqaConfig
from glm_ray.distributed.group import Share
from glm_ray.distributed.sharding import CachedHeads, place_kv_heads
from glm_ray.kernels.interface import Activations, Heads
from glm_ray.models.interface import Batch, BuildContext, PagedCacheSpec
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.halves import Gathered, Half, split_in_halves
from glm_ray.models.layers.linear import Linear, Normed


class _Projection(NamedTuple):
    name: str
    width: int  # of all heads
    share: Share


class GqaAttention:
    """`heads` are this rank's. All layers share `paged_attention`, which the model plans, and the table `cos_sin`."""

    def __init__(
        self, context: BuildContext[GqaConfig], prefix: str, heads: Heads, paged_attention: Any, cos_sin: Tensor
    ) -> None:
        config, loader = context.config, context.loader
        self._ops = context.ops
        self._eps = config.rms_norm_eps
        self._heads = heads
        self._paged_attention = paged_attention
        self._cos_sin = cos_sin
        self._cache_name = f"{prefix}.kv"
        placement = place_kv_heads(context.group.rank, context.group.size, config.num_key_value_heads)
        query_heads, kv_heads = context.group.share_heads(config.num_attention_heads, config.num_key_value_heads)
        shape, cached_heads = (2, heads.key_value, heads.width), CachedHeads(kv_heads, heads.width)
        self.cache = [PagedCacheSpec(self._cache_name, shape, context.kv_dtype, placement, heads=cached_heads)]

        query = _Projection(
            f"{prefix}.q_proj", config.num_attention_heads * heads.width, query_heads.times(heads.width)
        )
        key = _Projection(f"{prefix}.k_proj", config.num_key_value_heads * heads.width, kv_heads.times(heads.width))
        projections = [query, key, key._replace(name=f"{prefix}.v_proj")]
        qkv = loader.concatenate(
            [loader.matrix(f"{name}.weight", (width, config.hidden_size), share) for name, width, share in projections]
        )
        o_proj = loader.matrix(f"{prefix}.o_proj.weight", (config.hidden_size, query.width), columns=query.share)
        bias = None
        if config.attention_bias:
            bias = torch.cat([loader.vector(f"{name}.bias", width, share) for name, width, share in projections])
        self._qk_norms = None
        if config.use_qk_norm:
            self._qk_norms = torch.stack([loader.vector(f"{prefix}.{name}_norm.weight", heads.width) for name in "qk"])
        self._qkv_proj = Linear(context, qkv, bias)
        self._o_proj = Linear(context, o_proj)
        self.input_group = self._qkv_proj.input_group

    def __call__(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Tensor:
        return self.project_attended(self._attend(self._qkv_proj(x.quantised), batch))

    def prepare_share(self, x: Normed) -> Gathered:
        return x.quantised

    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        qkv = torch.cat([self._qkv_proj(Activations(*half.receive())) for half in halves])
        return split_in_halves(self._attend(qkv, batch), halves)

    def project_attended(self, attended: Tensor) -> Tensor:
        return self._o_proj(self._o_proj.quantise_input(attended.flatten(1)))  # [tokens, hidden]

    def _attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        """qkv is [tokens, (query heads + 2 * KV heads) * head width]."""
        ops, metadata, cache = self._ops, batch.metadata, batch.caches[self._cache_name]
        q = ops.rope_and_store(
            qkv, self._heads, self._qk_norms, self._eps, self._cos_sin, metadata.positions, metadata.slot_mapping, cache
        )  # [tokens, query heads, head width]; the keys and values are now in the cache
        return batch.outside_graph(partial(self._paged_attention, cache=cache, metadata=metadata), q)
