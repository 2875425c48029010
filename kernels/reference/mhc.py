"""mHC (manifold-constrained hyper-connections), which has several residual streams in place of one."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Activations, MhcWeights
from glm_ray.kernels.reference.norm import add_rms_norm, rms_norm


def mhc_mix(
    streams: Tensor,
    update: Tensor | None,
    gates: Tensor | None,
    connection: MhcWeights,
    weight: Tensor,
    eps: float,
    group: int | None,
) -> tuple[Tensor, Activations, Tensor]:
    n = streams.shape[1]
    if update is not None and gates is not None:
        streams.copy_(gates[:, :n, None] * update[:, None] + gates[:, n:].unflatten(1, (n, n)).mT @ streams.float())
    logits = rms_norm(streams.flatten(1), weight.new_ones(()), eps) @ connection.projection.float().T
    read, write, mix = (logits * connection.scale + connection.base).split([n, n, n * n], 1)
    mix = mix.unflatten(1, (n, n)).softmax(2) + connection.eps
    mix = mix / (mix.sum(1, keepdim=True) + connection.eps)
    for _ in range(connection.rounds - 1):  # Sinkhorn's iteration, towards rows and columns that all sum to 1
        mix = mix / (mix.sum(2, keepdim=True) + connection.eps)
        mix = mix / (mix.sum(1, keepdim=True) + connection.eps)
    x = ((read.sigmoid() + connection.eps)[..., None] * streams).sum(1).to(streams.dtype)
    return *add_rms_norm(x, None, weight, eps, group), torch.cat([2 * write.sigmoid(), mix.flatten(1)], 1)
