"""GLM-4.7-Flash: MLA over the whole context in every layer."""

from glm_ray.config.model_config import MlaConfig
from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.attention.dense_mla import DenseMlaAttention, DenseMlaPlan
from glm_ray.models.layers.residual import PlainResidual
from glm_ray.models.layers.rope import MlaRope


class Glm4MoeLite(Decoder):
    def __init__(self, context: BuildContext[MlaConfig]) -> None:
        self._plan = DenseMlaPlan(context)
        rope = MlaRope(context.config, context.device)

        def load_attention(prefix: str, layer: int) -> DenseMlaAttention:
            return DenseMlaAttention(context, prefix, layer, rope, self._plan)

        super().__init__(context, load_attention, PlainResidual())

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._plan.update(host_metadata)
