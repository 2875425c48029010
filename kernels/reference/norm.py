"""Residual addition, RMS norm and quantisation."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Activations
from glm_ray.kernels.reference.quantise import quantise


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, group: int | None
) -> tuple[Tensor, Activations]:
    if update is not None:
        residual += update
    normed = rms_norm(residual, weight, eps).to(residual.dtype)
    return normed, quantise(normed, group)
