"""Keeps a replica within the watts that Admission allows it, by pausing between steps and shortening chunks. No torch.

Each bound, on the replica and on each GPU, is a bucket of joules above idle that fills at the allowed rate. A step
needs all of them out of debt, and takes its predicted joules from each. What the counters then show beyond the
predictions is taken too, or given back, so a wrong prediction matters only until the next few readings.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from glm_ray.config.settings import POWER_WINDOW_S, PROMPT_POWER_SHARE
from glm_ray.ipc.power import Allowance, GpuAllowance, GpuReading, Power
from glm_ray.power.energy import EnergyModel, Terms
from glm_ray.scheduler.batch import ScheduledBatch
from glm_ray.scheduler.scheduler import Scheduler, TokenBudget, no_token_budget

_BURST_SHARE = 0.01  # of a window's energy: the most that one chunk runs ahead of the allowance
_BUCKET_BURSTS = 2.5
_DEBT_BURSTS = 20
_MIN_ROWS = 128
_LONGEST_PAUSE_S = 1.0  # no budget stops a stream altogether
_SETTLING_S = 0.2  # spreads a correction, since the counter's moments are not known exactly
_COUNTER_LAG_S = 0.05
_LEARNING_PERIOD_S = 1.0
_RECENT_S = 0.3
_REFILL_S = 0.3
_BACKLOG_S = 2.0  # of prompts. The rest wait in Admission's queue, where priority and deadlines apply


@dataclass
class _Bucket:
    """A GPU's is multiplied by the number of GPUs, so that all are in the replica's joules."""

    watts: float = math.inf
    joules: float = 0.0
    unsettled_joules: float = 0.0


class _Rate:
    def __init__(self, window_s: float) -> None:
        self._window_s, self._total = window_s, 0.0
        self._entries: deque[tuple[float, float]] = deque()

    def add(self, now_s: float, amount: float) -> None:
        self._entries.append((now_s, amount))
        self._total += amount

    def per_second(self, now_s: float) -> float:
        while self._entries and self._entries[0][0] <= now_s - self._window_s:
            self._total -= self._entries.popleft()[1]
        return max(0.0, self._total / self._window_s) if self._entries else 0.0


class Governor:
    def __init__(self, model: EnergyModel, gpus: list[GpuReading], clock: Callable[[], float] = time.monotonic) -> None:
        self._model, self._clock = model, clock
        self._gpus = self._unread = gpus
        self._is_metered = True
        self._allowed = {gpu.id: GpuAllowance(math.inf, 1.0, gpu.idle_watts) for gpu in gpus}
        self._total, self._by_gpu = _Bucket(), {gpu.id: _Bucket() for gpu in gpus}
        self._buckets = [self._total, *self._by_gpu.values()]
        self._watts = self._burst_joules = self._chunk_joules = math.inf
        self._prompt_joules = 0.0  # below zero until the streams have had their share for the last chunk
        self._has_spare = True
        self._in_flight: deque[Terms] = deque()
        self._unmeasured: deque[tuple[float, Terms]] = deque()  # steps that the counters don't show yet, by their end
        self._lesson, self._lesson_joules = Terms(), 0.0
        self._filled_at_s = self._learnt_at_s = self._stepped_at_s = self._prompted_at_s = clock()
        self._predicted, self._streamed, self._tokens = _Rate(_RECENT_S), _Rate(_RECENT_S), _Rate(POWER_WINDOW_S)

    @property
    def is_pacing(self) -> bool:
        return self._watts < math.inf

    def allow(self, allowance: Allowance) -> None:
        self._fill()
        self._allowed = allowance.gpus
        by_gpu = [allowance.gpus[gpu_id].watts * len(self._gpus) for gpu_id in self._by_gpu]
        for bucket, watts in zip(self._buckets, [allowance.watts, *by_gpu], strict=True):
            if watts < bucket.watts == math.inf:  # a new bound pays for the steps that it came too late to hold
                bucket.joules = -sum(map(sum, self._in_flight)) - sum(sum(terms) for _, terms in self._unmeasured)
            bucket.watts = watts
        self._watts = min(bucket.watts for bucket in self._buckets)
        idle_watts = sum(each.idle_watts * each.share for each in allowance.gpus.values())
        self._burst_joules = (self._watts + idle_watts) * POWER_WINDOW_S * _BURST_SHARE
        # The allowance flows on while a chunk runs, so near the GPUs' limits even a long one runs little ahead.
        fastest_watts = sum(gpu.limit_watts - gpu.idle_watts for gpu in self._gpus)
        self._chunk_joules = self._burst_joules / max(0.1, 1 - self._watts / max(1.0, fastest_watts))

    def read(self, gpus: list[GpuReading]) -> None:
        """Only the latest counts: those that came during a long step don't line up with its end."""
        self._unread = gpus

    def permit(self, scheduler: Scheduler) -> TokenBudget | None:
        """How many prompt rows the next step may have. None: there may be no step yet."""
        self._fill()
        if not self.is_pacing or not scheduler.live:
            return no_token_budget
        now_s, joules = self._filled_at_s, self._lowest_joules()
        if joules < 0 and now_s - self._stepped_at_s < _LONGEST_PAUSE_S:
            return None
        # Prompts get what the streams leave, and otherwise their share.
        self._has_spare = joules >= self._burst_joules / 2
        if self._has_spare or self._prompt_joules >= 0 or now_s - self._prompted_at_s > _LONGEST_PAUSE_S:
            return self._most_rows
        return _no_rows

    def launched(self, plan: ScheduledBatch) -> None:
        step, now_s = plan.step, self._clock()
        terms, by_sequence = self._model.predict(step)
        for sequence, joules in zip(plan.sequences, by_sequence, strict=False):  # a scrub's row is nobody's
            sequence.joules += joules
        self._in_flight.append(terms)
        total, for_prompts = sum(terms), sum(by_sequence[step.num_fed_back :])
        for bucket in self._buckets:
            bucket.joules -= total
        earned = (total - for_prompts) * PROMPT_POWER_SHARE / (1 - PROMPT_POWER_SHARE)
        takes_share = for_prompts and not self._has_spare
        self._prompt_joules = -for_prompts if takes_share else min(0.0, self._prompt_joules + earned)
        self._stepped_at_s, self._prompted_at_s = now_s, now_s if for_prompts else self._prompted_at_s
        self._predicted.add(now_s, total)
        self._streamed.add(now_s, total - for_prompts)
        self._tokens.add(now_s, sum(step.query_lens))

    def completed(self) -> None:
        terms = self._in_flight.popleft()
        if self._is_metered:
            self._unmeasured.append((self._clock(), terms))

    def report(self, scheduler: Scheduler) -> Power:
        """It asks for what it uses, and for what would soon bring its lowest bucket to half full."""
        now_s, room_tokens = self._clock(), None
        wanted_watts = predicted_watts = self._predicted.per_second(now_s)
        if self.is_pacing:
            watts = max(self._watts * PROMPT_POWER_SHARE, self._watts - self._streamed.per_second(now_s))
            room_tokens = 1 + int(watts * _BACKLOG_S / self._model.token_joules(0)) - scheduler.backlog_tokens()
            wanted_watts += (self._burst_joules * _BUCKET_BURSTS / 2 - self._lowest_joules()) / _REFILL_S
        rates = predicted_watts, max(0.0, wanted_watts), self._tokens.per_second(now_s)
        return Power(self._gpus, self._is_metered, *rates, room_tokens)

    def _lowest_joules(self) -> float:
        return min(bucket.joules for bucket in self._buckets)

    def _most_rows(self, context_tokens: int) -> int:
        return max(_MIN_ROWS, int(self._chunk_joules / self._model.token_joules(context_tokens)))

    def _fill(self) -> None:
        if self._unread is not self._gpus:
            self._measure()
        now_s = self._clock()
        elapsed_s, self._filled_at_s = now_s - self._filled_at_s, now_s
        settled = -math.expm1(-elapsed_s / _SETTLING_S)
        for bucket in self._buckets:
            if bucket.watts == math.inf:
                bucket.joules, bucket.unsettled_joules = math.inf, 0.0
                continue
            joules = bucket.joules + bucket.watts * elapsed_s - bucket.unsettled_joules * settled
            bucket.unsettled_joules *= 1 - settled
            deepest = -max(_DEBT_BURSTS * self._burst_joules, 2 * self._chunk_joules)
            bucket.joules = min(max(joules, deepest), _BUCKET_BURSTS * self._burst_joules)

    def _measure(self) -> None:
        """Without readings the predictions stand as they are."""
        before, was_metered, self._is_metered = self._gpus, self._is_metered, bool(self._unread)
        self._gpus = self._unread = self._unread or before
        if self._gpus == before and self._is_metered:
            return
        predicted, counted_s = 0.0, fmean(gpu.at_s for gpu in self._gpus) - _COUNTER_LAG_S
        while self._unmeasured and self._unmeasured[0][0] <= counted_s:
            _, terms = self._unmeasured.popleft()
            predicted, self._lesson = predicted + sum(terms), self._lesson.plus(terms)
        if not (was_metered and self._is_metered) or any(new.joules < old.joules for old, new in self._since(before)):
            self._forget_lesson()
            return
        total = 0.0
        for old, new in self._since(before):
            allowed = self._allowed[new.id]
            joules = allowed.share * (new.joules - old.joules - allowed.idle_watts * (new.at_s - old.at_s))
            self._by_gpu[new.id].unsettled_joules += joules * len(before) - predicted
            total += joules
        self._total.unsettled_joules += total - predicted
        self._lesson_joules += total
        if (elapsed_s := self._clock() - self._learnt_at_s) >= _LEARNING_PERIOD_S:
            # Under a light load, the error in the idle draw would be taken for the steps' energy.
            noise_joules = elapsed_s * sum(each.idle_watts * each.share for each in self._allowed.values()) / 3
            if any(self._lesson) and max(sum(self._lesson), self._lesson_joules) > noise_joules:
                self._model.learn(self._lesson, self._lesson_joules)
            self._forget_lesson()

    def _since(self, before: list[GpuReading]) -> list[tuple[GpuReading, GpuReading]]:
        return list(zip(before, self._gpus, strict=True))

    def _forget_lesson(self) -> None:
        self._lesson, self._lesson_joules, self._learnt_at_s = Terms(), 0.0, self._clock()


def _no_rows(context_tokens: int) -> int:
    return 0
