"""Works out how each steered sequence's logits are to be changed: penalties, biases, grammars and budgets. No torch.

A guide is a function of its sequence's tokens alone, so it is the same after a hand-over, a preemption or a replay.
Masks are made while the GPU runs the forward pass that they are for. What would take longer than that, which is
compiling a grammar and the masks of one that has proved slow, goes to other threads while only that sequence pauses.
"""

import copy
import os
import threading
import time
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)

from glm_ray.ipc.requests import LogitsProcessing
from glm_ray.sampling.thinking_budget import Thinking
from glm_ray.scheduler.sequence import NEVER, Sequence

_SLOW_S = 0.002
_USUAL_MASK_S = 0.0001
_PROBATION_TOKENS = 32  # after a slow mask, so many more are made in the background
_KEPT_GRAMMARS = 16  # compiled, beside those in use: an agent sends the same tools with every turn
_STACK_BYTES = 16 * 2**20  # compiling recurses. The ingress has tried each grammar on a quarter of this
_MAX_ITEMS = 20_000  # in a row of the parser: about four for each optional property that could come next


class Adjustment(NamedTuple):
    """Sets of tokens are int32 words with one bit for each token, lowest first."""

    row: int  # among the step's samples
    allowed: np.ndarray | None
    repeated: np.ndarray | None  # their logits are divided by the penalty, or multiplied if negative
    repetition_penalty: float
    token_ids: np.ndarray  # distinct
    amounts: np.ndarray  # added to their logits


def _words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _bits(token_ids: list[int], vocab_size: int) -> np.ndarray:
    flags = np.zeros(32 * _words(vocab_size), bool)
    flags[token_ids] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def _latest_mask(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return later if later.any() else earlier


def _compile(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=_MAX_ITEMS, step_max_items=10 * _MAX_ITEMS, verbose_errors=False)
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


class _Grammar:
    def __init__(self, compiled: Future[LLMatcher], vocab_size: int, first_position: int) -> None:
        self.compiled, self.position = compiled, first_position
        self.job: Future[None] | None = None
        self.background_tokens = 1
        self.mask, self.mask_position = np.zeros(_words(vocab_size), np.int32), -1
        self.draft_masks: list[np.ndarray] = []  # after each draft of the step under way
        self.matcher: LLMatcher

    def follow(self, tokens: list[int]) -> None:
        """`tokens` are those from `position` on."""
        if not self.matcher.is_stopped():  # with ignore_eos, a stream runs past the end
            self.matcher.consume_tokens(tokens)
        self.position = self.mask_position = self.position + len(tokens)

    def work_in_background(self, tokens: list[int]) -> None:
        is_first = self.mask_position < 0
        if is_first:
            self.matcher = self.compiled.result().deep_copy()
        started_s = time.thread_time()
        self.follow(tokens)
        fill_next_token_bitmask(self.matcher, self.mask[None])
        is_slow = not is_first and time.thread_time() - started_s > _SLOW_S
        self.background_tokens = _PROBATION_TOKENS if is_slow else self.background_tokens - 1


class _Guide:
    def __init__(
        self,
        sequence: Sequence,
        logits_processing: LogitsProcessing,
        vocab_size: int,
        grammar: _Grammar | None,
        thinking: Thinking | None,
    ) -> None:
        self.grammar, self._thinking, self._steering, self._vocab_size = (
            grammar,
            thinking,
            logits_processing,
            vocab_size,
        )
        self._has_only_budget = logits_processing == LogitsProcessing(thinking_budget=logits_processing.thinking_budget)
        self._first = self._position = len(sequence.request.prompt) - sequence.request.replayed_tokens
        self._metadata = {token_id: place for place, token_id in enumerate(logits_processing.logit_bias)}
        self._token_ids, self._amounts = (
            array("i", logits_processing.logit_bias),
            array("f", logits_processing.logit_bias.values()),
        )
        self._present: set[int] = set()
        self._repeated = None if logits_processing.repetition_penalty == 1 else _bits(sequence.tokens, vocab_size)
        stop_token_ids = [token_id for token_id in sequence.request.stop_token_ids if token_id < vocab_size]
        self._not_stopping = ~_bits(stop_token_ids, vocab_size) if logits_processing.min_tokens else None

    @property
    def processed_from(self) -> int:
        """A budget alone costs only the steps from where it may run out until the reasoning is closed."""
        if self._thinking and self._has_only_budget:
            return NEVER if self._thinking.is_over else self._thinking.earliest_position
        return 0

    def adjustments(self, row: int, tokens: list[int], drafts: list[int]) -> list[Adjustment]:
        """For the token after these, and for the one after each draft, were it accepted."""
        if not self._has_only_budget:
            for token_id in tokens[self._position :]:
                self._count(token_id)
        self._position = len(tokens)
        masks: list[np.ndarray | None]
        masks = [self.grammar.mask, *self.grammar.draft_masks] if self.grammar else [None] * (1 + len(drafts))
        if self._thinking:
            masks = list(map(self._forcing, self._thinking.forced(tokens, drafts), masks))
        guide, adjustments = self, [self._adjustment(row, masks[0])]
        for depth, token_id in enumerate(drafts, 1):
            guide = guide._after(token_id)
            adjustments.append(guide._adjustment(row + depth, masks[depth]))
        return adjustments

    def _forcing(self, token_id: int | None, allowed: np.ndarray | None) -> np.ndarray | None:
        """A token that the grammar doesn't allow yet has to wait."""
        if token_id is None:
            return allowed
        forced = _bits([token_id], self._vocab_size)
        return forced if allowed is None or (allowed & forced).any() else allowed

    def _after(self, token_id: int) -> "_Guide":
        other = copy.copy(self)
        other._metadata, other._token_ids, other._amounts = dict(self._metadata), self._token_ids[:], self._amounts[:]
        other._present, other._repeated = set(self._present), copy.copy(self._repeated)
        other._position += 1
        other._count(token_id)
        return other

    def _adjustment(self, row: int, allowed: np.ndarray | None) -> Adjustment:
        if self._not_stopping is not None and self._position - self._first < self._steering.min_tokens:
            going_on = self._not_stopping if allowed is None else allowed & self._not_stopping
            allowed = going_on if going_on.any() else allowed  # a grammar that is complete outranks min_tokens
        sparse = np.array(self._token_ids), np.array(self._amounts)
        return Adjustment(row, allowed, self._repeated, self._steering.repetition_penalty, *sparse)

    def _count(self, token_id: int) -> None:
        logits_processing = self._steering
        if self._repeated is not None:
            self._repeated.view(np.uint8)[token_id >> 3] |= 1 << (token_id & 7)
        if logits_processing.presence_penalty or logits_processing.frequency_penalty:
            if (place := self._metadata.setdefault(token_id, len(self._token_ids))) == len(self._token_ids):
                self._token_ids.append(token_id)
                self._amounts.append(0)
            is_new = token_id not in self._present
            self._amounts[place] -= logits_processing.frequency_penalty + logits_processing.presence_penalty * is_new
            self._present.add(token_id)


class LogitsProcessors:
    def __init__(self, vocab_size: int, tokenizer: LLTokenizer | None = None) -> None:
        self.failures: list[tuple[Sequence, str]] = []  # for the engine to end
        self.is_waiting = False  # a sequence is paused until a background thread is done
        self._vocab_size, self._tokenizer = vocab_size, tokenizer
        self._processors: dict[Sequence, _Guide] = {}
        self._compiled: dict[str, Future[LLMatcher]] = {}  # by source, the latest last
        threading.stack_size(_STACK_BYTES)
        self._compilers, self._background = ThreadPoolExecutor(4, "grammars"), ThreadPoolExecutor(4, "masks")
        self._together = LLExecutor(min(8, len(os.sched_getaffinity(0))))

    def check(self, logits_processing: LogitsProcessing) -> None:
        if self._tokenizer is None and (logits_processing.grammar or logits_processing.thinking_budget):
            raise ValueError("this replica has no tokenizer for grammars and thinking budgets")

    def add(self, sequence: Sequence, logits_processing: LogitsProcessing) -> None:
        grammar = thinking = None
        first_position = len(sequence.request.prompt) - sequence.request.replayed_tokens
        if logits_processing.thinking_budget:
            if self._tokenizer is None:
                raise ValueError("this replica has no tokenizer for thinking budgets")
            thinking = Thinking(logits_processing.thinking_budget, self._tokenizer, first_position)
        if logits_processing.grammar:
            if self._tokenizer is None:
                raise ValueError("this replica has no tokenizer for grammars")
            source = logits_processing.grammar
            compiled = self._compiled.pop(source, None) or self._compilers.submit(_compile, self._tokenizer, source)
            self._compiled[source] = compiled
            if len(self._compiled) > _KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
            grammar = _Grammar(compiled, self._vocab_size, first_position)
        guide = self._processors[sequence] = _Guide(sequence, logits_processing, self._vocab_size, grammar, thinking)
        sequence.processed_from = guide.processed_from

    def refresh(self) -> None:
        """Before a step is planned: pause the sequences whose masks can't be had in time."""
        self.is_waiting = False
        for sequence, guide in list(self._processors.items()):
            if sequence.ended:
                del self._processors[sequence]
                if guide.grammar:
                    self._abandon(guide.grammar)
            elif guide.grammar:
                sequence.paused = not self._is_ready(sequence, guide.grammar)
                sequence.may_draft = not guide.grammar.background_tokens
                self.is_waiting |= sequence.paused

    def adjustments(self, sequences: list[Sequence], drafts: list[list[int]]) -> list[Adjustment]:
        """For a step whose forward pass is launched, once all steps before it are complete."""
        samples_each = 1 + max(map(len, drafts))
        steered = [
            (index * samples_each, sequence, self._processors[sequence], drafts[index])
            for index, sequence in enumerate(sequences)
            if sequence.processes_logits and not sequence.ended
        ]
        self._make_masks([(sequence, guide.grammar, own) for _, sequence, guide, own in steered if guide.grammar])
        adjustments = []
        for row, sequence, guide, own in steered:
            adjustments += guide.adjustments(row, sequence.tokens, own)
            sequence.processed_from = guide.processed_from
        return adjustments

    def _abandon(self, grammar: _Grammar) -> None:
        if grammar.job:
            grammar.job.cancel()
        others = (guide.grammar.compiled for guide in self._processors.values() if guide.grammar)
        if not grammar.compiled.done() and grammar.compiled not in others and grammar.compiled.cancel():
            self._compiled = {source: each for source, each in self._compiled.items() if not each.cancelled()}

    def _is_ready(self, sequence: Sequence, grammar: _Grammar) -> bool:
        if not grammar.compiled.done():
            return False
        if grammar.job:
            if not grammar.job.done():
                return False
            grammar.job.result()
            grammar.job = None
            if self._has_failed(sequence, grammar):
                return False
        if sequence.feeds_back and sequence.scheduled >= len(sequence.tokens):  # its latest token is not known yet
            return not grammar.background_tokens
        if grammar.background_tokens and grammar.mask_position != len(sequence.tokens):
            grammar.job = self._background.submit(grammar.work_in_background, sequence.tokens[grammar.position :])
        return grammar.job is None

    def _make_masks(self, grammars: list[tuple[Sequence, _Grammar, list[int]]]) -> None:
        due = [each for each in grammars if each[2] or each[1].mask_position != len(each[0].tokens)]
        if not due:
            return
        started_s, rows = time.monotonic(), [0, *accumulate(1 + len(drafts) for *_, drafts in due)]
        masks = np.zeros((rows.pop(), _words(self._vocab_size)), np.int32)
        for sequence, grammar, _ in due:
            grammar.follow(sequence.tokens[grammar.position :])
        jobs = [(grammar.matcher, row, drafts) for (_, grammar, drafts), row in zip(due, rows, strict=True)]
        if plain := [(matcher, row) for matcher, row, drafts in jobs if not drafts]:
            fill_next_token_bitmask_par(self._together, plain, masks)
        if drafted := [job for job in jobs if job[2]]:
            fill_next_token_bitmask_par_with_draft_tokens(self._together, drafted, masks)
        # Which of them was slow shows when each makes its next mask alone.
        is_slow = time.monotonic() - started_s > _SLOW_S + len(masks) * _USUAL_MASK_S
        for (sequence, grammar, drafts), row in zip(due, rows, strict=True):
            # There is no mask after a draft that breaks the grammar, whose row is rejected anyway, nor past its end.
            grammar.mask[:], *grammar.draft_masks = accumulate(masks[row : row + 1 + len(drafts)], _latest_mask)
            grammar.background_tokens = int(is_slow)
            self._has_failed(sequence, grammar)

    def _has_failed(self, sequence: Sequence, grammar: _Grammar) -> bool:
        if has_failed := grammar.matcher.is_error():
            self.failures.append((sequence, grammar.matcher.get_error().partition("\n")[0]))
        return has_failed
