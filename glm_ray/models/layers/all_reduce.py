"""The all-reduce of hidden states, where no norm's kernel can take it in."""

from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import KernelBackend


def all_reduce(partial: Tensor, group: Group, ops: KernelBackend) -> Tensor:
    """The sum of every rank's `partial` [tokens, hidden], by the custom all-reduce if it takes so many tokens."""
    if buffers := group.all_reduce_buffers_for(partial):
        return ops.one_shot_all_reduce(partial, buffers)
    return group.all_reduce(partial)
