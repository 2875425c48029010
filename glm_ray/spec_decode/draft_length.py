"""Chooses where each stream's drafts come from, and how many: as many as give the most tokens a second. No torch.

The draft layer's rate of acceptance is learnt for each depth. Old observations fade, and without any the rate counts as
100%, so a depth that was given up is soon tried again. A step's time is estimated from the model's sizes and rough
figures for an H200; only the ratios matter.
"""

from collections import Counter
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import MAX_VERIFIED_TOKENS
from glm_ray.models.cost import ModelCost
from glm_ray.models.step_time import StepTime, reading_s

_DECAY = 0.98  # the weight that the observations keep from one step to the next
_VERIFYING_SHARE = 0.1  # of a plain step, which any drafts add
_MIN_COPY_CHANCE = 0.15

# Of a stream: that its first copied draft would be accepted, that its first two would, and so on.
CopyChances = tuple[float, ...]


class DraftChoice(NamedTuple):
    num_drafts: int
    is_copied: bool  # if not, the draft layer proposes them
    expected_tokens: float = 0.0  # that are accepted


class DraftLength:
    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        ranks = settings.tensor_parallel_size
        self._step_time = StepTime.estimate(config, ranks, cache_bytes_per_token=0)
        self._num_layers, self._head_s = config.num_hidden_layers, reading_s(ModelCost(config).head_bytes / ranks)
        self._max_drafts, self._adapts = settings.speculative_tokens, settings.adaptive_speculation
        # By depth. A draft counts as tried only if all before it were accepted.
        max_depth = settings.speculative_tokens if settings.uses_draft_layer(config) else 0
        self._tried, self._accepted = [0.0] * max_depth, [0.0] * max_depth

    def choose(self, streams: Counter[CopyChances], num_seqs: int, num_tokens: int) -> dict[CopyChances, DraftChoice]:
        """`streams` counts those that may draft. The step has so many sequences and tokens in all, before drafts."""
        max_drafts = max(0, min(self._max_drafts, MAX_VERIFIED_TOKENS // num_seqs - 1))
        max_depth = min(max_drafts, len(self._tried))
        rates = [(accepted + 1) / (tried + 1) for accepted, tried in zip(self._accepted, self._tried, strict=True)]
        proposals = [
            DraftChoice(depth, False, expected_tokens)
            for depth, expected_tokens in enumerate(accumulate(accumulate(rates[:max_depth], mul), initial=0.0))
        ]
        if not self._adapts:
            return {chances: _better(chances[:max_drafts], proposals[-1]) for chances in streams}

        worthwhile = {chances: [chance for chance in chances if chance >= _MIN_COPY_CHANCE] for chances in streams}
        max_copied = min(max_drafts, max(map(len, worthwhile.values()), default=0))
        options = [
            {chances: _better(worthwhile[chances][:num_copied], proposal) for chances in streams}
            for proposal in proposals
            for num_copied in range(proposal.num_drafts, max(proposal.num_drafts, max_copied) + 1)
        ]
        if len(options) == 1:
            return options[0]
        return max(options, key=lambda choices: self._tokens_per_s(choices, streams, num_seqs, num_tokens))

    def learn(self, drafted_counts: list[int], accepted_counts: list[int]) -> None:
        """From one step: how many tokens the draft layer proposed for each sequence, and how many were accepted."""
        counts = list(zip(drafted_counts, accepted_counts, strict=True))
        for depth in range(len(self._tried)):
            was_accepted = [accepted > depth for drafted, accepted in counts if drafted > depth and accepted >= depth]
            self._tried[depth] = self._tried[depth] * _DECAY + len(was_accepted)
            self._accepted[depth] = self._accepted[depth] * _DECAY + sum(was_accepted)

    def _tokens_per_s(
        self, choices: dict[CopyChances, DraftChoice], streams: Counter[CopyChances], num_seqs: int, num_tokens: int
    ) -> float:
        expected_tokens, total_drafts, most_drafts, depth = float(num_seqs), 0, 0, 0
        for chances, choice in choices.items():
            expected_tokens += streams[chances] * choice.expected_tokens
            total_drafts += streams[chances] * choice.num_drafts
            most_drafts = max(most_drafts, choice.num_drafts)
            depth = depth if choice.is_copied else max(depth, choice.num_drafts)
        step_s = self._step_time.pass_s(num_tokens + total_drafts)
        if most_drafts:
            plain_step_s = self._step_time.pass_s(num_seqs)
            # Padding is all one token, so it wakes hardly any experts.
            padding_s = (num_seqs * most_drafts - total_drafts) * self._step_time.rates.token
            # Each proposal takes one more layer, and the output head.
            proposing_s = depth * (plain_step_s / self._num_layers + self._head_s)
            step_s += _VERIFYING_SHARE * plain_step_s + padding_s + proposing_s
        return expected_tokens / step_s


def _better(copy_chances: CopyChances | list[float], proposal: DraftChoice) -> DraftChoice:
    expected_tokens = sum(copy_chances)
    if copy_chances and expected_tokens >= proposal.expected_tokens:
        return DraftChoice(len(copy_chances), True, expected_tokens)
    return proposal
