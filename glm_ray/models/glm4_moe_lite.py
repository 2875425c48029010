"""GLM-4.7-Flash: MLA over the whole context in every layer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.dense_mla import DenseMlaAttention, DenseMlaPlan
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.halves import Half, split_in_halves
from glm_ray.models.layers.residual import PlainResidual
from glm_ray.models.layers.rope import MlaRope


class _Attention(DenseMlaAttention):
    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        queries = []
        for half in halves:
            query_latent, cache = self._store(half.receive()[0], half.tokens, batch, cross_layer)
            queries.append(self._make_queries(query_latent, cross_layer.cos_sin_of(half.tokens)))
        return split_in_halves(self._attend(cache, batch.metadata, torch.cat(queries)), halves)


class Glm4MoeLite(Decoder):
    def __init__(self, context: BuildContext[MlaConfig]) -> None:
        self._plan = DenseMlaPlan(context)
        rope = MlaRope(context.config, context.device)

        def load_attention(prefix: str, layer: int) -> _Attention:
            return _Attention(context, prefix, layer, rope, self._plan)

        super().__init__(context, load_attention, PlainResidual())

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._plan.update(host_metadata)
