"""Times two ways to divide GLM-5.2's experts over eight ranks, in block FP8: python -m benchmarks.expert_layouts

With slices, a rank has an eighth of every expert's neurons, so all ranks have the same work. With whole experts it has
32 of the 256, and a step waits for the rank with the most work. That rank is given only its own routes, each as a token
with one expert, and then runs its slice of the shared expert. Picking those routes and adding up a token's are not
timed, which favours whole experts a little.

Each call in a graph stands for another layer: it has other popular experts, and L2 holds none of its weights.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import mean, median
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import microseconds
from glm_ray.kernels.interface import Activations, Weight
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.operands import DTYPE, normal, random_weight

_RANKS, _EXPERTS, _TOP_K, _HIDDEN, _NEURONS = 8, 256, 8, 6144, 2048
_EXPERTS_PER_RANK = _EXPERTS // _RANKS
_TOKENS = (1, 16, 64, 256, 1024, 16384)
_ROUTINGS = {"uniform": 0.0, "Zipf 0.5": 0.5, "Zipf 1": 1.0}  # the nth most popular expert has weight n to minus this
_NUM_LAYERS = 4  # of weights


class _Mlp(NamedTuple):
    gate_up: Weight
    down: Weight


class _Layer(NamedTuple):
    slices: _Mlp  # the last is the shared expert's
    whole: _Mlp
    shared: _Mlp


class Row(NamedTuple):
    title: str
    imbalance: float  # the busiest rank's routes, over the mean of all ranks
    slices: list[Callable[[], object]]
    whole: list[Callable[[], object]]
    whole_without_shared: list[Callable[[], object]]


def _mlp(neurons: int, *count: int) -> _Mlp:
    return _Mlp(random_weight("block", *count, 2 * neurons, _HIDDEN), random_weight("block", *count, _HIDDEN, neurons))


def _draw_routes(tokens: int, exponent: float) -> Tensor:
    """[tokens, top_k]. Popular experts lie on ranks at random."""
    return ((1.0 + torch.randperm(_EXPERTS)) ** -exponent).expand(tokens, -1).multinomial(_TOP_K).int()


def busiest_rank(expert_ids: Tensor) -> int:
    """A few tokens cost as much as the experts that they read, and many as much as their tiles of 128 routes."""
    tiles = (expert_ids.flatten().bincount(minlength=_EXPERTS) / 128).ceil()
    routes = (expert_ids.flatten() // _EXPERTS_PER_RANK).bincount(minlength=_RANKS)
    return int((tiles.view(_RANKS, -1).sum(1) + routes / (expert_ids.numel() + 1)).argmax())


def _routed(x: Activations, expert_ids: Tensor, mlp: _Mlp) -> Callable[[], object]:
    return partial(gpu.routed_experts, x, expert_ids, torch.rand(expert_ids.shape), *mlp, DTYPE)


def _with_shared(routed: Callable[[], object], x: Activations, shared: _Mlp) -> None:
    gpu.linear(gpu.quantise(gpu.swiglu(x, shared.gate_up, DTYPE), shared.down.input_group), shared.down, DTYPE)
    routed()


def _row(layers: list[_Layer], tokens: int, routing: str) -> Row:
    x, imbalances = gpu.quantise(normal(tokens, _HIDDEN), 128), []
    slices, whole, whole_without_shared = [], list[Callable[[], object]](), []
    for layer, _ in zip(cycle(layers), range(32 if tokens <= 1024 else 8)):
        expert_ids = _draw_routes(tokens, _ROUTINGS[routing])
        slices.append(_routed(x, torch.cat([expert_ids, expert_ids.new_full((tokens, 1), _EXPERTS)], 1), layer.slices))
        is_local = expert_ids // _EXPERTS_PER_RANK == busiest_rank(expert_ids)
        local_ids = (expert_ids[is_local] % _EXPERTS_PER_RANK)[:, None]
        local_x = gpu.quantise(normal(len(local_ids), _HIDDEN), 128)
        whole_without_shared.append(routed := _routed(local_x, local_ids, layer.whole))
        whole.append(partial(_with_shared, routed, x, layer.shared))
        imbalances.append(len(local_ids) * _RANKS / expert_ids.numel())
    for call in slices + whole:  # ranks with other numbers of routes take other kernels, which no capture may compile
        call()
    return Row(f"{tokens:,} | {routing}", mean(imbalances), slices, whole, whole_without_shared)


def rows() -> list[Row]:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    width = _NEURONS // _RANKS
    layers = [
        _Layer(_mlp(width, _EXPERTS + 1), _mlp(_NEURONS, _EXPERTS_PER_RANK), _mlp(width)) for _ in range(_NUM_LAYERS)
    ]
    return [_row(layers, tokens, routing) for tokens in _TOKENS for routing in _ROUTINGS]


def print_table(rows: list[Row]) -> None:
    print(f"{torch.cuda.get_device_name()}, µs a layer\n")
    print("| tokens | routing | imbalance | slices | whole | of that, routed | whole / slices |\n" + "|---" * 7 + "|")
    for title, imbalance, *layouts in rows:
        slices, whole, routed = (median(microseconds(calls)) for calls in layouts)
        times = f"{slices:,.1f} | {whole:,.1f} | {routed:,.1f}"
        print(f"| {title} | {imbalance:.2f} | {times} | {whole / slices:.2f} |", flush=True)


if __name__ == "__main__":
    print_table(rows())
