"""Predicts the energy that a step takes above idle, on all of a replica's GPUs, from its shape. No torch.

It is a sum of terms. Each starts from the model's sizes and rough figures for an H200, and is then scaled by what the
GPUs' counters say: the term that made up most of a prediction takes most of the blame for its error.
"""

from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.models.cost import FLOPS_PER_PAIR, ModelCost

_JOULES_PER_BYTE = 100e-12
_JOULES_PER_FLOP = 1.2e-12
_JOULES_PER_LAYER = 0.015  # on each rank, of kernels too small to fill the GPU
_LEARNING_RATE = 0.7
_MAX_CORRECTION = 3.0  # the factor by which one measurement counts as off, at most
_MAX_DRIFT = 50.0  # the factor by which a rate may come to differ from its first estimate


class Terms(NamedTuple):
    """Joules by their cause, either of a step or for one unit of each cause."""

    layers: float = 0.0  # passing through them at all
    weights: float = 0.0  # reading all of them
    tokens: float = 0.0  # the GEMMs of a token
    pairs: float = 0.0  # attention between a query and a key
    cache: float = 0.0  # reading a token of context

    def plus(self, other: "Terms") -> "Terms":
        return Terms(*(left + right for left, right in zip(self, other, strict=True)))


class Prediction(NamedTuple):
    """The same total, divided in two ways. Only the first has the vision tower's part."""

    terms: Terms
    joules_by_sequence: list[float]


class EnergyModel:
    def __init__(self, config: ModelConfig, ranks: int, cache_bytes_per_token: float) -> None:
        """`cache_bytes_per_token` is one rank's."""
        num_layers, self._cost = config.num_hidden_layers, ModelCost(config)
        self._first_rates = self._rates = Terms(
            layers=num_layers * ranks * _JOULES_PER_LAYER,
            weights=self._cost.weight_bytes * _JOULES_PER_BYTE,
            tokens=self._cost.flops_per_token * _JOULES_PER_FLOP,
            pairs=num_layers * config.num_attention_heads * FLOPS_PER_PAIR * _JOULES_PER_FLOP,
            cache=ranks * cache_bytes_per_token * _JOULES_PER_BYTE,
        )

    def predict(self, step: SchedulerOutput) -> Prediction:
        rates, num_tokens = self._rates, sum(step.query_lens)
        weights_joules = rates.weights * self._cost.share_read(num_tokens)
        # The step's tokens share its fixed costs equally.
        per_token = rates.tokens + (rates.layers + weights_joules) / num_tokens
        per_pair, per_context_token = rates.pairs, rates.cache
        # On average a chunk's token attends to the context and to half of the chunk.
        by_sequence = [
            query_len * (per_token + per_pair * (length - query_len / 2)) + per_context_token * length
            for query_len, length in zip(step.query_lens, step.lengths, strict=True)
        ]
        cache_joules = per_context_token * sum(step.lengths)
        pairs_joules = max(0.0, sum(by_sequence) - num_tokens * per_token - cache_joules)
        terms = Terms(
            rates.layers, weights_joules, rates.tokens * (num_tokens + step.encoder_tokens), pairs_joules, cache_joules
        )
        return Prediction(terms, by_sequence)

    def token_joules(self, context_tokens: int) -> float:
        """Of one more token in a long chunk."""
        return self._rates.tokens + self._rates.pairs * context_tokens

    def learn(self, predicted: Terms, measured_joules: float) -> None:
        ratio = _within_factor(measured_joules / sum(predicted), 1, _MAX_CORRECTION)
        largest_term, rates = max(predicted), []
        for rate, first_rate, term in zip(self._rates, self._first_rates, predicted, strict=True):
            corrected = rate * ratio ** (_LEARNING_RATE * term / largest_term)
            rates.append(_within_factor(corrected, first_rate, _MAX_DRIFT))
        self._rates = Terms(*rates)


def _within_factor(value: float, middle: float, factor: float) -> float:
    return min(max(value, middle / factor), middle * factor)
