"""What the scheduler does otherwise when a step passes several stages. No torch.

The last stage samples and the first embeds, so tokens feed back through the host: a stream is in one step at a time.
The streams are therefore divided into a batch for each stage.
"""

from itertools import count
from operator import attrgetter
from typing import NamedTuple

from glm_ray.integers import cdiv
from glm_ray.scheduler.sequence import Sequence


class Unkept(NamedTuple):
    """A complete verify step, for whose counts the earlier stages' recurrent state still waits."""

    sequences: list[Sequence]
    counts: list[int]  # of the tokens that stay


class MicroBatches:
    def __init__(self, num_stages: int) -> None:
        self._num_stages, self._turns = num_stages, count(1)

    def choose(self, streams: list[Sequence]) -> list[Sequence]:
        """For the next step: a stage's share of all, from those that are in no step and have waited longest."""
        ready = sorted((sequence for sequence in streams if sequence.is_settled), key=attrgetter("last_turn"))
        chosen, turn = ready[: cdiv(len(streams), self._num_stages)], next(self._turns)
        for sequence in chosen:
            sequence.last_turn = turn
        return chosen
