"""What the scheduler keeps of a launched step, and what comes back from it. No torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.scheduler.sequence import Sequence


class Chunk(NamedTuple):
    """Consecutive known tokens of one sequence, in one step."""

    sequence: Sequence
    num_tokens: int


class Snapshot(NamedTuple):
    sequence: Sequence
    checkpoint: int


class ScheduledBatch(NamedTuple):
    step: SchedulerOutput
    sequences: list[Sequence]  # in the step's order
    scored: list[Chunk]  # the parts of its chunks that give prompt log-probabilities
    restored: list[Sequence]  # the step writes their recurrent state, though it may compute none of their tokens
    snapshots: list[Snapshot]  # it first copies their state, as the step before left it
    encoded: list[Chunk]  # for whom it encodes images, and what that costs in tokens


class ModelRunnerOutput(NamedTuple):
    """One sample for each sequence of a step. In a verify step, each has `tokens_per_seq` of them."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]] | None  # pairs of token id and log-probability
    prompt_scores: np.ndarray | None = None  # one entry for each of the step's `scored_indices`
    accepted: list[int] | None = None  # in a verify step, how many drafts each sequence keeps


class NonFiniteSample(NamedTuple):
    sequence: Sequence
    is_kept: bool  # False if it comes after a rejected draft


def upkeep_step(spare_slot: int, scrubbed_pages: list[int]) -> SchedulerOutput:
    """A step for the cache's or the images' sake alone. It computes a token: only an all-reduce shows all are done."""
    return SchedulerOutput(
        starts=[],
        new_pages=[],
        slots=[spare_slot],
        query_lens=[1],
        lengths=[1],
        num_fed_back=0,
        token_ids=[0],
        top_logprobs=0,
        next_token_ids=[0],
        scrubbed_pages=scrubbed_pages,
    )


def plan_scores(step: SchedulerOutput, chunks: list[Chunk]) -> list[Chunk]:
    """Tells the step which of these scheduled chunks' tokens give prompt log-probabilities, and returns those."""
    scored, chunk_stop = [], step.num_fed_back * step.tokens_per_seq
    for sequence, num_tokens in chunks:
        chunk_stop += num_tokens
        positions = range(sequence.unscored.start, min(sequence.unscored.stop, sequence.scheduled))
        if positions:
            first_index = chunk_stop - (sequence.scheduled - positions.start)
            step.scored_indices += range(first_index, first_index + len(positions))
            # The logits at a position score the token at the next.
            step.scored_token_ids += sequence.tokens[positions.start + 1 : positions.stop + 1]
            step.top_logprobs = max(step.top_logprobs, sequence.request.prompt_logprobs or 0)
            sequence.unscored = sequence.unscored[len(positions) :]
            scored.append(Chunk(sequence, len(positions)))
    return scored


def keep_scores(batch: ScheduledBatch, scores: np.ndarray) -> list[Sequence]:
    """Gives each sequence its prompt log-probabilities. Returns the sequences for which they are not all finite."""
    not_finite, start = [], 0
    for sequence, num_tokens in batch.scored:
        num_alternatives = sequence.request.prompt_logprobs or 0
        sequence_scores = scores[start : start + num_tokens, : 1 + num_alternatives]
        sequence.scores.append(sequence_scores.tobytes())
        if not np.isfinite(sequence_scores).all():
            not_finite.append(sequence)
        start += num_tokens
    return not_finite


def non_finite_samples(batch: ScheduledBatch, output: ModelRunnerOutput) -> Iterator[NonFiniteSample]:
    """One logit that is NaN or +inf spoils the softmax's denominator, so the sample's log-probability shows it."""
    samples_per_seq = len(output.logprobs) // len(batch.sequences)
    for index, sequence in enumerate(batch.sequences):
        num_accepted = output.accepted[index] if output.accepted else 0
        for depth in range(min(samples_per_seq, batch.step.query_lens[index])):
            if not math.isfinite(output.logprobs[index * samples_per_seq + depth]):
                yield NonFiniteSample(sequence, is_kept=depth <= num_accepted)
