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
        self._weight = matrix.weight
        self._bias = bias
        self.input_group = matrix.weight.input_group  # how a norm before this layer must quantise its output

    def quantise_input(self, x: Tensor) -> Activations:
        return self._ops.quantise(x, self.input_group)

    def __call__(self, x: Activations) -> Tensor:
        """From [tokens, in] to [tokens, out]."""
        return self._ops.linear(x, self._weight, self._dtype, self._bias)


class PlainInputLinear(Linear):
    """For a matrix that the official releases leave unquantised, and so an input that no norm has quantised."""

    def apply(self, x: Tensor) -> Tensor:
        if self._weight.scale is None:
            return self._ops.linear_plain(x, self._weight.values)
        return self(self.quantise_input(x))
