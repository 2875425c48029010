"""The residual connection between sublayers: what any kind provides, and the plain kind. mhc.py has the other."""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from glm_ray.models.interface import ActivationSpec, BuildContext
from glm_ray.models.layers.linear import Normed

Sublayer = Literal["attn", "ffn"]  # as mHC's tensors name them


class RmsNorm:
    """A connection takes the weight into a kernel of its own. Calling the norm applies it alone."""

    def __init__(self, context: BuildContext, name: str) -> None:
        self._ops = context.ops
        self.weight = context.loader.vector(f"{name}.weight", context.config.hidden_size)
        self.eps = context.config.rms_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        normed, _ = self._ops.add_rms_norm(x, None, self.weight, self.eps, None)
        return normed


@dataclass
class Residual:
    """What passes from each sublayer to the next."""

    hidden: Tensor  # [tokens, hidden], or with mHC [tokens, streams, hidden]; updated in place
    output: Tensor | None = None  # [tokens, hidden]: the last sublayer's, summed over the ranks but not added yet
    gates: Tensor | None = None  # [tokens, gates], only with mHC: how that output is to be added

    def take_output(self) -> Tensor | None:
        """Taking it lets its memory go before the next sublayer runs."""
        output, self.output = self.output, None
        return output


class Connection(Protocol):
    def add_norm(self, residual: Residual, input_group: int | None) -> Normed:
        """Add the last sublayer's output to the residual, and return the next one's input."""


class ResidualKind(Protocol):
    def start(self, embeddings: Tensor) -> Residual: ...

    def hand_over(self, residual: Residual) -> list[Tensor]:
        """What crosses a cut between two stages: the first fields of the next one's `Residual`."""

    def activation_specs(self, context: BuildContext) -> list[ActivationSpec]:
        """Of those."""

    def load_connection(
        self, context: BuildContext, layer_prefix: str, sublayer: Sublayer, norm: RmsNorm
    ) -> Connection:
        """The connection before a sublayer."""

    def load_output_connection(self, context: BuildContext, norm: RmsNorm) -> Connection:
        """The connection from the last layer to the output head. Call it after the layers have loaded."""


class PlainResidual:
    """x + sublayer(norm(x))"""

    def start(self, embeddings: Tensor) -> Residual:
        return Residual(embeddings)

    def hand_over(self, residual: Residual) -> list[Tensor]:
        output = residual.take_output()
        assert output is not None
        return [residual.hidden.add_(output)]

    def activation_specs(self, context: BuildContext) -> list[ActivationSpec]:
        return [ActivationSpec((context.config.hidden_size,), context.dtype)]

    def load_connection(
        self, context: BuildContext, layer_prefix: str, sublayer: Sublayer, norm: RmsNorm
    ) -> Connection:
        return _PlainConnection(context, norm)

    def load_output_connection(self, context: BuildContext, norm: RmsNorm) -> Connection:
        return _PlainConnection(context, norm)


class _PlainConnection:
    def __init__(self, context: BuildContext, norm: RmsNorm) -> None:
        self._ops = context.ops
        self._norm = norm

    def add_norm(self, residual: Residual, input_group: int | None) -> Normed:
        norm, output = self._norm, residual.take_output()
        return Normed(*self._ops.add_rms_norm(residual.hidden, output, norm.weight, norm.eps, input_group))
