"""The vision tower's linear layers and its MLP. All are held in the model's dtype, whatever the checkpoint's format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.distributed.group import Share
from glm_ray.models.interface import BuildContext

_NEURON_ALIGNMENT = 32


class Projection(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)  # cuBLAS adds the bias as it writes the result


def load_rows(
    context: BuildContext, shape: tuple[int, int], parts: Sequence[tuple[str, Share]], has_bias: bool = True
) -> Projection:
    """Some rows of each of the named modules, one after another, for one GEMM."""
    loader = context.loader
    weight = torch.cat([loader.dequantised(f"{name}.weight", shape, rows) for name, rows in parts])
    if not has_bias:
        return Projection(weight)
    return Projection(weight, torch.cat([loader.vector(f"{name}.bias", shape[0], rows) for name, rows in parts]))


def load_columns(
    context: BuildContext, name: str, shape: tuple[int, int], columns: Share, has_bias: bool = True
) -> Projection:
    """Its output is a partial sum, to which only the first rank adds the bias."""
    weight = context.loader.dequantised(f"{name}.weight", shape, columns=columns)
    adds_bias = has_bias and context.group.rank == 0
    return Projection(weight, context.loader.vector(f"{name}.bias", shape[0]) if adds_bias else None)


class Mlp:
    """A clamped SwiGLU. Ranks divide the neurons, and each gets the whole output."""

    def __init__(
        self, context: BuildContext, prefix: str, width: int, num_neurons: int, limit: float, has_bias: bool
    ) -> None:
        self._ops, self._group, self._limit = context.ops, context.group, limit
        neurons = context.group.share(num_neurons, _NEURON_ALIGNMENT)
        gate_and_up = [(f"{prefix}.gate_proj", neurons), (f"{prefix}.up_proj", neurons)]
        self._gate_up = load_rows(context, (num_neurons, width), gate_and_up, has_bias)
        self._down = load_columns(context, f"{prefix}.down_proj", (width, num_neurons), neurons, has_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self._down(self._ops.clamped_swiglu(self._gate_up(x), self._limit)))
