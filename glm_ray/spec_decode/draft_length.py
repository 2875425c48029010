"""Chooses how many tokens a step drafts for each sequence: as many as give the most tokens a second. No torch.

The rate of acceptance is learnt for each depth. Old observations fade, and without any the rate counts as 100%, so a
depth that was given up is soon tried again. A step's time is estimated from the model's sizes and rough figures for an
H200; only the ratios matter.
"""

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import MAX_VERIFIED_TOKENS
from glm_ray.models.cost import ModelCost

_LAYER_S = 1e-4  # of kernels too small to fill the GPU
_BYTES_PER_S = 4.2e12
_FLOPS_PER_S = 3.5e14
_DECAY = 0.98  # the weight that the observations keep from one step to the next


class DraftLength:
    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        self._cost = ModelCost(config)
        self._num_layers, self._num_ranks = config.num_hidden_layers, settings.tensor_parallel_size
        self._adapts = settings.adaptive_speculation
        # By depth. A draft counts as tried only if all before it were accepted.
        self._tried = [0.0] * settings.speculative_tokens
        self._accepted = [0.0] * settings.speculative_tokens

    def choose(self, num_sequences: int) -> int:
        max_drafts = max(0, min(len(self._tried), MAX_VERIFIED_TOKENS // num_sequences - 1))
        if not self._adapts or not max_drafts:
            return max_drafts
        plain_step_s = self._step_s(num_sequences)
        # Each draft takes one more layer, and the output head.
        draft_s = plain_step_s / self._num_layers + self._cost.head_bytes / self._num_ranks / _BYTES_PER_S
        tokens_per_s = [1 / plain_step_s]  # of one sequence, by the number of drafts
        expected_tokens = chance_of_all = 1.0
        for num_drafts in range(1, max_drafts + 1):
            chance_of_all *= (self._accepted[num_drafts - 1] + 1) / (self._tried[num_drafts - 1] + 1)
            expected_tokens += chance_of_all
            step_s = self._step_s(num_sequences * (1 + num_drafts)) + num_drafts * draft_s
            tokens_per_s.append(expected_tokens / step_s)
        return tokens_per_s.index(max(tokens_per_s))

    def learn(self, drafted_counts: list[int], accepted_counts: list[int]) -> None:
        """From one step: how many tokens each sequence drafted, and how many of them were accepted."""
        counts = list(zip(drafted_counts, accepted_counts, strict=True))
        for depth in range(len(self._tried)):
            was_accepted = [accepted > depth for drafted, accepted in counts if drafted > depth and accepted >= depth]
            self._tried[depth] = self._tried[depth] * _DECAY + len(was_accepted)
            self._accepted[depth] = self._accepted[depth] * _DECAY + sum(was_accepted)

    def _step_s(self, num_tokens: int) -> float:
        reading_s = self._cost.weight_bytes * self._cost.share_read(num_tokens) / _BYTES_PER_S
        computing_s = num_tokens * self._cost.flops_per_token / _FLOPS_PER_S
        return self._num_layers * _LAYER_S + (reading_s + computing_s) / self._num_ranks
