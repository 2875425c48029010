"""Predicts how long a step takes from its shape. No torch.

The time is a sum of terms. Each rate starts from the model's sizes and rough figures for an H200, and is then fitted to
the latest steps that were timed, by least squares of the relative error. So a step that was held up counts for little.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glm_ray.config.model_config import ModelConfig
from glm_ray.models.cost import FLOPS_PER_PAIR, ModelCost

_LAYER_S = 1e-4  # of kernels too small to fill the GPU
_BYTES_PER_S = 4.2e12
_FLOPS_PER_S = 3.5e14
_DECAY = 0.9  # the weight that the observations keep from one to the next
_FITTING_ROUNDS = 20  # after each observation
_SMALLEST_FACTOR = 0.01  # of a rate's first estimate. One that reached zero could never grow again


class Rates(NamedTuple):
    """Seconds for one unit of each cause."""

    step: float
    weights: float  # reading all of them
    token: float  # its GEMMs
    pair: float  # attention between a query and a key
    context: float  # reading a token of it


class StepTime:
    def __init__(self, rates: Rates, share_read: Callable[[int], float] = lambda num_tokens: 1.0) -> None:
        """`share_read` is the fraction of the weights that so many tokens read."""
        self.rates, self._share_read = rates, share_read
        self._smallest_rates = _SMALLEST_FACTOR * np.array(rates)
        # The two sides of the normal equations.
        self._products, self._sums = np.zeros((len(rates), len(rates))), np.zeros(len(rates))

    @classmethod
    def estimate(cls, config: ModelConfig, ranks: int, cache_bytes_per_token: float) -> "StepTime":
        """`cache_bytes_per_token` is one rank's."""
        cost, num_layers = ModelCost(config), config.num_hidden_layers
        rates = Rates(
            step=num_layers * _LAYER_S,
            weights=reading_s(cost.weight_bytes / ranks),
            token=cost.flops_per_token / ranks / _FLOPS_PER_S,
            pair=num_layers * config.num_attention_heads * FLOPS_PER_PAIR / ranks / _FLOPS_PER_S,
            context=reading_s(cache_bytes_per_token),
        )
        return cls(rates, cost.share_read)

    def pass_s(self, num_tokens: int) -> float:
        """A forward pass over so many tokens, but for their attention."""
        rates = self.rates
        return rates.step + rates.weights * self._share_read(num_tokens) + rates.token * num_tokens

    def base_s(self, num_streams: int, context_tokens: int) -> float:
        """What a step with a long chunk takes besides that chunk. `context_tokens` are those of all its streams."""
        rates = self.rates
        return rates.step + rates.weights + rates.token * num_streams + (rates.pair + rates.context) * context_tokens

    def chunk_s(self, context_tokens: int, num_tokens: int) -> float:
        """What a chunk adds to that. On average its tokens attend to the context and to half of the chunk."""
        rates = self.rates
        token_s = rates.token + rates.context + rates.pair * (context_tokens + num_tokens / 2)
        return rates.context * context_tokens + num_tokens * token_s

    def chunk_tokens(self, context_tokens: int, seconds: float) -> int:
        """The inverse of `chunk_s`."""
        rates = self.rates
        left_s = max(0.0, seconds - rates.context * context_tokens)
        first_token_s = rates.token + rates.context + rates.pair * context_tokens
        return int(2 * left_s / (first_token_s + math.sqrt(first_token_s**2 + 2 * rates.pair * left_s)))

    def step_s(self, query_lens: Sequence[int], lengths: Sequence[int]) -> float:
        return float(self._amounts(query_lens, lengths) @ self.rates)

    def learn(self, query_lens: Sequence[int], lengths: Sequence[int], seconds: float) -> None:
        """Each round multiplies the rates, which keeps them above zero and leaves alone what no step has shown."""
        relative = self._amounts(query_lens, lengths) / seconds
        self._products = _DECAY * self._products + np.outer(relative, relative)
        self._sums = _DECAY * self._sums + relative
        rates = np.array(self.rates)
        for _ in range(_FITTING_ROUNDS):
            rates = np.maximum(rates * self._sums / (self._products @ rates), self._smallest_rates)
        self.rates = Rates(*rates.tolist())

    def _amounts(self, query_lens: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
        """Of each cause, in the order of `Rates`."""
        num_tokens = sum(query_lens)
        pairs = sum(tokens * (length - tokens / 2) for tokens, length in zip(query_lens, lengths, strict=True))
        return np.array([1.0, self._share_read(num_tokens), num_tokens, pairs, sum(lengths)])


def reading_s(num_bytes: float) -> float:
    return num_bytes / _BYTES_PER_S
