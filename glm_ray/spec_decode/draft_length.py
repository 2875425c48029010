"""Chooses how many tokens a step drafts for each stream: as many as give the most tokens a second. No torch.

Acceptance is learnt for each depth. What was learnt fades towards certainty, so a depth that lost is soon tried again.
A step's time is estimated from the model's sizes and rough figures for an H200; only the ratios matter.
"""

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import MAX_VERIFIED_TOKENS
from glm_ray.models.cost import ModelCost

_LAYER_S = 1e-4  # of kernels too small to fill the GPU
_BYTES_PER_S = 4.2e12
_OPERATIONS_PER_S = 3.5e14
_MEMORY = 0.98  # of acceptance, from one step to the next


class DraftLength:
    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        self._work, self._layers, self._ranks = (
            ModelCost(config),
            config.num_hidden_layers,
            settings.tensor_parallel_size,
        )
        self._adapts = settings.adaptive_speculation
        self._tried, self._accepted = [0.0] * settings.speculative_tokens, [0.0] * settings.speculative_tokens

    def choose(self, sequences: int) -> int:
        most = max(0, min(len(self._tried), MAX_VERIFIED_TOKENS // sequences - 1))
        if not (self._adapts and most):
            return most
        plain_s = self._step_s(sequences)
        draft_s = plain_s / self._layers + self._work.head_bytes / self._ranks / _BYTES_PER_S
        rates, tokens, chance = [1 / plain_s], 1.0, 1.0
        for drafts in range(1, most + 1):
            chance *= (self._accepted[drafts - 1] + 1) / (self._tried[drafts - 1] + 1)
            tokens += chance
            rates.append(tokens / (self._step_s(sequences * (1 + drafts)) + drafts * draft_s))
        return rates.index(max(rates))

    def learn(self, outcomes: list[tuple[int, int]]) -> None:
        """From one step: how many tokens each stream drafted, and how many of them it accepted."""
        for depth in range(len(self._tried)):
            tried = [accepted > depth for drafted, accepted in outcomes if drafted > depth and accepted >= depth]
            self._tried[depth] = self._tried[depth] * _MEMORY + len(tried)
            self._accepted[depth] = self._accepted[depth] * _MEMORY + sum(tried)

    def _step_s(self, rows: int) -> float:
        work = self._work
        reading_s = work.weight_bytes * work.share_read(rows) / _BYTES_PER_S
        return self._layers * _LAYER_S + (reading_s + rows * work.flops_per_token / _OPERATIONS_PER_S) / self._ranks
