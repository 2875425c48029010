"""What the scheduler keeps of a launched step, and what comes back from it. No torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.scheduler.sequence import Sequence


class ScheduledBatch(NamedTuple):
    step: SchedulerOutput
    sequences: list[Sequence]
    scored: list[tuple[Sequence, int]]  # with its number of scored rows
    restored: list[Sequence]  # the step writes their state, though they may have no rows in it


class ModelRunnerOutput(NamedTuple):
    """One entry per sequence of a step. In a speculative one, each has as many as the one with the most rows."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]] | None
    prompt_scores: np.ndarray | None = None  # one entry per scored row
    accepted: list[int] | None = None  # drafts of each sequence, in a speculative step


def plan_scores(step: SchedulerOutput, chunks: list[tuple[Sequence, int]]) -> list[tuple[Sequence, int]]:
    scored, end_row = [], step.num_fed_back
    for sequence, rows in chunks:
        end_row += rows
        if positions := range(sequence.unscored.start, min(sequence.unscored.stop, sequence.scheduled)):
            first_row = end_row - (sequence.scheduled - positions.start)
            step.scored_indices += range(first_row, first_row + len(positions))
            step.scored_token_ids += sequence.tokens[positions.start + 1 : positions.stop + 1]
            step.top_logprobs = max(step.top_logprobs, sequence.request.prompt_logprobs or 0)
            sequence.unscored = sequence.unscored[len(positions) :]
            scored.append((sequence, len(positions)))
    return scored


def keep_scores(plan: ScheduledBatch, scores: np.ndarray) -> list[Sequence]:
    """Returns the sequences whose scores are not all finite."""
    not_finite = []
    for sequence, rows in plan.scored:
        own, scores = scores[:rows, : 1 + (sequence.request.prompt_logprobs or 0)], scores[rows:]
        sequence.scores.append(own.tobytes())
        if not np.isfinite(own).all():
            not_finite.append(sequence)
    return not_finite


def non_finite_rows(plan: ScheduledBatch, samples: ModelRunnerOutput) -> Iterator[tuple[Sequence, bool]]:
    """The sequence of each such row, and whether the row is kept: a rejected draft's is not.

    One logit that is NaN or +inf spoils the row's normaliser, so the sample's log-probability tells.
    """
    tokens_per_seq = len(samples.logprobs) // len(plan.sequences)
    for index, sequence in enumerate(plan.sequences):
        accepted = samples.accepted[index] if samples.accepted else 0
        for row in range(min(tokens_per_seq, plan.step.query_lens[index])):
            if not math.isfinite(samples.logprobs[index * tokens_per_seq + row]):
                yield sequence, row <= accepted
