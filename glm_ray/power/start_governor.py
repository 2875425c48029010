"""Keeps a replica within its allowance while it loads and runs its preflight. No torch.

Nothing predicts what that work draws, so it is paused whenever the energy counters show a debt. It has then run on for
a moment, perhaps at the GPUs' limits, and the watts for that are held back in advance.
"""

import math
import time
from collections.abc import Callable

from glm_ray.config.settings import POWER_WINDOW_S
from glm_ray.ipc.power import Allowance, GpuAllowance, GpuReading, Power

# Both in seconds at a GPU's limit.
_CREDIT_S = 0.05  # the counter's moments are not known exactly, so a debt this small is no reason to pause
_OVERRUN_S = 0.45  # that, the counter's period and lag, a reading's period, and one layer of a long step
_RECENT_S = 0.3
_HEADROOM = 1.5  # it asks for this much more than it draws, so that steady work is never paused


class StartGovernor:
    def __init__(self, gpus: list[GpuReading], clock: Callable[[], float] = time.monotonic) -> None:
        self.may_work = False  # not before the first allowance
        self._gpus, self._clock = gpus, clock
        self._allowance: Allowance | None = None
        self._is_metered, self._watts = True, 0.0
        self._credit_joules: dict[str | None, float] = {gpu.id: _range_watts(gpu) * _CREDIT_S for gpu in gpus}
        self._credit_joules[None] = sum(self._credit_joules.values())  # of all together
        self._debt_joules = dict.fromkeys(self._credit_joules, 0.0)
        self._read_at_s = self._worked_at_s = clock()

    def allow(self, allowance: Allowance) -> None:
        self._allowance = allowance

    def read(self, gpus: list[GpuReading]) -> None:
        """Without telemetry, work counts as drawing the GPUs' limits."""
        now_s = self._clock()
        elapsed_s, self._read_at_s = now_s - self._read_at_s, now_s
        before, was_metered = self._gpus, self._is_metered
        self._gpus, self._is_metered = gpus or before, bool(gpus)
        if allowance := self._allowance:
            if gpus and was_metered:
                uses = {new.id: _use(old, new, allowance.gpus[new.id]) for old, new in zip(before, gpus, strict=True)}
            else:
                uses = {gpu.id: (_range_watts(gpu) * elapsed_s * self.may_work, elapsed_s) for gpu in before}
            self._charge(uses, allowance)
            if self.may_work:
                self._worked_at_s = now_s
            elif now_s - self._worked_at_s > POWER_WINDOW_S:  # the budget is too near the idle draw: crawl on
                self._debt_joules = dict.fromkeys(self._debt_joules, 0.0)
            self.may_work = all(debt <= self._credit_joules[bound] for bound, debt in self._debt_joules.items())

    def report(self) -> Power:
        most_watts = sum(map(_range_watts, self._gpus))
        recent_watts = max(0.0, self._watts)
        wanted_watts = recent_watts * _HEADROOM if self.may_work else most_watts
        wanted_watts += 2 * sum(map(_held_back_watts, self._gpus))
        return Power(self._gpus, self._is_metered, recent_watts, wanted_watts)

    def _charge(self, uses: dict[str, tuple[float, float]], allowance: Allowance) -> None:
        """`uses` has each GPU's joules above idle, and the seconds in which it drew them."""
        for gpu in self._gpus:
            self._settle(gpu.id, *uses[gpu.id], allowance.gpus[gpu.id].watts - _held_back_watts(gpu))
        joules = sum(joules for joules, _ in uses.values())
        seconds = sum(seconds for _, seconds in uses.values()) / len(uses)
        self._settle(None, joules, seconds, allowance.watts - sum(map(_held_back_watts, self._gpus)))
        self._watts += (joules - self._watts * seconds) / max(seconds, _RECENT_S)

    def _settle(self, bound: str | None, joules: float, seconds: float, allowed_watts: float) -> None:
        if allowed_watts == math.inf:
            self._debt_joules[bound] = 0.0
        else:
            self._debt_joules[bound] = max(0.0, self._debt_joules[bound] + joules - allowed_watts * seconds)


def _use(old: GpuReading, new: GpuReading, allowed: GpuAllowance) -> tuple[float, float]:
    """What a GPU drew beyond its idle draw and the steps of other replicas, and in how many seconds."""
    seconds = new.at_s - old.at_s
    return new.joules - old.joules - (allowed.idle_watts + allowed.others_watts) * seconds, seconds


def _range_watts(gpu: GpuReading) -> float:
    return gpu.limit_watts - gpu.idle_watts


def _held_back_watts(gpu: GpuReading) -> float:
    return _range_watts(gpu) * _OVERRUN_S / POWER_WINDOW_S
