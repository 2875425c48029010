"""One layer of the decoder: attention and an MLP, each behind a residual connection."""

from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.interface import CrossLayerState, LoadAttention
from glm_ray.models.layers.mlp import DenseMlp, load_swiglu
from glm_ray.models.layers.moe import MixtureOfExperts
from glm_ray.models.layers.residual import Residual, ResidualKind, RmsNorm


class DecoderLayer:
    """Ranks divide the heads and the neurons, so each sublayer ends in a partial sum that needs an all-reduce.

    The residual addition and the next sublayer's norm are one kernel, at the start of that sublayer. So a layer leaves
    its MLP's output in `residual` for the next layer to add.
    """

    def __init__(
        self, context: BuildContext, root: str, layer: int, load_attention: LoadAttention, residual_kind: ResidualKind
    ) -> None:
        prefix = f"{root}.layers.{layer}"
        self._group = context.group
        attention_norm = RmsNorm(context, f"{prefix}.input_layernorm")
        self.before_attention = residual_kind.load_connection(context, prefix, "attn", attention_norm)
        self.attention = load_attention(f"{prefix}.self_attn", layer)
        mlp_norm = RmsNorm(context, f"{prefix}.post_attention_layernorm")
        self.before_mlp = residual_kind.load_connection(context, prefix, "ffn", mlp_norm)
        self.mlp = _load_mlp(context, f"{prefix}.mlp", layer)

    def __call__(self, residual: Residual, batch: Batch, cross_layer: CrossLayerState) -> None:
        attention_input = self.before_attention.add_norm(residual, self.attention.input_group)
        residual.output = self._group.all_reduce(self.attention(attention_input, batch, cross_layer))
        mlp_input = self.before_mlp.add_norm(residual, self.mlp.input_group)
        residual.output = self._group.all_reduce(self.mlp(mlp_input))


def _load_mlp(context: BuildContext, prefix: str, layer: int) -> DenseMlp | MixtureOfExperts:
    if context.config.is_dense(layer):
        return DenseMlp(context, load_swiglu(context, prefix, context.config.intermediate_size))
    return MixtureOfExperts(context, prefix)
