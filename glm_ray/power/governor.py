"""Keeps a replica within the watts that Admission allows it, by pausing between steps and shortening chunks. No torch.

Each bound, on the replica and on each GPU, is a bucket of joules above idle that fills at the allowed rate. A step
needs all of them out of debt, and takes its predicted joules from each. What the counters then show beyond the
predictions is taken too, or given back, so a wrong prediction matters only until the next few readings.

A "burst" is how far one chunk may run ahead of the allowance. The buckets' sizes are multiples of it.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from glm_ray.config.settings import POWER_WINDOW_S, PROMPT_POWER_SHARE
from glm_ray.ipc.power import Allowance, GpuAllowance, GpuReading, Power
from glm_ray.ipc.requests import SHORT_TURN_TOKENS
from glm_ray.power.energy import EnergyModel, Terms
from glm_ray.scheduler.batch import ScheduledBatch
from glm_ray.scheduler.budget import TokenBudget, no_token_budget
from glm_ray.scheduler.scheduler import Scheduler

_BURST_SHARE = 0.01  # of the energy of a budget's window
_BUCKET_BURSTS = 2.5
_DEBT_BURSTS = 20
_MIN_CHUNK_TOKENS = 128
_LONGEST_PAUSE_S = 1.0  # so that no budget stops a stream altogether
_SETTLING_S = 0.2  # a correction is spread over this long, since it is not known exactly when a counter moved
_COUNTER_LAG_S = 0.05
_LEARNING_PERIOD_S = 1.0
_RECENT_S = 0.3
_REFILL_S = 0.3  # it asks for the watts that would bring its lowest bucket to half full in this time
_BACKLOG_S = 2.0  # of prompts. The rest wait in Admission's queue, where priority and deadlines apply


@dataclass
class _Bucket:
    """A GPU's is multiplied by the number of GPUs, so that all are in the replica's joules."""

    watts: float = math.inf
    joules: float = 0.0  # below zero, it is in debt
    unsettled_joules: float = 0.0  # measured beyond the predictions, and not yet taken out


class _CompletedStep(NamedTuple):
    completed_at_s: float
    predicted: Terms


class _Amount(NamedTuple):
    at_s: float
    amount: float


class _Rate:
    """An amount per second, over a sliding window."""

    def __init__(self, window_s: float) -> None:
        self._window_s, self._total = window_s, 0.0
        self._entries: deque[_Amount] = deque()

    def add(self, now_s: float, amount: float) -> None:
        self._entries.append(_Amount(now_s, amount))
        self._total += amount

    def per_second(self, now_s: float) -> float:
        while self._entries and self._entries[0].at_s <= now_s - self._window_s:
            self._total -= self._entries.popleft().amount
        return max(0.0, self._total / self._window_s) if self._entries else 0.0


class Governor:
    def __init__(self, model: EnergyModel, gpus: list[GpuReading], clock: Callable[[], float] = time.monotonic) -> None:
        self._model, self._clock = model, clock
        self._gpus = self._newest_gpus = gpus  # the readings that have been accounted for, and the latest to come
        self._is_metered = True
        self._allowed = {gpu.id: GpuAllowance(math.inf, 1.0, gpu.idle_watts) for gpu in gpus}
        self._replica_bucket, self._gpu_buckets = _Bucket(), {gpu.id: _Bucket() for gpu in gpus}
        self._buckets = [self._replica_bucket, *self._gpu_buckets.values()]
        self._watts = math.inf  # of the tightest bound
        self._burst_joules = self._chunk_joules = math.inf
        self._prompt_credit_joules = 0.0  # below zero until the streams have had their share for the last chunk
        self._has_spare_joules = True  # the streams leave enough for a chunk
        self._in_flight: deque[Terms] = deque()
        self._unmeasured: deque[_CompletedStep] = deque()  # the counters don't show these yet
        # What the model will next learn from: the predicted and the measured energy of the same steps.
        self._period_predicted, self._period_measured_joules = Terms(), 0.0
        self._filled_at_s = self._period_started_s = self._last_step_at_s = self._last_chunk_at_s = clock()
        self._predicted_watts, self._stream_watts = _Rate(_RECENT_S), _Rate(_RECENT_S)
        self._tokens = _Rate(POWER_WINDOW_S)

    @property
    def is_pacing(self) -> bool:
        return self._watts < math.inf

    def allow(self, allowance: Allowance) -> None:
        self._fill()
        self._allowed = allowance.gpus
        gpu_watts = [allowance.gpus[gpu_id].watts * len(self._gpus) for gpu_id in self._gpu_buckets]
        for bucket, watts in zip(self._buckets, [allowance.watts, *gpu_watts], strict=True):
            if bucket.watts == math.inf and watts < math.inf:
                # A new bound pays for the steps that it came too late to hold back.
                bucket.joules = -sum(map(sum, self._in_flight)) - sum(sum(step.predicted) for step in self._unmeasured)
            bucket.watts = watts
        self._watts = min(bucket.watts for bucket in self._buckets)
        self._burst_joules = (self._watts + self._idle_watts()) * POWER_WINDOW_S * _BURST_SHARE
        # The allowance flows on while a chunk runs, so near the GPUs' limits even a long one runs little ahead.
        max_watts = sum(gpu.max_watts_above_idle for gpu in self._gpus)
        share_ahead = max(0.1, 1 - self._watts / max(1.0, max_watts))
        self._chunk_joules = self._burst_joules / share_ahead

    def read(self, gpus: list[GpuReading]) -> None:
        """Only the latest readings count, because those that came during a long step don't line up with its end."""
        self._newest_gpus = gpus

    def permit(self, scheduler: Scheduler) -> TokenBudget | None:
        """How many prompt tokens the next step may have. None: there may be no step yet."""
        self._fill()
        if not self.is_pacing or not scheduler.live:
            return no_token_budget
        now_s, joules = self._filled_at_s, self._lowest_joules()
        if joules < 0 and now_s - self._last_step_at_s < _LONGEST_PAUSE_S:
            return None
        # Prompts get what the streams leave, and otherwise their share.
        self._has_spare_joules = joules >= self._burst_joules / 2
        is_overdue = now_s - self._last_chunk_at_s > _LONGEST_PAUSE_S
        if self._has_spare_joules or self._prompt_credit_joules >= 0 or is_overdue:
            return self._max_chunk_tokens
        return _no_chunks

    def launched(self, batch: ScheduledBatch) -> None:
        step, now_s = batch.step, self._clock()
        terms, joules_by_sequence = self._model.predict(step)
        # Not strict, because a step that scrubs pages computes a token of no sequence.
        for sequence, joules in zip(batch.sequences, joules_by_sequence, strict=False):
            sequence.joules += joules
        self._in_flight.append(terms)
        step_joules, prompt_joules = sum(terms), sum(joules_by_sequence[step.num_fed_back :])
        for sequence, cost_tokens in batch.encoded:
            sequence.joules += (joules := cost_tokens * self._model.token_joules(0))
            prompt_joules += joules
        stream_joules = step_joules - prompt_joules
        for bucket in self._buckets:
            bucket.joules -= step_joules
        if prompt_joules and not self._has_spare_joules:
            self._prompt_credit_joules = -prompt_joules
        else:
            earned_joules = stream_joules * PROMPT_POWER_SHARE / (1 - PROMPT_POWER_SHARE)
            self._prompt_credit_joules = min(0.0, self._prompt_credit_joules + earned_joules)
        self._last_step_at_s = now_s
        if prompt_joules:
            self._last_chunk_at_s = now_s
        self._predicted_watts.add(now_s, step_joules)
        self._stream_watts.add(now_s, stream_joules)
        self._tokens.add(now_s, sum(step.query_lens))

    def completed(self) -> None:
        terms = self._in_flight.popleft()
        if self._is_metered:
            self._unmeasured.append(_CompletedStep(self._clock(), terms))

    def report(self, scheduler: Scheduler) -> Power:
        """It asks for what it uses, and for what would soon bring its lowest bucket to half full."""
        now_s, room_tokens, long_backlog_tokens = self._clock(), None, 0
        wanted_watts = predicted_watts = self._predicted_watts.per_second(now_s)
        if self.is_pacing:
            prompt_watts = max(self._watts * PROMPT_POWER_SHARE, self._watts - self._stream_watts.per_second(now_s))
            # At least one token, so that a replica with no backlog always takes a request.
            affordable_tokens = 1 + int(prompt_watts * _BACKLOG_S / self._model.token_joules(0))
            backlog = scheduler.backlog()
            room_tokens = affordable_tokens - sum(backlog)
            long_backlog_tokens = sum(tokens for tokens in backlog if tokens > SHORT_TURN_TOKENS)
            wanted_watts += (self._burst_joules * _BUCKET_BURSTS / 2 - self._lowest_joules()) / _REFILL_S
        return Power(
            gpus=self._gpus,
            is_metered=self._is_metered,
            predicted_watts=predicted_watts,
            wanted_watts=max(0.0, wanted_watts),
            tokens_per_s=self._tokens.per_second(now_s),
            prompt_room_tokens=room_tokens,
            long_backlog_tokens=long_backlog_tokens,
        )

    def _lowest_joules(self) -> float:
        return min(bucket.joules for bucket in self._buckets)

    def _idle_watts(self) -> float:
        """This replica's part of its GPUs' idle draw."""
        return sum(allowed.idle_watts * allowed.share for allowed in self._allowed.values())

    def _max_chunk_tokens(self, context_tokens: int) -> int:
        return max(_MIN_CHUNK_TOKENS, int(self._chunk_joules / self._model.token_joules(context_tokens)))

    def _fill(self) -> None:
        """Brings the buckets up to now."""
        if self._newest_gpus is not self._gpus:
            self._measure()
        now_s = self._clock()
        elapsed_s, self._filled_at_s = now_s - self._filled_at_s, now_s
        settled_share = -math.expm1(-elapsed_s / _SETTLING_S)
        for bucket in self._buckets:
            if bucket.watts == math.inf:
                bucket.joules, bucket.unsettled_joules = math.inf, 0.0
                continue
            joules = bucket.joules + bucket.watts * elapsed_s - bucket.unsettled_joules * settled_share
            bucket.unsettled_joules *= 1 - settled_share
            max_debt_joules = max(_DEBT_BURSTS * self._burst_joules, 2 * self._chunk_joules)
            bucket.joules = min(max(joules, -max_debt_joules), _BUCKET_BURSTS * self._burst_joules)

    def _measure(self) -> None:
        """Corrects the buckets by what the counters show. Without readings the predictions stand as they are."""
        old_gpus, was_metered = self._gpus, self._is_metered
        self._is_metered = bool(self._newest_gpus)
        self._gpus = self._newest_gpus = self._newest_gpus or old_gpus
        if self._gpus == old_gpus and self._is_metered:
            return
        counted_until_s = fmean(gpu.at_s + gpu.clock_offset_s for gpu in self._gpus) - _COUNTER_LAG_S
        predicted_joules = 0.0
        while self._unmeasured and self._unmeasured[0].completed_at_s <= counted_until_s:
            terms = self._unmeasured.popleft().predicted
            predicted_joules += sum(terms)
            self._period_predicted = self._period_predicted.plus(terms)
        readings = list(zip(old_gpus, self._gpus, strict=True))
        has_counter_reset = any(new.joules < old.joules for old, new in readings)
        if not was_metered or not self._is_metered or has_counter_reset:
            self._start_learning_period()
            return
        measured_joules = 0.0
        for old, new in readings:
            allowed = self._allowed[new.id]
            joules = allowed.share * (new.joules - old.joules - allowed.idle_watts * (new.at_s - old.at_s))
            self._gpu_buckets[new.id].unsettled_joules += joules * len(readings) - predicted_joules
            measured_joules += joules
        self._replica_bucket.unsettled_joules += measured_joules - predicted_joules
        self._period_measured_joules += measured_joules
        self._learn_if_due()

    def _learn_if_due(self) -> None:
        elapsed_s = self._clock() - self._period_started_s
        if elapsed_s < _LEARNING_PERIOD_S:
            return
        predicted, measured_joules = self._period_predicted, self._period_measured_joules
        # Under a light load, the error in the idle draw would be taken for the steps' energy.
        noise_joules = elapsed_s * self._idle_watts() / 3
        if any(predicted) and max(sum(predicted), measured_joules) > noise_joules:
            self._model.learn(predicted, measured_joules)
        self._start_learning_period()

    def _start_learning_period(self) -> None:
        self._period_predicted, self._period_measured_joules, self._period_started_s = Terms(), 0.0, self._clock()


def _no_chunks(context_tokens: int) -> int:
    return 0
