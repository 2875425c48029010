"""Dense GEMMs, in float32 on dequantised operands."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.interface import Activations, Weight
from glm_ray.kernels.reference.packed import dequantise_packed
from glm_ray.kernels.reference.quantise import dequantise


def _gemm(x: Activations, weight: Weight) -> Tensor:
    matrix = dequantise_packed(weight) if weight.code else dequantise(weight.values, weight.scale)
    return functional.linear(dequantise(*x), matrix)


def linear(x: Activations, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    result = _gemm(x, weight)
    return (result if bias is None else result + bias).to(dtype)


def swiglu(x: Activations, gate_up: Weight, dtype: torch.dtype, limit: float | None = None) -> Tensor:
    gate, up = _gemm(x, gate_up).chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (functional.silu(gate) * up).to(dtype)


def linear_plain(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T)


def batched_gemm(x: Tensor, weights: Tensor, out: Tensor) -> None:
    torch.bmm(x, weights, out=out)


def linear_float32(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mm(x.float(), weight.float().T, out=out)
