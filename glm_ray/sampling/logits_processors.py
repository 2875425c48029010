"""Works out how each sequence's logits are to be changed before it samples. No torch.

It combines penalties and biases (penalties.py), grammars (structured_output.py), thinking budgets (thinking_budget.py)
and `min_tokens` into one `Adjustment` for each sample, which the sampler applies. Each of them depends on the
sequence's tokens alone, so nothing has to be carried through a KV transfer, a preemption or a replay.
"""

from array import array
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer

from glm_ray.ipc.requests import LogitsProcessing
from glm_ray.sampling.bitmask import bitmask_of
from glm_ray.sampling.penalties import Penalties
from glm_ray.sampling.structured_output import Grammar, GrammarFailure, StructuredOutput
from glm_ray.sampling.thinking_budget import Thinking
from glm_ray.scheduler.sequence import NEVER, Sequence


class Adjustment(NamedTuple):
    """The changes to one sample's logits. `allowed` and `repeated` are sets of tokens, as in bitmask.py."""

    row: int  # of the step's logits
    allowed: np.ndarray | None
    repeated: np.ndarray | None  # their logits are divided by the penalty, or multiplied if negative
    repetition_penalty: float
    token_ids: np.ndarray  # distinct
    amounts: np.ndarray  # added to their logits


def processed_indices(sequences: list[Sequence]) -> list[int]:
    """Those of a step's sequences whose logits may have to be changed. Call it before the next step is planned."""
    return [index for index, sequence in enumerate(sequences) if sequence.processes_logits]


def _first_output_position(sequence: Sequence) -> int:
    """A replay's prompt ends with what earlier attempts wrote, and that counts as output."""
    return len(sequence.request.prompt) - sequence.request.replayed_tokens


class _SequenceProcessor:
    def __init__(
        self,
        sequence: Sequence,
        processing: LogitsProcessing,
        vocab_size: int,
        grammar: Grammar | None,
        thinking: Thinking | None,
    ) -> None:
        self._processing, self._vocab_size, self._grammar, self._thinking = processing, vocab_size, grammar, thinking
        self._has_only_budget = processing == LogitsProcessing(thinking_budget=processing.thinking_budget)
        self._penalties = Penalties(processing, sequence.tokens, vocab_size)
        self._counted_until = _first_output_position(sequence)
        self._may_stop_from = _first_output_position(sequence) + processing.min_tokens
        stop_token_ids = [token_id for token_id in sequence.request.stop_token_ids if token_id < vocab_size]
        self._all_but_stops = ~bitmask_of(stop_token_ids, vocab_size) if processing.min_tokens else None

    @property
    def processed_from(self) -> int:
        """A budget alone costs only the steps from where it may run out until the reasoning is closed."""
        if self._thinking and self._has_only_budget:
            return NEVER if self._thinking.is_over else self._thinking.earliest_position
        return 0

    def adjustments(self, first_row: int, tokens: "array[int]", drafts: list[int]) -> list[Adjustment]:
        """For the token after `tokens`, and for the one after each draft, should that be accepted."""
        if self._penalties.depend_on_output:
            for token_id in tokens[self._counted_until :]:
                self._penalties.count(token_id)
        self._counted_until = len(tokens)

        masks: list[np.ndarray | None]
        masks = [self._grammar.mask, *self._grammar.draft_masks] if self._grammar else [None] * (1 + len(drafts))
        if self._thinking:
            masks = list(map(self._force, self._thinking.forced(tokens, drafts), masks))

        penalties, repetition_penalty = self._penalties, self._processing.repetition_penalty
        token_ids, amounts = np.array(penalties.token_ids), np.array(penalties.amounts)
        adjustments = []
        for depth in range(1 + len(drafts)):
            if depth and penalties.depend_on_output:
                penalties = penalties.after_draft(drafts[depth - 1])
                token_ids, amounts = np.array(penalties.token_ids), np.array(penalties.amounts)
            allowed = self._without_early_stops(masks[depth], len(tokens) + depth)
            adjustments.append(
                Adjustment(first_row + depth, allowed, penalties.repeated, repetition_penalty, token_ids, amounts)
            )
        return adjustments

    def _force(self, token_id: int | None, allowed: np.ndarray | None) -> np.ndarray | None:
        """Allows only this token, if there is one. One that the grammar doesn't allow yet has to wait."""
        if token_id is None:
            return allowed
        forced = bitmask_of([token_id], self._vocab_size)
        return forced if allowed is None or (allowed & forced).any() else allowed

    def _without_early_stops(self, allowed: np.ndarray | None, position: int) -> np.ndarray | None:
        if self._all_but_stops is None or position >= self._may_stop_from:
            return allowed
        going_on = self._all_but_stops if allowed is None else allowed & self._all_but_stops
        return going_on if going_on.any() else allowed  # a grammar that is complete outranks min_tokens


class LogitsProcessors:
    """For all the sequences of a replica, on its rank 0."""

    def __init__(self, vocab_size: int, tokenizer: LLTokenizer | None = None) -> None:
        self._vocab_size, self._tokenizer = vocab_size, tokenizer
        self._processors: dict[Sequence, _SequenceProcessor] = {}
        self._structured_output = StructuredOutput(vocab_size, tokenizer)

    @property
    def failures(self) -> list[GrammarFailure]:
        """For the engine to take, and end their sequences."""
        return self._structured_output.failures

    @property
    def is_waiting(self) -> bool:
        """Whether a sequence is paused until a background thread is done."""
        return self._structured_output.is_waiting

    def check(self, processing: LogitsProcessing) -> None:
        """Raises ValueError if it can't be done here."""
        if self._tokenizer is None and (processing.grammar or processing.thinking_budget):
            raise ValueError("this replica has no tokenizer for grammars and thinking budgets")

    def add(self, sequence: Sequence, processing: LogitsProcessing) -> None:
        """`processing` must have passed `check`."""
        grammar = thinking = None
        if processing.thinking_budget:
            assert self._tokenizer is not None
            thinking = Thinking(processing.thinking_budget, self._tokenizer, _first_output_position(sequence))
        if processing.grammar:
            grammar = self._structured_output.add(sequence, processing.grammar, _first_output_position(sequence))
        processor = _SequenceProcessor(sequence, processing, self._vocab_size, grammar, thinking)
        self._processors[sequence] = processor
        sequence.processed_from = processor.processed_from

    def refresh(self) -> None:
        """Call it before each step is planned."""
        for sequence in [sequence for sequence in self._processors if sequence.has_ended]:
            del self._processors[sequence]
        self._structured_output.refresh()

    def adjustments(self, sequences: list[Sequence], drafts: list[list[int]], indices: list[int]) -> list[Adjustment]:
        """For a step whose forward pass has been launched, once all the steps before it are complete.

        `indices` are its `processed_indices`.
        """
        samples_per_seq = 1 + max(map(len, drafts))
        indices = [index for index in indices if not sequences[index].has_ended]
        self._structured_output.make_masks({sequences[index]: drafts[index] for index in indices})
        adjustments = []
        for index in indices:
            sequence = sequences[index]
            processor = self._processors[sequence]
            adjustments += processor.adjustments(index * samples_per_seq, sequence.tokens, drafts[index])
            sequence.processed_from = processor.processed_from
        return adjustments
