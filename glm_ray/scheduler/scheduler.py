"""Decides what each step computes. No torch.

There are no phases: a sequence's scheduled tokens catch up with its known ones, and when they have, it
samples. A prefix hit, KV from another replica and a replay after preemption only change where it starts.
A step can be planned while the one before still runs, because a sampled token is fed back on the device. Drafts
count as scheduled until their step says how many it rejected.
"""

import math
import sys
from collections import deque
from collections.abc import Callable

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Token
from glm_ray.ipc.scheduler_output import NewPages, SchedulerOutput, SlotStart, StateRestore, StateSave
from glm_ray.kv_cache.checkpoints import Checkpoints
from glm_ray.kv_cache.pages import PagePool, page_key
from glm_ray.scheduler.batch import ModelRunnerOutput, ScheduledBatch, keep_scores, non_finite_rows, plan_scores
from glm_ray.scheduler.sequence import Sequence
from glm_ray.spec_decode.draft_length import DraftLength

TokenBudget = Callable[[int], int]  # the most prompt rows in a step, given the tokens that lie before one of its chunks


def no_token_budget(context_tokens: int) -> int:
    return sys.maxsize


class Scheduler:
    def __init__(self, limits: Limits, prefix_cache: bool = True, draft_length: DraftLength | None = None) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.preemptions = 0
        self.drafted_tokens = self.accepted_tokens = 0  # since they were last reported
        self.live: dict[str, Sequence] = {}  # from `add` until all that it held is free
        self.not_finite: list[Sequence] = []  # that it has ended for their logits, for the caller to take
        self._prefix_cache, self._draft_length = prefix_cache, draft_length
        self._lookahead = int(limits.speculative_tokens > 0)  # a draft layer's row also depends on the token after it
        self._checkpoints = Checkpoints(limits.num_checkpoints)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._steps_in_flight = 0
        self._starts: list[SlotStart] = []  # for the next step to tell the ranks
        self._new_pages: list[NewPages] = []
        self._restores: dict[Sequence, StateRestore] = {}

    @property
    def state_blocks_in_use(self) -> int:
        return (self.limits.max_num_seqs - len(self._free_slots) + len(self._checkpoints)) * self.limits.has_state

    def add(self, sequence: Sequence) -> None:
        self.live[sequence.request.id] = sequence
        self._waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """The one way out, whatever the reason. Its memory is freed once nothing holds it."""
        if not sequence.ended:
            sequence.ended = True
            (self._waiting if sequence.slot is None else self._running).remove(sequence)
            self._free_if_done(sequence)

    def let_go(self, sequence: Sequence) -> None:
        """Undo one `holds += 1`."""
        sequence.holds -= 1
        self._free_if_done(sequence)

    def receive(self, sequence: Sequence, first_token_id: int) -> None:
        """All of the prompt's KV has arrived, and is known to be intact."""
        sequence.receiving = False
        sequence.scheduled = sequence.computed = len(sequence.tokens)
        sequence.tokens.append(first_token_id)
        self._publish(sequence, 0, sequence.computed)

    def backlog_tokens(self) -> int:
        """Known tokens that no step has been planned for."""
        behind = (each for each in (*self._waiting, *self._running) if not each.feeds_back and not each.receiving)
        return sum(len(sequence.tokens) - sequence.scheduled for sequence in behind)

    def plan(self, token_budget: TokenBudget = no_token_budget) -> ScheduledBatch | None:
        if pages := self.pool.take_tainted():
            return self._plan_scrub(pages)
        if not self._grow():
            return None
        fed_back = [sequence for sequence in self._running if sequence.feeds_back and sequence.wants_step]
        chunks = sorted(self._chunks(token_budget), key=lambda chunk: chunk[1])
        if not fed_back and not chunks:
            return None

        fed_back_rows, is_speculative = [1] * len(fed_back), False
        if self._draft_length:
            is_speculative = all(rows == 1 and not (each.unsaved_edges or each.unscored) for each, rows in chunks)
            if not is_speculative and any(sequence.unsettled for sequence in fed_back):
                return None  # the host places this step's rows, so it must know their lengths
            if is_speculative and (drafts := self._draft_length.choose(len(fed_back) + len(chunks))):
                fed_back_rows = [self._rows_with(sequence, drafts) for sequence in fed_back]

        token_ids: list[int] = []
        for sequence, rows in zip(fed_back, fed_back_rows, strict=True):
            sequence.scheduled += rows
            sequence.unsettled += rows - 1
        for sequence, rows in chunks:
            token_ids += sequence.tokens[sequence.scheduled : sequence.scheduled + rows]
            sequence.scheduled += rows
            sequence.feeds_back = sequence.scheduled == len(sequence.tokens)
        sequences = fed_back + [sequence for sequence, _ in chunks]
        restored = list(self._restores)
        for sequence in sequences + restored:
            sequence.holds += 1
        step = SchedulerOutput(
            starts=list(self._starts),
            new_pages=list(self._new_pages),
            slots=[sequence.slot for sequence in sequences if sequence.slot is not None],
            query_lens=fed_back_rows + [rows for _, rows in chunks],
            lengths=[sequence.scheduled for sequence in sequences],
            num_fed_back=len(fed_back),
            token_ids=token_ids,
            top_logprobs=max([sequence.request.sampling.top_logprobs for sequence in sequences]),
            restores=list(self._restores.values()),
            saves=list(self._saves([sequence for sequence, _ in chunks])),
            processes_logits=any(sequence.processes_logits for sequence in sequences),
            next_token_ids=[None if each.feeds_back else each.tokens[each.scheduled] for each, _ in chunks],
            is_speculative=is_speculative,
        )
        self._starts, self._new_pages, self._restores = [], [], {}
        self._steps_in_flight += 1
        return ScheduledBatch(step, sequences, plan_scores(step, chunks), restored)

    def complete(self, plan: ScheduledBatch, samples: ModelRunnerOutput) -> list[Token]:
        """Steps complete in the order that they were planned."""
        self._steps_in_flight -= 1
        if plan.step.scrubbed_pages:
            self.pool.return_scrubbed(plan.step.scrubbed_pages)
            return []
        if samples.prompt_scores is not None:
            for sequence in keep_scores(plan, samples.prompt_scores):
                self._distrust(sequence, is_fatal=True)
        if not math.isfinite(sum(samples.logprobs)):
            for sequence, is_kept in non_finite_rows(plan, samples):
                self._distrust(sequence, is_fatal=is_kept)
        tokens, query_lens, accepted = [], plan.step.query_lens, [0] * len(plan.sequences)
        if samples.accepted is not None:
            accepted, query_lens = samples.accepted, [1] * len(accepted)
            self._settle(plan, accepted)
        token_ids, logprobs, tops, *_ = samples
        first_rows, page_size = range(0, len(token_ids), len(token_ids) // len(accepted)), self.limits.page_size
        # This loop bounds the rate of a full replica, so its usual case calls as little as it can.
        for sequence, row, rows, extra in zip(plan.sequences, first_rows, query_lens, accepted, strict=True):
            length = sequence.computed + rows + extra
            while not sequence.ended and len(sequence.tokens) <= length:
                tokens.append(token := sequence.append(token_ids[row], logprobs[row], tops[row] if tops else None))
                if token.finish_reason or token.index + 1 == sequence.max_tokens:
                    self.end(sequence)
                row += 1
            if length % page_size < rows + extra:
                self._publish(sequence, sequence.computed, length)
            sequence.computed = length
            sequence.holds -= 1
            if sequence.ended:
                self._free_if_done(sequence)
        for sequence in plan.restored:
            self.let_go(sequence)
        return tokens

    def _distrust(self, sequence: Sequence, is_fatal: bool) -> None:
        """Its logits were not finite. The cause may lie in any of its pages, even those of a cached prefix."""
        self.pool.taint(sequence.pages)
        self._checkpoints.forget(sequence.keys)
        if is_fatal and not sequence.ended:
            self.not_finite.append(sequence)
            self.end(sequence)

    def _plan_scrub(self, pages: list[int]) -> ScheduledBatch:
        """Attention weighs a page's unused rows by zero, so a NaN left there would spoil the page's next owner.

        The step computes one token in the spare slot, because only an all-reduce shows that every rank is done.
        """
        self._steps_in_flight += 1
        step = SchedulerOutput(
            [], [], [self.limits.max_num_seqs], [1], [1], 0, [0], 0, next_token_ids=[0], scrubbed_pages=pages
        )
        return ScheduledBatch(step, [], [], [])

    def _settle(self, plan: ScheduledBatch, accepted: list[int]) -> None:
        outcomes = []
        for sequence, rows, extra in zip(plan.sequences, plan.step.query_lens, accepted, strict=True):
            if rows > 1:
                sequence.unsettled -= rows - 1
                sequence.scheduled -= rows - 1 - extra
                outcomes += [(rows - 1, extra)] * (not sequence.ended)
        self.drafted_tokens += sum(drafted for drafted, _ in outcomes)
        self.accepted_tokens += sum(extra for _, extra in outcomes)
        if self._draft_length:
            self._draft_length.learn(outcomes)

    def _rows_with(self, sequence: Sequence, drafts: int) -> int:
        """Drafts take a page if one is to be had, and never preempt."""
        rows = min(1 + drafts * sequence.may_draft, sequence.most_rows - sequence.scheduled)
        page_size = self.limits.page_size
        if sequence.scheduled + rows > len(sequence.pages) * page_size:
            self._add_page(sequence)
        return min(rows, len(sequence.pages) * page_size - sequence.scheduled)

    def _chunks(self, token_budget: TokenBudget) -> list[tuple[Sequence, int]]:
        """Share the step's rows among sequences that are behind, oldest first, and then start new ones."""
        chunks = []
        taken, most = 0, min(self.limits.max_prefill_tokens, token_budget(0))
        behind = deque(sequence for sequence in self._running if not sequence.feeds_back)
        while taken < most and (sequence := behind.popleft() if behind else self._start_next()):
            if sequence.wants_step and taken < (most := min(most, token_budget(sequence.scheduled))):
                rows = min(most - taken, len(sequence.tokens) - sequence.scheduled)
                chunks.append((sequence, rows))
                taken += rows
        return chunks

    def _start_next(self) -> Sequence | None:
        """Give the first in line a slot and pages for all its known tokens, if they are to be had."""
        if not self._waiting or not self._free_slots:
            return None
        sequence, page_size = self._waiting[0], self.limits.page_size
        # The last token has to be computed for its logits, unless another replica does that.
        reusable = len(sequence.tokens) - (self._lookahead if sequence.receiving else 1)
        reusable = sequence.unscored.start if sequence.unscored else reusable
        known = self.pool.match(self._keys(sequence, reusable // page_size)) if self._prefix_cache else []
        cached = known
        # Pages are of use only as far as there is state to go on from, unless that comes from another replica.
        if needs_state := self.limits.has_state and not sequence.receiving:
            cached = known[: self._checkpoints.latest(sequence.keys[: len(known)])]
        # One that receives will go on with the token after its prompt.
        needed = -(-(len(sequence.tokens) + sequence.receiving) // page_size)
        pages = self.pool.take(cached, needed - len(cached))
        if pages is None:
            return None
        sequence.slot, sequence.pages = self._free_slots.pop(), pages
        sequence.scheduled = sequence.computed = len(cached) * page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if needs_state:
            keyed_tokens = len(sequence.tokens) - self._lookahead
            sequence.unsaved_edges = self._checkpoints.edges(keyed_tokens, page_size, len(cached), len(known))
            key = sequence.keys[len(cached) - 1] if cached else None
            checkpoint = self._checkpoints.resume(key, bool(sequence.unsaved_edges))
            self._restores[sequence] = StateRestore(sequence.slot, checkpoint)
        self._starts.append(SlotStart(sequence.slot, sequence.request.sampling))
        self._new_pages.append(NewPages(sequence.slot, 0, list(pages)))
        self._running.append(self._waiting.popleft())
        return sequence

    def _saves(self, sequences: list[Sequence]) -> list[StateSave]:
        """The checkpoints that these sequences pass in this step. One that is claimed twice goes to the later."""
        saves, page_size = {}, self.limits.page_size
        for sequence in sequences:
            edges = sequence.unsaved_edges
            while sequence.slot is not None and edges and edges[0] * page_size <= sequence.scheduled:
                edge = edges.pop(0)
                checkpoint = self._checkpoints.claim(self._keys(sequence, edge)[-1], is_tip=not edges)
                if checkpoint is not None:
                    saves[checkpoint] = StateSave(sequence.slot, edge * page_size, checkpoint)
        return list(saves.values())

    def _grow(self) -> bool:
        """Add a page to each sequence that has filled its last one, preempting the youngest if need be.

        Only a sequence with no step in flight can be preempted. False asks for those steps to complete first.
        """
        page_size = self.limits.page_size
        full = [each for each in self._running if each.scheduled == len(each.pages) * page_size]
        for sequence in full:
            while sequence.slot is not None and sequence.wants_step and not self._add_page(sequence):
                if self._steps_in_flight:
                    return False
                self._preempt(next(each for each in reversed(self._running) if not each.receiving))
        return True

    def _add_page(self, sequence: Sequence) -> bool:
        if sequence.slot is None or not (pages := self.pool.take([], 1)):
            return False
        self._new_pages.append(NewPages(sequence.slot, len(sequence.pages), pages))
        sequence.pages += pages
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and will catch up with them again from whatever is still cached."""
        self.preemptions += 1
        self._running.remove(sequence)
        self._free(sequence)
        sequence.scheduled = sequence.computed = 0
        sequence.feeds_back = False
        self._waiting.appendleft(sequence)

    def _publish(self, sequence: Sequence, start: int, length: int) -> None:
        """Offer the pages that fill up between `start` and `length` to the prefix cache."""
        page_size = self.limits.page_size
        # A step that was launched before its sequence ended may have computed a token that was never kept.
        first, stop = start // page_size, min(length, len(sequence.tokens) - self._lookahead) // page_size
        if self._prefix_cache and first < stop:
            keys = self._keys(sequence, stop)
            for index in range(first, stop):
                self.pool.publish(sequence.pages[index], keys[index])

    def _keys(self, sequence: Sequence, num_pages: int) -> list[bytes]:
        keys, page_size = sequence.keys, self.limits.page_size
        for index in range(len(keys), num_pages):
            token_ids = sequence.tokens[index * page_size : (index + 1) * page_size + self._lookahead]
            keys.append(page_key(keys[-1] if keys else sequence.request.cache_salt, token_ids))
        return keys[:num_pages]

    def _free_if_done(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.holds:
            self._free(sequence)
            del self.live[sequence.request.id]
            if not self.live and self.pool.in_use:
                raise RuntimeError(f"{self.pool.in_use} pages leaked: they are in use with no request left")

    def _free(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._free_slots.append(sequence.slot)
        self._restores.pop(sequence, None)  # it would wipe out state that a transfer brings to the slot
        self.pool.release(sequence.pages)
        sequence.slot, sequence.pages = None, []
