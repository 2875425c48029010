"""A one-shot all-reduce through shared memory. It relies on stores being seen in their order, as they are on x86."""

import time

import torch
from torch import Tensor

from glm_ray.kernels.interface import Inboxes, Rows
from glm_ray.kernels.reference.norm import add_rms_norm


def sum_ranks(part: Tensor, inboxes: Inboxes) -> Tensor:
    """Replace `part` [rows, hidden] by the sum of every rank's, taken in float32 and in the ranks' order."""
    rank, rows, patience = inboxes.rank, len(part), inboxes.patience
    own_counts = inboxes.counts[rank][:rows]
    count = own_counts[:, rank] + 1
    places = torch.arange(rows, device=part.device), count & 1
    for parts in inboxes.parts:
        parts[:, :, rank][places] = part
    for counts in inboxes.counts:
        counts[:rows, rank] = count
    while patience and (own_counts - count[:, None]).min() < 0:
        patience -= patience > 0
        time.sleep(0)
    first, *others = inboxes.parts[rank][places].float().unbind(1)
    return part.copy_(sum(others, first))


def sum_add_rms_norm(
    residual: Tensor, part: Tensor, weight: Tensor, eps: float, group: int | None, inboxes: Inboxes
) -> tuple[Tensor, Rows]:
    return add_rms_norm(residual, sum_ranks(part, inboxes), weight, eps, group)
