"""Dynamic FP8 quantisation of activations, and the way back for activations and weights."""

from torch import Tensor

from glm_ray.kernels.interface import FP8, FP8_MAX, SMALLEST_PEAK, Activations


def quantise(x: Tensor, group: int | None) -> Activations:
    if group is None:
        return Activations(x)
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp(min=SMALLEST_PEAK) / FP8_MAX
    return Activations((groups / scale[..., None]).flatten(-2).to(FP8), scale)


def dequantise(values: Tensor, scale: Tensor | None) -> Tensor:
    """The float32 matrix that `values` and their grid of scales stand for."""
    if scale is None:
        return values.float()
    blocks = values.float().unflatten(1, (scale.shape[1], -1)).unflatten(0, (scale.shape[0], -1))
    return (blocks * scale[:, None, :, None]).reshape(values.shape)
