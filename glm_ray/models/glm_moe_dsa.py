"""GLM-5 to 5.3: sparse latent attention in every layer."""

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import Parts
from glm_ray.models.layers.attention.dsa import DsaAttention, Selector
from glm_ray.models.layers.attention.mla import Rope


class GlmMoeDsa(Decoder):
    def __init__(self, parts: Parts[DsaConfig]) -> None:
        self._selector, rope = Selector(parts), Rope(parts)
        super().__init__(parts, lambda prefix, layer: DsaAttention(parts, prefix, layer, rope, self._selector))

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._selector.plan(host_metadata)
