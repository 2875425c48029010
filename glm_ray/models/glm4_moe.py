"""GLM-4.5, 4.5-Air, 4.6 and 4.7: GQA in every layer."""

from glm_ray.config.model_config import GqaConfig
from glm_ray.kernels.interface import Heads, HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.attention.gqa import GqaAttention
from glm_ray.models.layers.residual import PlainResidual
from glm_ray.models.layers.rope import cos_sin_table


class Glm4Moe(Decoder):
    def __init__(self, context: BuildContext[GqaConfig]) -> None:
        config = context.config
        query_heads, kv_heads = context.group.share_heads(config.num_attention_heads, config.num_key_value_heads)
        heads = Heads(query_heads.size, kv_heads.size, config.head_dim)
        self._paged_attention = context.ops.PagedAttention(heads, context.dtype, context.kv_dtype, context.device)
        cos_sin = cos_sin_table(config).to(context.device)

        def load_attention(prefix: str, layer: int) -> GqaAttention:
            return GqaAttention(context, prefix, heads, self._paged_attention, cos_sin)

        super().__init__(context, load_attention, PlainResidual())

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._paged_attention.plan(host_metadata)
