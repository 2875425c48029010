"""Turns each token's patches into one embedding of the text model's width."""

from torch import Tensor
from torch.nn import functional

from glm_ray.config.vision import TOWER_ROOT, VisionConfig
from glm_ray.models.interface import BuildContext
from glm_ray.models.vision.layers import Mlp, Projection

_LAYER_NORM_EPS = 1e-5  # no config sets it


class Merger:
    """Ranks divide only the MLP. Dividing the two GEMMs before it would cost about as much in sums as it saves."""

    def __init__(self, context: BuildContext, config: VisionConfig) -> None:
        self._ops, self._eps, self._patches_per_token = context.ops, config.rms_norm_eps, config.patches_per_token
        loader, prefix = context.loader, f"{TOWER_ROOT}.merger"
        hidden, out, merge = config.hidden_size, config.out_hidden_size, config.spatial_merge_size
        self._norm = loader.vector(f"{TOWER_ROOT}.post_layernorm.weight", hidden)
        convolution = loader.float32(f"{TOWER_ROOT}.downsample.weight", (out, hidden, merge, merge))
        by_patch = convolution.to(context.dtype).permute(0, 2, 3, 1).flatten(1)
        self._downsample = Projection(by_patch, loader.vector(f"{TOWER_ROOT}.downsample.bias", out))
        self._projection = Projection(loader.dequantised(f"{prefix}.proj.weight", (out, out)))
        self._layer_norm = [loader.vector(f"{prefix}.post_projection_norm.{name}", out) for name in ("weight", "bias")]
        self._mlp = Mlp(context, prefix, out, config.projection_intermediate_size, config.swiglu_limit, has_bias=False)

    def __call__(self, hidden: Tensor) -> Tensor:
        x = self._ops.add_rms_norm(hidden, None, self._norm, self._eps, None)[0]
        x = self._projection(self._downsample(x.view(-1, self._patches_per_token * x.shape[1])))
        weight, bias = self._layer_norm
        x = functional.gelu(functional.layer_norm(x, weight.shape, weight, bias, _LAYER_NORM_EPS))
        return self._mlp(x)
