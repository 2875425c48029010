"""Masks that keep a sequence's output within its grammar, made with llguidance. No torch.

Masks are made while the GPU runs the forward pass that they are for. Two things would take longer than that: compiling
a grammar, and the masks of one that has proved slow. They go to other threads, while only its sequences pause.

The sequences of one grammar share its lexer, which learns from all of them but works for one at a time. So only the
masks of different grammars are made in parallel.
"""

import os
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, zip_longest
from typing import Final, NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from glm_ray.integers import cdiv
from glm_ray.sampling.bitmask import bitmask_words
from glm_ray.scheduler.sequence import Sequence, Status

_USUAL_MASK_S = 0.0001  # what a mask takes beyond this is its delay
_SLOW_MASK_S = 0.002  # the most delay that a step takes, from all its masks together
_MIN_PARALLEL_GRAMMARS = 16  # for fewer, waking the threads takes longer than making the masks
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


class _CompiledGrammar(NamedTuple):
    """Shared by the sequences that have this grammar."""

    matcher: Future[LLMatcher]
    # Background threads queue here. In llguidance they would wait for the lexer while they hold the interpreter's lock.
    lexer_lock: threading.Lock


class Grammar:
    """Where one sequence stands in its grammar."""

    def __init__(self, compiled: _CompiledGrammar, vocab_size: int, first_position: int) -> None:
        self.compiled = compiled
        self.matcher: LLMatcher  # this sequence's copy, from its first mask on
        self.position = first_position  # of the first token that the matcher has not consumed
        self.mask: Final = np.zeros(bitmask_words(vocab_size), np.int32)
        self.mask_position: int | None = None  # of the token that `mask` is for
        self.draft_masks: list[np.ndarray] = []  # for the token after each draft of the step under way
        self.delay_s = 0.0  # of its latest masks
        self.background_masks = 1  # how many of its next masks another thread makes. The first always takes long
        self.background_job: Future[None] | None = None
        self._mask_address = self.mask.ctypes.data  # looking it up takes as long as many a mask

    def consume(self, tokens: list[int]) -> None:
        """`tokens` are those from `position` on. The caller then makes the mask for the next one."""
        if not self.matcher.is_stopped():  # with ignore_eos, a sequence runs past its grammar's end
            self.matcher.consume_tokens(tokens)
        self.position = self.mask_position = self.position + len(tokens)

    def make_mask(self, tokens: list[int]) -> None:
        self.consume(tokens)
        self.matcher.unsafe_compute_mask_ptr(self._mask_address, self.mask.nbytes)

    def make_mask_in_background(self, tokens: list[int]) -> None:
        is_first = self.mask_position is None
        with self.compiled.lexer_lock:
            if is_first:
                self.matcher = self.compiled.matcher.result().deep_copy()
            started_s = time.thread_time()
            self.make_mask(tokens)
            self.delay_s = 0.0 if is_first else _delay_s(time.thread_time() - started_s, num_masks=1)

    def end_background_job(self) -> None:
        """Call it once the job is done."""
        assert self.background_job is not None
        self.background_job.result()
        self.background_job = None
        self.background_masks = _PROBATION_MASKS if self.delay_s > _SLOW_MASK_S else self.background_masks - 1

    def move_to_background(self) -> None:
        """For its next mask at least."""
        self.background_masks = max(1, self.background_masks)


class _MaskJob(NamedTuple):
    sequence: Sequence
    grammar: Grammar
    drafts: list[int]


class StructuredOutput:
    """The grammars of all the sequences of a replica."""

    def __init__(self, vocab_size: int, tokenizer: LLTokenizer | None) -> None:
        self.failures: list[GrammarFailure] = []  # for the engine to take
        self.is_waiting = False  # a sequence is paused until a background thread is done
        self._vocab_size, self._tokenizer = vocab_size, tokenizer
        self._grammars: dict[Sequence, Grammar] = {}
        self._compiled: dict[str, _CompiledGrammar] = {}  # by source, the most recently used last
        threading.stack_size(_STACK_BYTES)
        self._compilers, self._background = ThreadPoolExecutor(4, "grammars"), ThreadPoolExecutor(4, "masks")
        self._num_step_threads = min(8, len(os.sched_getaffinity(0)))
        self._step_executor = LLExecutor(self._num_step_threads)

    def add(self, sequence: Sequence, source: str, first_position: int) -> Grammar:
        """The grammar holds from `first_position` on."""
        assert self._tokenizer is not None
        compiled = self._compiled.pop(source, None)
        if compiled is None:
            compiled = _CompiledGrammar(self._compilers.submit(_compile, self._tokenizer, source), threading.Lock())
        self._compiled[source] = compiled
        if len(self._compiled) > _KEPT_GRAMMARS:
            del self._compiled[next(iter(self._compiled))]
        grammar = self._grammars[sequence] = Grammar(compiled, self._vocab_size, first_position)
        return grammar

    def refresh(self) -> None:
        """Before a step is planned: pauses the sequences whose masks can't be had in time, and drops ended ones."""
        for sequence, grammar in list(self._grammars.items()):
            if sequence.has_ended:
                del self._grammars[sequence]
                self._cancel_work(grammar)
            elif grammar.background_job and grammar.background_job.done():
                grammar.end_background_job()
                self._note_failure(sequence, grammar)
        self._move_late_to_background()
        self.is_waiting = False
        for sequence, grammar in self._grammars.items():
            sequence.paused = not self._is_ready(sequence, grammar)
            sequence.may_draft = not grammar.background_masks
            self.is_waiting |= sequence.paused

    def make_masks(self, drafts_by_sequence: dict[Sequence, list[int]]) -> None:
        """Makes the masks that these sequences still lack for the step under way."""
        jobs = []
        for sequence, drafts in drafts_by_sequence.items():
            grammar = self._grammars.get(sequence)
            if grammar and (drafts or grammar.mask_position != len(sequence.tokens)):
                jobs.append(_MaskJob(sequence, grammar, drafts))
        alone, batches = _divide(jobs)
        for job in alone:
            self._make_alone(job)
        for batch in batches:
            self._make_together(batch)
        for sequence, grammar, _ in jobs:
            self._note_failure(sequence, grammar)

    def _make_alone(self, job: _MaskJob) -> None:
        sequence, grammar, drafts = job
        if drafts:
            self._make_together([job])  # only the executor takes drafts
            return
        started_s = time.monotonic()
        grammar.make_mask(sequence.tokens[grammar.position :].tolist())
        grammar.delay_s = _delay_s(time.monotonic() - started_s, num_masks=1)

    def _make_together(self, jobs: list[_MaskJob]) -> None:
        started_s = time.monotonic()
        *first_rows, num_masks = accumulate((1 + len(job.drafts) for job in jobs), initial=0)
        masks = np.zeros((num_masks, bitmask_words(self._vocab_size)), np.int32)
        plain, drafted = [], []
        for (sequence, grammar, drafts), first_row in zip(jobs, first_rows, strict=True):
            grammar.consume(sequence.tokens[grammar.position :].tolist())
            if drafts:
                drafted.append((grammar.matcher, first_row, drafts))
            else:
                plain.append((grammar.matcher, first_row))
        if plain:
            fill_next_token_bitmask_par(self._step_executor, plain, masks)
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._step_executor, drafted, masks)
        delay_s = _delay_s(time.monotonic() - started_s, cdiv(num_masks, min(len(jobs), self._num_step_threads)))
        for (_, grammar, drafts), first_row in zip(jobs, first_rows, strict=True):
            rows = masks[first_row : first_row + 1 + len(drafts)]
            grammar.mask[:], *grammar.draft_masks = accumulate(rows, _unless_empty)
            grammar.delay_s = delay_s / len(jobs)
            if delay_s > _SLOW_MASK_S:  # which of them was slow shows when each makes its next mask alone
                grammar.move_to_background()

    def _move_late_to_background(self) -> None:
        """Expects each mask to take as long as the last, and leaves to the step only those that it has time for."""
        late = [
            grammar
            for sequence, grammar in self._grammars.items()
            if grammar.delay_s and sequence.status is Status.DECODING
        ]
        # A slow mask keeps the lexer from all the sequences that share it.
        if slow := {grammar.compiled for grammar in late if grammar.delay_s > _SLOW_MASK_S}:
            for grammar in self._grammars.values():
                if grammar.compiled in slow:
                    grammar.move_to_background()
        room_s = _SLOW_MASK_S
        for grammar in late:
            if grammar.delay_s > room_s:
                grammar.move_to_background()
            elif not grammar.background_masks:
                room_s -= grammar.delay_s

    def _cancel_work(self, grammar: Grammar) -> None:
        if grammar.background_job:
            grammar.background_job.cancel()
        compiled = grammar.compiled
        if compiled.matcher.done() or any(other.compiled is compiled for other in self._grammars.values()):
            return
        if compiled.matcher.cancel():
            self._compiled = {source: other for source, other in self._compiled.items() if other is not compiled}

    def _is_ready(self, sequence: Sequence, grammar: Grammar) -> bool:
        """Whether the sequence can be in the next step. It starts the background work that must be done before."""
        if not grammar.background_masks:
            return True
        if grammar.background_job or not grammar.compiled.matcher.done():
            return False
        if sequence.status is Status.DECODING and sequence.scheduled >= len(sequence.tokens):
            return False  # the mask depends on a token that is still being sampled
        if grammar.mask_position != len(sequence.tokens):
            new_tokens = sequence.tokens[grammar.position :].tolist()
            grammar.background_job = self._background.submit(grammar.make_mask_in_background, new_tokens)
        return grammar.background_job is None

    def _note_failure(self, sequence: Sequence, grammar: Grammar) -> None:
        if grammar.matcher.is_error():
            self.failures.append(GrammarFailure(sequence, grammar.matcher.get_error().partition("\n")[0]))


def _delay_s(taken_s: float, num_masks: int) -> float:
    return max(0.0, taken_s - num_masks * _USUAL_MASK_S)


def _divide(jobs: list[_MaskJob]) -> tuple[list[_MaskJob], list[list[_MaskJob]]]:
    """Into those to do one by one, and batches that are worth doing in parallel, in which no grammar comes twice."""
    by_grammar = defaultdict(list)
    for job in jobs:
        by_grammar[job.grammar.compiled].append(job)
    if len(by_grammar) < _MIN_PARALLEL_GRAMMARS:
        return jobs, []
    alone, batches = [], []
    for padded in zip_longest(*by_grammar.values()):
        batch = [job for job in padded if job]
        if len(batch) < _MIN_PARALLEL_GRAMMARS:
            alone += batch
        else:
            batches.append(batch)
    return alone, batches


def _unless_empty(previous_mask: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """llguidance writes no mask past a grammar's end, nor after a draft that breaks it, which is rejected anyway."""
    return mask if np.count_nonzero(mask) else previous_mask
