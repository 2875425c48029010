"""Predicts the energy that a step takes above idle, on all of a replica's GPUs, from its shape. No torch.

It is a sum of terms. Each starts from the model's sizes and rough figures for an H200, and is then scaled by what the
GPUs' counters say: the term that made up most of a prediction takes most of the blame for its error.
"""

from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.models.cost import ModelCost

_JOULES_PER_BYTE = 100e-12
_JOULES_PER_OPERATION = 1.2e-12
_JOULES_PER_LAYER = 0.015  # on each rank, of kernels too small to fill the GPU
_OPERATIONS_PER_PAIR = 384  # of a query and a key, in one head
_LEARNING_RATE = 0.7
_LARGEST_CORRECTION = 3.0
_LARGEST_SCALE = 50.0


class Terms(NamedTuple):
    layers: float = 0.0
    weights: float = 0.0
    rows: float = 0.0
    pairs: float = 0.0
    cache: float = 0.0

    def plus(self, other: "Terms") -> "Terms":
        return Terms(*(own + others for own, others in zip(self, other, strict=True)))


class EnergyModel:
    def __init__(self, config: ModelConfig, ranks: int, cache_bytes_per_token: float) -> None:
        """`cache_bytes_per_token` is one rank's."""
        layers, self._work = config.num_hidden_layers, ModelCost(config)
        self._first = self._rates = Terms(
            layers * ranks * _JOULES_PER_LAYER,
            self._work.weight_bytes * _JOULES_PER_BYTE,
            self._work.flops_per_token * _JOULES_PER_OPERATION,
            layers * config.num_attention_heads * _OPERATIONS_PER_PAIR * _JOULES_PER_OPERATION,
            ranks * cache_bytes_per_token * _JOULES_PER_BYTE,
        )

    def predict(self, step: SchedulerOutput) -> tuple[Terms, list[float]]:
        """Joules by term, and the same total by sequence."""
        rates, rows = self._rates, sum(step.query_lens)
        weights = rates.weights * self._work.share_read(rows)
        per_row, per_pair, per_token = rates.rows + (rates.layers + weights) / rows, rates.pairs, rates.cache
        by_sequence = [
            count * (per_row + per_pair * (length - count / 2)) + per_token * length
            for count, length in zip(step.query_lens, step.lengths, strict=True)
        ]
        cache = per_token * sum(step.lengths)
        pairs = max(0.0, sum(by_sequence) - rows * per_row - cache)
        return Terms(rates.layers, weights, rates.rows * rows, pairs, cache), by_sequence

    def token_joules(self, context_tokens: int) -> float:
        """Of one more row in a long chunk."""
        return self._rates.rows + self._rates.pairs * context_tokens

    def learn(self, predicted: Terms, measured_joules: float) -> None:
        total = sum(predicted)
        ratio = _within(measured_joules / total, 1, _LARGEST_CORRECTION)
        largest = max(predicted)
        self._rates = Terms(
            *(
                _within(rate * ratio ** (_LEARNING_RATE * joules / largest), first, _LARGEST_SCALE)
                for rate, first, joules in zip(self._rates, self._first, predicted, strict=True)
            )
        )


def _within(value: float, middle: float, factor: float) -> float:
    return min(max(value, middle / factor), middle * factor)
