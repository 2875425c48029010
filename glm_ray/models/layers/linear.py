"""A linear layer in any weight format."""

from typing import NamedTuple

from torch import Tensor

from glm_ray.kernels.interface import Activations
from glm_ray.models.interface import BuildContext
from glm_ray.models.quantization.interface import Matrix


class Normed(NamedTuple):
    """A norm's output [tokens, width]. The norm's kernel also quantises it, which saves the next GEMM a launch."""

    plain: Tensor
    quantised: Activations  # by the `input_group` that the norm was given; the same as `plain` if that was None


class Linear:
    def __init__(self, context: BuildContext, matrix: Matrix, bias: Tensor | None = None) -> None:
        self._ops = context.ops
        self._dtype = context.dtype
        self._format, self._weight = matrix
        self._bias = bias
        self.input_group = matrix.weight.input_group  # how a norm before this layer must quantise its output

    def quantise_input(self, x: Tensor) -> Activations:
        return self._format.quantise_input(self._ops, x, self._weight)

    def __call__(self, x: Activations) -> Tensor:
        """From [tokens, in] to [tokens, out]."""
        return self._format.linear(self._ops, x, self._weight, self._dtype, self._bias)
