"""The SwiGLU MLP: down(silu(gate x) * up x). Ranks divide the neurons, so the output is a partial sum."""

from typing import NamedTuple

from torch import Tensor

from glm_ray.kernels.interface import Activations
from glm_ray.models.interface import BuildContext
from glm_ray.models.layers.halves import Gathered
from glm_ray.models.layers.linear import Linear, Normed
from glm_ray.models.quantization.interface import Matrix


class SwigluMatrices(NamedTuple):
    gate_up: Matrix  # [2 * local neurons, hidden]: the gate's rows, then the up projection's
    down: Matrix  # [hidden, local neurons]


def load_swiglu(context: BuildContext, prefix: str, num_neurons: int) -> SwigluMatrices:
    loader, hidden_size = context.loader, context.config.hidden_size
    neurons = context.group.share(num_neurons, alignment=loader.neuron_alignment)
    gate = loader.matrix(f"{prefix}.gate_proj.weight", (num_neurons, hidden_size), rows=neurons)
    up = loader.matrix(f"{prefix}.up_proj.weight", (num_neurons, hidden_size), rows=neurons)
    down = loader.matrix(f"{prefix}.down_proj.weight", (hidden_size, num_neurons), columns=neurons)
    return SwigluMatrices(loader.concatenate([gate, up]), down)


class DenseMlp:
    def __init__(self, context: BuildContext, matrices: SwigluMatrices) -> None:
        self._ops = context.ops
        self._dtype = context.dtype
        self._limit = context.config.swiglu_limit
        self._gate_up = matrices.gate_up.weight
        self._down = Linear(context, matrices.down)
        self.input_group = self._gate_up.input_group

    def __call__(self, x: Normed) -> Tensor:
        return self.apply(x.quantised)

    def prepare_share(self, x: Normed) -> Gathered:
        return x.quantised

    def apply(self, inputs: Gathered) -> Tensor:
        neurons = self._ops.swiglu(Activations(*inputs), self._gate_up, self._dtype, self._limit)
        return self._down(self._down.quantise_input(neurons))  # from [tokens, local neurons] to [tokens, hidden]
