"""Masks that keep a sequence's output within its grammar, made with llguidance. No torch.

Masks are made while the GPU runs the forward pass that they are for. Two things would take longer than that: compiling
a grammar, and the masks of one that has proved slow. They go to other threads, while only that sequence pauses.
"""

import os
import threading
import time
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

from glm_ray.sampling.bitmask import bitmask_words
from glm_ray.scheduler.sequence import Sequence, Status

_SLOW_MASK_S = 0.002
_USUAL_MASK_S = 0.0001
_PROBATION_MASKS = 32  # after a slow mask, so many more are made in the background
_KEPT_GRAMMARS = 16  # compiled, beside those in use: an agent sends the same tools with every turn
_STACK_BYTES = 16 * 2**20  # compiling recurses. The ingress has tried each grammar on a quarter of this
_MAX_ITEMS = 20_000  # in a row of the Earley parser: about four for each optional property that could come next


class GrammarFailure(NamedTuple):
    sequence: Sequence
    cause: str


def _compile(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=_MAX_ITEMS, step_max_items=10 * _MAX_ITEMS, verbose_errors=False)
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


class Grammar:
    """Where one sequence stands in its grammar."""

    def __init__(self, compiled: Future[LLMatcher], vocab_size: int, first_position: int) -> None:
        self.compiled = compiled  # shared by the sequences that have this grammar
        self.matcher: LLMatcher  # this sequence's copy, from its first mask on
        self.position = first_position  # of the first token that the matcher has not consumed
        self.mask = np.zeros(bitmask_words(vocab_size), np.int32)
        self.mask_position: int | None = None  # of the token that `mask` is for
        self.draft_masks: list[np.ndarray] = []  # for the token after each draft of the step under way
        self.background_masks = 1  # how many of its next masks another thread makes. The first always takes long
        self.background_job: Future[None] | None = None

    def consume(self, tokens: list[int]) -> None:
        """`tokens` are those from `position` on. The caller then makes the mask for the next one."""
        if not self.matcher.is_stopped():  # with ignore_eos, a sequence runs past its grammar's end
            self.matcher.consume_tokens(tokens)
        self.position = self.mask_position = self.position + len(tokens)

    def make_mask_in_background(self, tokens: list[int]) -> None:
        is_first = self.mask_position is None
        if is_first:
            self.matcher = self.compiled.result().deep_copy()
        started_s = time.thread_time()
        self.consume(tokens)
        fill_next_token_bitmask(self.matcher, self.mask[None])
        is_slow = not is_first and time.thread_time() - started_s > _SLOW_MASK_S
        self.background_masks = _PROBATION_MASKS if is_slow else self.background_masks - 1


class _MaskJob(NamedTuple):
    sequence: Sequence
    grammar: Grammar
    drafts: list[int]
    first_row: int  # in the array of all the step's masks


class StructuredOutput:
    """The grammars of all the sequences of a replica."""

    def __init__(self, vocab_size: int, tokenizer: LLTokenizer | None) -> None:
        self.failures: list[GrammarFailure] = []  # for the engine to take
        self.is_waiting = False  # a sequence is paused until a background thread is done
        self._vocab_size, self._tokenizer = vocab_size, tokenizer
        self._grammars: dict[Sequence, Grammar] = {}
        self._compiled: dict[str, Future[LLMatcher]] = {}  # by source, the most recently used last
        threading.stack_size(_STACK_BYTES)
        self._compilers, self._background = ThreadPoolExecutor(4, "grammars"), ThreadPoolExecutor(4, "masks")
        self._step_executor = LLExecutor(min(8, len(os.sched_getaffinity(0))))

    def add(self, sequence: Sequence, source: str, first_position: int) -> Grammar:
        """The grammar holds from `first_position` on."""
        assert self._tokenizer is not None
        compiled = self._compiled.pop(source, None) or self._compilers.submit(_compile, self._tokenizer, source)
        self._compiled[source] = compiled
        if len(self._compiled) > _KEPT_GRAMMARS:
            del self._compiled[next(iter(self._compiled))]
        grammar = self._grammars[sequence] = Grammar(compiled, self._vocab_size, first_position)
        return grammar

    def refresh(self) -> None:
        """Before a step is planned: pauses the sequences whose masks can't be had in time, and drops ended ones."""
        self.is_waiting = False
        for sequence, grammar in list(self._grammars.items()):
            if sequence.has_ended:
                del self._grammars[sequence]
                self._cancel_work(grammar)
            else:
                sequence.paused = not self._is_ready(sequence, grammar)
                sequence.may_draft = not grammar.background_masks
                self.is_waiting |= sequence.paused

    def make_masks(self, drafts_by_sequence: dict[Sequence, list[int]]) -> None:
        """Makes, in parallel, the masks that these sequences still lack for the step under way."""
        jobs, num_masks = [], 0
        for sequence, drafts in drafts_by_sequence.items():
            grammar = self._grammars.get(sequence)
            if grammar and (drafts or grammar.mask_position != len(sequence.tokens)):
                jobs.append(_MaskJob(sequence, grammar, drafts, num_masks))
                num_masks += 1 + len(drafts)
        if not jobs:
            return
        started_s = time.monotonic()
        masks = np.zeros((num_masks, bitmask_words(self._vocab_size)), np.int32)
        for job in jobs:
            job.grammar.consume(job.sequence.tokens[job.grammar.position :])
        if plain := [(job.grammar.matcher, job.first_row) for job in jobs if not job.drafts]:
            fill_next_token_bitmask_par(self._step_executor, plain, masks)
        if drafted := [(job.grammar.matcher, job.first_row, job.drafts) for job in jobs if job.drafts]:
            fill_next_token_bitmask_par_with_draft_tokens(self._step_executor, drafted, masks)
        was_slow = time.monotonic() - started_s > _SLOW_MASK_S + num_masks * _USUAL_MASK_S
        for sequence, grammar, drafts, first_row in jobs:
            rows = masks[first_row : first_row + 1 + len(drafts)]
            grammar.mask[:], *grammar.draft_masks = accumulate(rows, _unless_empty)
            # Which of them was slow shows when each makes its next mask alone.
            grammar.background_masks = 1 if was_slow else 0
            self._note_failure(sequence, grammar)

    def _cancel_work(self, grammar: Grammar) -> None:
        if grammar.background_job:
            grammar.background_job.cancel()
        if grammar.compiled.done() or any(other.compiled is grammar.compiled for other in self._grammars.values()):
            return
        if grammar.compiled.cancel():
            self._compiled = {source: future for source, future in self._compiled.items() if not future.cancelled()}

    def _is_ready(self, sequence: Sequence, grammar: Grammar) -> bool:
        """Whether the sequence can be in the next step. It starts the background work that must be done before."""
        if not grammar.compiled.done():
            return False
        if grammar.background_job:
            if not grammar.background_job.done():
                return False
            grammar.background_job.result()
            grammar.background_job = None
            if self._note_failure(sequence, grammar):
                return False
        if not grammar.background_masks:
            return True
        if sequence.status is Status.DECODING and sequence.scheduled >= len(sequence.tokens):
            return False  # the mask depends on a token that is still being sampled
        if grammar.mask_position != len(sequence.tokens):
            new_tokens = sequence.tokens[grammar.position :]
            grammar.background_job = self._background.submit(grammar.make_mask_in_background, new_tokens)
        return grammar.background_job is None

    def _note_failure(self, sequence: Sequence, grammar: Grammar) -> bool:
        """True if the grammar has failed."""
        if has_failed := grammar.matcher.is_error():
            self.failures.append(GrammarFailure(sequence, grammar.matcher.get_error().partition("\n")[0]))
        return has_failed


def _unless_empty(previous_mask: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """llguidance writes no mask past a grammar's end, nor after a draft that breaks it, which is rejected anyway."""
    return mask if mask.any() else previous_mask
