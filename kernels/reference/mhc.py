"""Several residual streams (mHC)."""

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
    """Add the last sublayer's `update` to streams [tokens, n, hidden] in place, by its `gates`.

    Returns the next sublayer's normed input, plain and quantised by `group`, and its own float32 gates [tokens, n + n *
    n]: what each stream gets of the output, then [from, to] what the streams get of each other.
    """
    n = streams.shape[1]
    if update is not None and gates is not None:
        streams.copy_(gates[:, :n, None] * update[:, None] + gates[:, n:].unflatten(1, (n, n)).mT @ streams.float())
    logits = rms_norm(streams.flatten(1), weight.new_ones(()), eps) @ connection.projection.float().T
    read, write, mix = (logits * connection.scale + connection.base).split([n, n, n * n], 1)
    mix = mix.unflatten(1, (n, n)).softmax(2) + connection.eps
    for axis in [1] + [2, 1] * (connection.rounds - 1):
        mix = mix / (mix.sum(axis, keepdim=True) + connection.eps)
    x = ((read.sigmoid() + connection.eps)[..., None] * streams).sum(1).to(streams.dtype)
    return *add_rms_norm(x, None, weight, eps, group), torch.cat([2 * write.sigmoid(), mix.flatten(1)], 1)
