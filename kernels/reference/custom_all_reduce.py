"""A one-shot all-reduce through shared memory. It relies on stores being seen in their order, as they are on x86."""

import time

import torch
from torch import Tensor

from glm_ray.kernels.interface import Activations, AllReduceBuffers
from glm_ray.kernels.reference.norm import add_rms_norm


def one_shot_all_reduce(part: Tensor, buffers: AllReduceBuffers) -> Tensor:
    rank, tokens, patience = buffers.rank, len(part), buffers.patience
    local_counts = buffers.counts[rank][:tokens]
    count = local_counts[:, rank] + 1
    current_half = torch.arange(tokens, device=part.device), count & 1
    for parts in buffers.parts:
        parts[:, :, rank][current_half] = part
    for counts in buffers.counts:
        counts[:tokens, rank] = count
    while patience and (local_counts - count[:, None]).min() < 0:
        if patience > 0:
            patience -= 1
        time.sleep(0)
    first, *others = buffers.parts[rank][current_half].float().unbind(1)
    return part.copy_(sum(others, first))


def all_reduce_add_rms_norm(
    residual: Tensor, part: Tensor, weight: Tensor, eps: float, group: int | None, buffers: AllReduceBuffers
) -> tuple[Tensor, Activations]:
    return add_rms_norm(residual, one_shot_all_reduce(part, buffers), weight, eps, group)
