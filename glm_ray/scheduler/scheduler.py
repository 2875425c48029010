"""Decides what each step computes. No torch.

There are no prefill and decode steps. A sequence's scheduled tokens catch up with its known ones, and from then on it
samples. A prefix hit, KV from another replica and a restart after preemption only change where it starts.

A step can be planned while the one before still runs, because a sampled token is fed back on the device. Drafts count
as scheduled until their step says how many it rejected.

The order of work is the choice of a `SchedulingPolicy`, and all memory comes from the `KVCacheManager`.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, takewhile

from glm_ray.ipc.admission import Limits, Scheduling
from glm_ray.ipc.host_cache import HostProgress
from glm_ray.ipc.requests import Token
from glm_ray.ipc.scheduler_output import Drafts, SchedulerOutput, SlotStart, StateSnapshot
from glm_ray.kv_cache.manager import KVCacheManager
from glm_ray.scheduler.batch import (
    Chunk,
    ModelRunnerOutput,
    ScheduledBatch,
    Snapshot,
    keep_scores,
    non_finite_samples,
    plan_scores,
    upkeep_step,
)
from glm_ray.scheduler.budget import ChunkBudget, StepTarget, TokenBudget, no_token_budget
from glm_ray.scheduler.drafting import Drafter
from glm_ray.scheduler.images import ImageScheduler
from glm_ray.scheduler.owed_room import OwedRoom
from glm_ray.scheduler.pipelining import MicroBatches, Unkept
from glm_ray.scheduler.policy import FairShares, FirstComeFirstServed, SchedulingPolicy, Turn
from glm_ray.scheduler.sequence import Holder, Sequence, Status
from glm_ray.scheduler.shared_prefixes import SharedPrefixes

# The loops over every running sequence use these, because Python 3.11 is slow to look up a member of an enum.
_CATCHING_UP, _DECODING, _ENDED, _STEP = Status.CATCHING_UP, Status.DECODING, Status.ENDED, Holder.STEP


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        drafter: Drafter | None = None,
        policy: SchedulingPolicy | None = None,
        target: StepTarget | None = None,
        images: ImageScheduler | None = None,
        num_stages: int = 1,
    ) -> None:
        """Without `images`, the replica has no vision tower."""
        self.limits, self.drafter, self.target, self.images = limits, drafter, target, images
        self.kv_cache = KVCacheManager(limits)
        self.live: dict[str, Sequence] = {}  # by request id, from `add` until its memory is free
        self.not_finite: list[Sequence] = []  # ended because of their logits, for the caller to take
        self.needing_tower: list[Sequence] = []  # the same, because a preemption lost the KV of their images
        self.preemptions = 0
        self.drafted_tokens = self.accepted_tokens = 0  # since they were last reported
        self._policy = policy or FirstComeFirstServed()
        self._shared_prefixes, self._owed_room = SharedPrefixes(self.kv_cache, limits.page_size), OwedRoom(limits)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # those that have a slot, in the order in which they got it
        self._starts: list[SlotStart] = []  # for the next step to tell the ranks
        self._loading: deque[Sequence] = deque()  # from the host cache, in the order in which that will be done
        self._at_edges: list[Sequence] = []  # the last step may leave them at an edge between pages: see `_note_edges`
        self._micro_batches = MicroBatches(num_stages) if num_stages > 1 else None
        self._unkept: list[Unkept] = []  # for the next step to tell the ranks
        self._steps_in_flight = 0
        self._numbers = count()

    def follow(self, settings: Scheduling) -> None:
        """Until the first call it schedules for a batch: in order of arrival, and in whole chunks."""
        if not isinstance(self._policy, FairShares):
            self._policy = FairShares(self._work_tokens)
        self._policy.priority_between_keys = settings.priority_between_keys
        if self.target:
            self.target.set(settings.target_step_s)

    def add(self, sequence: Sequence) -> None:
        sequence.number = next(self._numbers)
        self.live[sequence.request.id] = sequence
        self._waiting.append(sequence)
        if self.target and self.target.is_set:
            self.target.note_prompt(self._work_tokens(sequence))

    def end(self, sequence: Sequence) -> None:
        """The one way out, whatever the reason. The sequence's memory is freed once nothing holds it."""
        if sequence.has_ended:
            return
        if sequence.cache.slot is None:
            self._waiting.remove(sequence)
        else:
            self._running.remove(sequence)
        sequence.status = Status.ENDED
        self._shared_prefixes.remove(sequence)
        self._owed_room.forget(sequence)
        if self.drafter:
            self.drafter.remove(sequence)
        if self.images:
            self.images.remove(sequence)
        self._free_if_done(sequence)

    def hold(self, sequence: Sequence, holder: Holder) -> None:
        """Keeps the sequence's memory, even after it has ended, until the holder lets go."""
        sequence.holders.append(holder)

    def let_go(self, sequence: Sequence, holder: Holder) -> None:
        sequence.holders.remove(holder)
        self._free_if_done(sequence)

    def receive(self, sequence: Sequence, first_token_id: int) -> None:
        """All of the prompt's KV has arrived from a prefill replica, and is known to be intact."""
        sequence.status = Status.CATCHING_UP  # with the first token, which no step here has computed
        sequence.scheduled = sequence.computed = len(sequence.tokens)
        sequence.tokens.append(first_token_id)
        self.kv_cache.publish(sequence.cache, 0, sequence.computed)

    def host_advanced(self, progress: HostProgress) -> None:
        """Takes in how far the slowest rank is with the host cache's copies."""
        self.kv_cache.host.advance(progress)
        while self._loading and not self._loading[0].cache.is_loading:
            sequence = self._loading.popleft()
            if sequence.status is Status.LOADING:
                sequence.status = Status.CATCHING_UP
            self.let_go(sequence, Holder.LOADER)

    def backlog(self) -> list[int]:
        """For each prompt, the known tokens that this replica must compute and has planned no step for."""
        is_behind = (Status.WAITING, Status.LOADING, Status.CATCHING_UP)
        backlog = []
        for sequence in self.live.values():
            if sequence.status in is_behind:
                awaited_tokens = sequence.awaited_prefix.num_tokens if sequence.awaited_prefix else 0
                backlog.append(min(self._work_tokens(sequence), len(sequence.tokens) - awaited_tokens))
        return backlog

    def plan(self, token_budget: TokenBudget = no_token_budget) -> ScheduledBatch | None:
        """The next step. None if there is no work, or the steps in flight must complete first."""
        if self.images:
            self.images.begin_step()
        # Attention weighs a page's unused positions by zero, so a NaN left there would spoil the page's next owner.
        if pages := self.kv_cache.take_pages_to_scrub():
            return self._plan_upkeep(pages)
        batch = self._plan_tokens(token_budget)
        if batch is None and (self._at_edges or self._unkept) and not self._steps_in_flight:
            return self._plan_upkeep(scrubbed_pages=[])
        return batch

    def complete(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> list[Token]:
        """Takes in a step's samples, and returns its new tokens. Steps complete in the order of their planning."""
        self._steps_in_flight -= 1
        for sequence, checkpoint in batch.snapshots:
            self.kv_cache.settle_snapshot(sequence.cache, checkpoint, sequence.computed)
            self.let_go(sequence, Holder.SNAPSHOT)
        self.kv_cache.return_scrubbed(batch.step.scrubbed_pages)
        if self._micro_batches and self.limits.has_state and output.accepted is not None:
            self._note_unkept(batch.sequences[: batch.step.num_fed_back], output.accepted)
        tokens = self._take_samples(batch, output) if batch.sequences else []
        for sequence in batch.restored:
            self.let_go(sequence, Holder.STEP)
        return tokens

    def _take_samples(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> list[Token]:
        if output.prompt_scores is not None:
            for sequence in keep_scores(batch, output.prompt_scores):
                self._handle_non_finite(sequence, is_fatal=True)
        if not math.isfinite(sum(output.logprobs)):
            for sequence, is_kept in non_finite_samples(batch, output):
                self._handle_non_finite(sequence, is_fatal=is_kept)
        kept_lens = batch.step.query_lens if output.accepted is None else self._settle_drafts(batch, output.accepted)
        if self.drafter and batch.step.num_fed_back:
            self.drafter.learn(batch, output.accepted)

        tokens, page_size = [], self.limits.page_size
        token_ids, logprobs, top_logprobs = output.token_ids, output.logprobs, output.top_logprobs
        first_samples = range(0, len(token_ids), len(token_ids) // len(kept_lens))
        # This loop bounds the rate of a full replica, so its usual case makes as few calls as it can.
        for sequence, sample, kept_len in zip(batch.sequences, first_samples, kept_lens, strict=True):
            length = sequence.computed + kept_len
            # A step that computes `length` tokens samples the one after them, which is new unless the prompt goes on.
            while sequence.status is not _ENDED and len(sequence.tokens) <= length:
                top = top_logprobs[sample] if top_logprobs else None
                token = sequence.append(token_ids[sample], logprobs[sample], top)
                tokens.append(token)
                if token.finish_reason or token.index + 1 == sequence.max_tokens:
                    self.end(sequence)
                sample += 1
            if length % page_size < kept_len:  # it has filled a page
                self.kv_cache.publish(sequence.cache, sequence.computed, length)
            sequence.computed = length
            sequence.holders.remove(_STEP)
            if sequence.status is _ENDED:
                self._free_if_done(sequence)
        return tokens

    def _plan_tokens(self, token_budget: TokenBudget) -> ScheduledBatch | None:
        without_room = self._grow()
        if without_room is None:
            return None
        decoding = [sequence for sequence in self._running if sequence.status is _DECODING and sequence.wants_step]
        if without_room:
            decoding = [sequence for sequence in decoding if sequence not in without_room]
        if decoding and self.target:
            self.target.note_stream()
        if self._micro_batches:
            decoding = self._micro_batches.choose(decoding)
        chunks = []
        if self._waiting or len(decoding) < len(self._running):
            budget = ChunkBudget(self.limits.max_prefill_tokens, token_budget, self.target, decoding)
            chunks = [] if budget.is_spent else self._choose_chunks(budget)
        if not decoding and not chunks:
            return self._plan_upkeep(scrubbed_pages=[]) if self.images and self.images.has_planned else None

        if not self.drafter or not decoding:
            return self._schedule(decoding, [1] * len(decoding), chunks, drafts=None)
        return self._plan_drafts(self.drafter, decoding, chunks)

    def _plan_drafts(self, drafter: Drafter, decoding: list[Sequence], chunks: list[Chunk]) -> ScheduledBatch | None:
        """Only in a step of nothing but drafts does the device work out the positions. Any other needs true lengths."""
        in_flight = [sequence.drafts_in_flight for sequence in decoding]
        if any(in_flight) and not all(map(_fits_verify_step, chunks)):
            return None
        counts, copied = [], []
        for sequence, choice in zip(decoding, drafter.choose(decoding, chunks), strict=True):
            counts.append(num_drafts := choice.num_drafts and self._make_room_for_drafts(sequence, choice.num_drafts))
            copied.append(drafter.copy(sequence, num_drafts) if num_drafts and choice.is_copied else [])
        if not any(counts):
            return None if any(in_flight) else self._schedule(decoding, [1] * len(decoding), chunks, drafts=None)
        for sequence, num_drafts in zip(decoding, counts, strict=True):
            sequence.drafts_in_flight += num_drafts
        return self._schedule(decoding, [1 + num_drafts for num_drafts in counts], chunks, Drafts(in_flight, copied))

    def _schedule(
        self, decoding: list[Sequence], decode_lens: list[int], chunks: list[Chunk], drafts: Drafts | None
    ) -> ScheduledBatch:
        """Commits to a step: moves its sequences on, holds their memory, and writes down what the ranks must do."""
        snapshots = self._take_snapshots()
        for sequence, query_len in zip(decoding, decode_lens, strict=True):
            sequence.scheduled += query_len
            sequence.holders.append(_STEP)
        if self.limits.num_checkpoints:
            self._note_edges(decoding)
        sequences, query_lens = list(decoding), list(decode_lens)
        token_ids: list[int] = []
        next_token_ids: list[int | None] = []
        for sequence, num_tokens in chunks:
            sequences.append(sequence)
            query_lens.append(num_tokens)
            input_ids = sequence.tokens[sequence.scheduled : sequence.scheduled + num_tokens + 1].tolist()
            if self.images:
                self.images.substitute(sequence, sequence.scheduled, input_ids)
            sequence.scheduled += num_tokens
            sequence.holders.append(_STEP)
            self.kv_cache.save_state(sequence.cache, sequence.scheduled)
            if sequence.num_unscheduled:
                next_token_ids.append(input_ids.pop())
            else:
                next_token_ids.append(None)
                sequence.status = _DECODING
            token_ids += input_ids

        step = SchedulerOutput(
            starts=[],
            new_pages=[],
            slots=[slot for sequence in sequences if (slot := sequence.cache.slot) is not None],
            query_lens=query_lens,
            lengths=[sequence.scheduled for sequence in sequences],
            num_fed_back=len(decoding),
            token_ids=token_ids,
            top_logprobs=max([sequence.request.sampling.top_logprobs for sequence in sequences]),
            processes_logits=any(
                sequence.processes_logits for sequence in sequences if sequence.request.logits_processing
            ),
            next_token_ids=next_token_ids,
            drafts=drafts,
            fed_back_ids=[sequence.tokens[-1] for sequence in decoding] if self._micro_batches else [],
        )
        return self._with_updates(step, sequences, chunks, snapshots)

    def _plan_upkeep(self, scrubbed_pages: list[int]) -> ScheduledBatch:
        step = upkeep_step(self.limits.max_num_seqs, scrubbed_pages)
        return self._with_updates(step, sequences=[], chunks=[], snapshots=self._take_snapshots())

    def _with_updates(
        self, step: SchedulerOutput, sequences: list[Sequence], chunks: list[Chunk], snapshots: list[Snapshot]
    ) -> ScheduledBatch:
        """Adds all that the ranks have not been told yet, and counts the step as in flight."""
        step.encodes, encoded = self.images.commit() if self.images else ([], [])
        if chunks or encoded:
            self._policy.served(chunks + encoded)
        step.starts, self._starts = self._starts, []
        step.new_pages, step.restores, step.saves = self.kv_cache.take_updates()
        for sequence, checkpoint in snapshots:
            assert sequence.cache.slot is not None
            step.snapshots.append(StateSnapshot(sequence.cache.slot, checkpoint))
        restored = []
        if step.restores:
            restored_slots = {restore.slot for restore in step.restores}
            restored = [sequence for sequence in self.live.values() if sequence.cache.slot in restored_slots]
            for sequence in restored:
                self.hold(sequence, Holder.STEP)
        for unkept in self._unkept:
            step.kept.append(unkept.counts)
            restored += unkept.sequences
        self._unkept = []
        self._steps_in_flight += 1
        return ScheduledBatch(step, sequences, plan_scores(step, chunks), restored, snapshots, encoded)

    def _note_edges(self, decoding: list[Sequence]) -> None:
        """A reply's state is saved at each edge between pages, so that the next turn need not compute the reply again.

        The next step copies it before it begins, which keeps this one in its graph. No draft is accepted past an edge,
        but only this step's result will say which of the sequences with drafts have stopped at one.
        """
        for sequence in filter(self._may_be_at_edge, decoding):
            self._at_edges.append(sequence)
            self.hold(sequence, Holder.SNAPSHOT)

    def _note_unkept(self, verified: list[Sequence], accepted: list[int]) -> None:
        """The next step moves their state on the earlier stages, and takes over this hold."""
        self._unkept.append(Unkept(verified, [1 + count for count in accepted[: len(verified)]]))
        for sequence in verified:
            self.hold(sequence, Holder.STEP)

    def _may_be_at_edge(self, sequence: Sequence) -> bool:
        return sequence.scheduled % self.limits.page_size <= sequence.drafts_in_flight

    def _take_snapshots(self) -> list[Snapshot]:
        snapshots, sequences, self._at_edges = [], self._at_edges, []
        for sequence in sequences:
            if self._micro_batches and not sequence.is_settled:  # the earlier stages may not have moved its state yet
                self._at_edges.append(sequence)
            elif (checkpoint := self.kv_cache.take_snapshot_checkpoint()) is None:
                self.let_go(sequence, Holder.SNAPSHOT)
            else:
                snapshots.append(Snapshot(sequence, checkpoint))
        return snapshots

    def _work_tokens(self, sequence: Sequence) -> int:
        """How many of its known tokens this replica has yet to compute, if the cache stays as it is."""
        if sequence.status is Status.WAITING_TO_RECEIVE:
            return 0
        if sequence.status is Status.WAITING:
            return len(sequence.tokens) - self.kv_cache.cached_tokens(sequence.cache, sequence.reusable_tokens)
        return sequence.num_unscheduled

    def _choose_chunks(self, budget: ChunkBudget) -> list[Chunk]:
        """Shares the budget out in the policy's order. Returns the chunks with the shortest first.

        A waiting sequence gets its memory only when its turn comes. One that awaits a prefix passes its turn on.
        """
        planned_tokens: Counter[Sequence] = Counter()
        followers: set[Sequence] = set()
        needing_tower: list[Sequence] = []
        num_running_before, may_start = len(self._running), True
        waiting = takewhile(lambda _: may_start, self._waiting)
        for sequence, share in self._turns(waiting):
            if sequence.cache.slot is None:
                if not may_start:
                    continue
                if leader := self._shared_prefixes.leader_of(sequence):
                    followers.add(sequence)
                    may_start = len(self._running) + len(followers) < self.limits.max_num_seqs
                    sequence = leader
                elif self._needs_tower(sequence):
                    needing_tower.append(sequence)
                elif not self._start(sequence):
                    self._owed_room.note_no_room(sequence)
                    may_start = sequence is self._owed_room.sequence
            if sequence.status is _CATCHING_UP and sequence.wants_step:
                start = sequence.scheduled + planned_tokens[sequence]
                stop = self.images.plan(sequence, budget, share) if self.images else len(sequence.tokens)
                if start < stop:
                    planned_tokens[sequence] += budget.take(start, stop - start, share)
                if budget.is_spent:
                    break
        # They leave the queue only now, because the policy may have been iterating over it.
        for sequence in self._running[num_running_before:]:
            self._waiting.remove(sequence)
        for sequence in dict.fromkeys(needing_tower):
            self.needing_tower.append(sequence)
            self.end(sequence)
        if self.limits.has_state and any(other.num_unscheduled > tokens for other, tokens in planned_tokens.items()):
            self._plan_forks()
        chunks = [Chunk(sequence, num_tokens) for sequence, num_tokens in planned_tokens.items() if num_tokens]
        return sorted(chunks, key=lambda chunk: chunk.num_tokens)

    def _turns(self, waiting: Iterable[Sequence]) -> Iterator[Turn]:
        """The sequence that is owed room is offered that first, and has no other turn until it has started."""
        catching_up = [other for other in self._running if other.status is _CATCHING_UP and other.wants_step]
        if (owed := self._owed_room.sequence) and _may_start(owed):
            yield Turn(owed, share=0)
        waiting = (other for other in waiting if _may_start(other) and other is not self._owed_room.sequence)
        yield from self._policy.turns(chain(catching_up, waiting))

    def _plan_forks(self) -> None:
        """A leader must save its state as it passes a shared prefix's end, which may be before the other's turn."""
        for sequence in islice(self._waiting, self.limits.max_num_seqs - len(self._running)):
            self._shared_prefixes.leader_of(sequence)

    def _needs_tower(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence would have to compute an image's tokens, on a replica that can't."""
        images = sequence.request.images
        if self.images or not images or sequence.status is Status.WAITING_TO_RECEIVE:
            return False
        return not self.kv_cache.has_prefix(sequence.cache, sequence.reusable_tokens, images[-1].stop)

    def _start(self, sequence: Sequence) -> bool:
        """False if there is no room for it."""
        if not self._owed_room.allows(sequence):
            return False
        is_received = sequence.status is Status.WAITING_TO_RECEIVE
        host_hit_pages = self.kv_cache.host_hit_pages
        cached_tokens = self.kv_cache.allocate(sequence.cache, sequence.reusable_tokens, is_received)
        if cached_tokens is None:
            return False
        assert sequence.cache.slot is not None
        sequence.status = Status.RECEIVING if is_received else Status.CATCHING_UP
        if sequence.cache.is_loading:
            sequence.status = Status.RECEIVING if is_received else Status.LOADING
            self.hold(sequence, Holder.LOADER)
            self._loading.append(sequence)
        sequence.scheduled = sequence.computed = cached_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached_tokens
            sequence.host_cached_tokens = (self.kv_cache.host_hit_pages - host_hit_pages) * self.limits.page_size
        self._starts.append(SlotStart(sequence.cache.slot, sequence.request.sampling))
        self._running.append(sequence)
        self._shared_prefixes.add(sequence)
        self._owed_room.note_start(sequence)
        if self.drafter:
            self.drafter.add(sequence)
        if self.images and not is_received:
            self.images.add(sequence)
        return True

    def _grow(self) -> list[Sequence] | None:
        """Adds a page to each decoding sequence that has filled its last one, and preempts others if need be.

        Returns those that sit this step out, because a store is about to free a page. Only a sequence that no step
        holds can be preempted, so None asks for the steps in flight to complete first.
        """
        page_size, without_room = self.limits.page_size, []
        full = [sequence for sequence in self._running if sequence.scheduled == len(sequence.cache.pages) * page_size]
        for sequence in full:
            # It may itself be the victim, and is then no longer decoding.
            while sequence.status is _DECODING and sequence.wants_step and not self.kv_cache.add_page(sequence.cache):
                if self.kv_cache.host.count_pages_only_being_stored():
                    without_room.append(sequence)
                    break
                if self._steps_in_flight or self._at_edges or self._unkept:
                    return None
                preemptible = [other for other in self._running if other.status in (_CATCHING_UP, _DECODING)]
                self._preempt(self._policy.choose_victim(preemptible))
        return without_room

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and will catch up with them again from whatever is still cached."""
        self.preemptions += 1
        self._running.remove(sequence)
        self._shared_prefixes.remove(sequence)
        self._owed_room.forget(sequence)
        if self.images:
            self.images.remove(sequence)
        self.kv_cache.free(sequence.cache)
        sequence.status = Status.WAITING
        sequence.scheduled = sequence.computed = 0
        self._waiting.appendleft(sequence)

    def _make_room_for_drafts(self, sequence: Sequence, max_drafts: int) -> int:
        """Returns how many drafts the sequence gets. They take a page if one is to be had, and never preempt."""
        first_position, page_size = sequence.scheduled + 1, self.limits.page_size  # after the token that is fed back
        stop = min(first_position + max_drafts, sequence.max_scheduled)
        if stop > len(sequence.cache.pages) * page_size:
            self.kv_cache.add_page(sequence.cache)
            stop = min(stop, len(sequence.cache.pages) * page_size)
        return stop - first_position

    def _settle_drafts(self, batch: ScheduledBatch, accepted: list[int]) -> list[int]:
        """Takes the rejected drafts out of the scheduled tokens. Returns how many tokens each sequence keeps."""
        kept_lens = list(batch.step.query_lens)
        for index, sequence in enumerate(batch.sequences[: batch.step.num_fed_back]):
            num_drafts, num_accepted = kept_lens[index] - 1, accepted[index]
            kept_lens[index] = 1 + num_accepted
            sequence.drafts_in_flight -= num_drafts
            sequence.scheduled -= num_drafts - num_accepted
            if sequence.status is not _ENDED:
                self.drafted_tokens += num_drafts
                self.accepted_tokens += num_accepted
        for sequence in [sequence for sequence in self._at_edges if not self._may_be_at_edge(sequence)]:
            self._at_edges.remove(sequence)
            self.let_go(sequence, Holder.SNAPSHOT)
        return kept_lens

    def _handle_non_finite(self, sequence: Sequence, is_fatal: bool) -> None:
        """Some of its logits were not finite. That ends it, unless they were only those after a rejected draft."""
        self.kv_cache.taint(sequence.cache)
        if is_fatal and not sequence.has_ended:
            self.not_finite.append(sequence)
            self.end(sequence)

    def _free_if_done(self, sequence: Sequence) -> None:
        if sequence.has_ended and not sequence.holders:
            self.kv_cache.free(sequence.cache)
            del self.live[sequence.request.id]
            if not self.live and (leaked := self.kv_cache.pages_in_use):
                raise RuntimeError(f"{leaked} pages leaked: they are in use with no request left")


def _may_start(sequence: Sequence) -> bool:
    """One whose grammar is not ready would only hold memory, unless that is for a transfer."""
    return not sequence.paused or sequence.status is Status.WAITING_TO_RECEIVE


def _fits_verify_step(chunk: Chunk) -> bool:
    """A step of drafts alone can take one known token too, if that neither saves a state nor scores a prompt."""
    sequence = chunk.sequence
    return chunk.num_tokens == 1 and not sequence.cache.unsaved_edges and not sequence.unscored
