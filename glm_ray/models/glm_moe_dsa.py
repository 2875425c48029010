"""GLM-5 to 5.3: DSA in every layer."""

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.attention.context_parallel import GATHERED_TOKENS, ContextParallel
from glm_ray.models.layers.attention.dsa import DsaAttention
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.models.layers.residual import PlainResidual
from glm_ray.models.layers.rope import MlaRope


class GlmMoeDsa(Decoder):
    def __init__(self, context: BuildContext[DsaConfig]) -> None:
        self._selector = Selector(context)
        self._parallel = ContextParallel(context, GATHERED_TOKENS)
        rope = MlaRope(context.config, context.device)

        def load_attention(prefix: str, layer: int) -> DsaAttention:
            return DsaAttention(context, prefix, layer, rope, self._selector, self._parallel)

        super().__init__(context, load_attention, PlainResidual())

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._selector.plan(host_metadata)
        self._parallel.plan(host_metadata)
