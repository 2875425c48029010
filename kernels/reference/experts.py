"""Routed experts, one at a time."""

import torch
from torch import Tensor

from glm_ray.kernels.operands import Rows, Weight
from glm_ray.kernels.reference.gemm import linear, swiglu
from glm_ray.kernels.reference.quantise import quantise


def _of_expert(weight: Weight, expert: int) -> Weight:
    return Weight(weight.values[expert], None if weight.scale is None else weight.scale[expert])


def routed_experts(
    x: Rows,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    shared: Tensor,
    limit: float | None = None,
) -> Tensor:
    """`shared` [rows, hidden] plus the weighted outputs of each row's experts."""
    outputs = shared.new_empty((*expert_ids.shape, shared.shape[1]))
    for expert in expert_ids.unique().tolist():
        rows, choices = torch.where(expert_ids == expert)
        chosen = Rows(x.values[rows], None if x.scale is None else x.scale[rows])
        hidden = quantise(swiglu(chosen, _of_expert(gate_up, expert), shared.dtype, limit), down.input_group)
        outputs[rows, choices] = linear(hidden, _of_expert(down, expert), shared.dtype)
    return (shared + (outputs * weights[..., None]).sum(1)).to(shared.dtype)
