"""Routed experts, one at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from glm_ray.kernels.interface import Activations, Weight
from glm_ray.kernels.reference.gemm import linear, swiglu
from glm_ray.kernels.reference.quantise import quantise


def _of_expert(weight: Weight, expert: int) -> Weight:
    parts = (weight.scale, weight.zeros, weight.outer_scale)
    scale, zeros, outer_scale = (None if part is None else part[expert] for part in parts)
    return replace(weight, values=weight.values[expert], scale=scale, zeros=zeros, outer_scale=outer_scale)


def routed_experts(
    x: Activations,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    dtype: torch.dtype,
    shared: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    outputs = weights.new_empty((*expert_ids.shape, x.values.shape[1]), dtype=dtype)
    for expert in expert_ids.unique().tolist():
        tokens, choices = torch.where(expert_ids == expert)
        chosen = Activations(x.values[tokens], None if x.scale is None else x.scale[tokens])
        hidden = quantise(swiglu(chosen, _of_expert(gate_up, expert), dtype, limit), down.input_group)
        outputs[tokens, choices] = linear(hidden, _of_expert(down, expert), dtype)
    total = (outputs * weights[..., None]).sum(1)
    return (total if shared is None else shared + total).to(dtype)
