"""One layer of the decoder: attention and an MLP, each behind a residual connection."""

from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.interface import CrossLayerState, LoadAttention
from glm_ray.models.layers.mlp import DenseMlp, load_swiglu
from glm_ray.models.layers.moe import MixtureOfExperts
from glm_ray.models.layers.residual import Residual, ResidualKind, RmsNorm


class DecoderLayer:
    """Ranks divide the heads and the neurons, so each sublayer ends in a partial sum that needs an all-reduce.

    That all-reduce, the residual addition and the next sublayer's norm can be one kernel. So they are one call, at the
    start of the next sublayer, and a layer leaves its MLP's output in `residual` for the next layer to add.
    """

    def __init__(
        self, context: BuildContext, root: str, layer: int, load_attention: LoadAttention, residual_kind: ResidualKind
    ) -> None:
        prefix = f"{root}.layers.{layer}"
        attention_norm = RmsNorm(context, f"{prefix}.input_layernorm")
        self._before_attention = residual_kind.load_connection(context, prefix, "attn", attention_norm)
        self.attention = load_attention(f"{prefix}.self_attn", layer)
        mlp_norm = RmsNorm(context, f"{prefix}.post_attention_layernorm")
        self._before_mlp = residual_kind.load_connection(context, prefix, "ffn", mlp_norm)
        self.mlp = _load_mlp(context, f"{prefix}.mlp", layer)

    def __call__(self, residual: Residual, batch: Batch, cross_layer: CrossLayerState) -> None:
        attention_input = self._before_attention.all_reduce_add_norm(residual, self.attention.input_group)
        residual.partial_output = self.attention(attention_input, batch, cross_layer)  # [tokens, hidden]
        mlp_input = self._before_mlp.all_reduce_add_norm(residual, self.mlp.input_group)
        residual.partial_output = self.mlp(mlp_input)  # [tokens, hidden]


def _load_mlp(context: BuildContext, prefix: str, layer: int) -> DenseMlp | MixtureOfExperts:
    if context.config.is_dense(layer):
        return DenseMlp(context, load_swiglu(context, prefix, context.config.intermediate_size))
    return MixtureOfExperts(context, prefix)
