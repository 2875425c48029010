"""GLM-5.3-Flash's text model: KDA in most layers and DSA in the rest, with mHC as the residual connection."""

from collections.abc import Callable

from torch import Tensor

from glm_ray.config.model_config import HybridConfig
from glm_ray.kernels.interface import HostAttentionMetadata
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.attention.context_parallel import GATHERED_TOKENS, ContextParallel
from glm_ray.models.layers.attention.dsa import DsaAttention
from glm_ray.models.layers.attention.interface import Attention
from glm_ray.models.layers.attention.kda import KdaAttention
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.models.layers.mhc import MhcResidual
from glm_ray.models.layers.recurrent import RecurrentPlan
from glm_ray.models.layers.rope import MlaRope


class Glm5Next(Decoder):
    def __init__(self, context: BuildContext[HybridConfig]) -> None:
        config = context.config
        self._selector = Selector(context)
        self._parallel = ContextParallel(context, GATHERED_TOKENS)
        self._recurrent_plan = RecurrentPlan(context.device, keeps_later=not context.stage.is_last)
        rope = MlaRope(config, context.device)

        def load_attention(prefix: str, layer: int) -> Attention:
            if config.is_dsa(layer):
                return DsaAttention(context, prefix, layer, rope, self._selector, self._parallel, self._recurrent_plan)
            return KdaAttention(context, prefix, layer, self._recurrent_plan)

        has_vision_tower = config.model_type == "glm5_next"
        root = "model.language_model" if has_vision_tower else "model"
        super().__init__(context, load_attention, MhcResidual(config.hc_mult), root)

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._selector.plan(host_metadata)
        self._parallel.plan(host_metadata)
        self._recurrent_plan.update(host_metadata)

    def keep(self, counts: Tensor) -> None:
        self._recurrent_plan.keep(counts)

    def keep_later(self) -> Callable[[Tensor], None]:
        return self._recurrent_plan.take_updates()
