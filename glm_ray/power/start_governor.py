"""Keeps a replica within its allowance while it loads and runs its preflight. No torch.

Nothing predicts what that work draws, so it is paused whenever the energy counters show a debt. By then it has run on
for a moment, perhaps at the GPUs' limits, so the watts for that moment are held back in advance.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from glm_ray.config.settings import POWER_WINDOW_S
from glm_ray.ipc.power import Allowance, GpuAllowance, GpuReading, Power

# These two are seconds of work at a GPU's limit.
_TOLERANCE_S = 0.05  # it is not known exactly when a counter moved, so a debt this small is no reason to pause
_OVERRUN_S = 0.45  # the tolerance, the counter's period and lag, a reading's period, and one layer of a long step
_RECENT_S = 0.3
_HEADROOM = 1.5  # it asks for this many times what it draws, so that steady work is never paused


class _Use(NamedTuple):
    """Energy above idle, and the time in which it was drawn."""

    joules: float
    seconds: float


@dataclass
class _Debt:
    """What has been drawn beyond one bound."""

    tolerated_joules: float
    joules: float = 0.0

    def charge(self, use: _Use, allowed_watts: float) -> None:
        if allowed_watts == math.inf:
            self.joules = 0.0
        else:
            self.joules = max(0.0, self.joules + use.joules - allowed_watts * use.seconds)


class StartGovernor:
    def __init__(self, gpus: list[GpuReading], clock: Callable[[], float] = time.monotonic) -> None:
        self.may_work = False  # not before the first allowance
        self._gpus, self._clock = gpus, clock
        self._allowance: Allowance | None = None
        self._is_metered, self._recent_watts = True, 0.0
        self._gpu_debts = {gpu.id: _Debt(gpu.max_watts_above_idle * _TOLERANCE_S) for gpu in gpus}
        self._replica_debt = _Debt(sum(debt.tolerated_joules for debt in self._gpu_debts.values()))
        self._read_at_s = self._worked_at_s = clock()

    def allow(self, allowance: Allowance) -> None:
        self._allowance = allowance

    def read(self, gpus: list[GpuReading]) -> None:
        """Decides `may_work` anew. Without telemetry, work counts as drawing the GPUs' limits."""
        now_s = self._clock()
        elapsed_s, self._read_at_s = now_s - self._read_at_s, now_s
        old_gpus, was_metered = self._gpus, self._is_metered
        self._gpus, self._is_metered = gpus or old_gpus, bool(gpus)
        allowance = self._allowance
        if allowance is None:
            return
        if gpus and was_metered:
            readings = zip(old_gpus, gpus, strict=True)
            uses = {new.id: _measured_use(old, new, allowance.gpus[new.id]) for old, new in readings}
        else:
            worked_s = elapsed_s if self.may_work else 0.0
            uses = {gpu.id: _Use(gpu.max_watts_above_idle * worked_s, elapsed_s) for gpu in old_gpus}
        self._charge(uses, allowance)

        debts = [self._replica_debt, *self._gpu_debts.values()]
        if self.may_work:
            self._worked_at_s = now_s
        elif now_s - self._worked_at_s > POWER_WINDOW_S:
            # The budget is too near the idle draw ever to pay off the debt. Forgiving it lets the start crawl on.
            for debt in debts:
                debt.joules = 0.0
        self.may_work = all(debt.joules <= debt.tolerated_joules for debt in debts)

    def report(self) -> Power:
        recent_watts = max(0.0, self._recent_watts)
        if self.may_work:
            wanted_watts = recent_watts * _HEADROOM
        else:
            wanted_watts = sum(gpu.max_watts_above_idle for gpu in self._gpus)
        wanted_watts += 2 * sum(map(_held_back_watts, self._gpus))
        return Power(self._gpus, self._is_metered, recent_watts, wanted_watts)

    def _charge(self, uses: dict[str, _Use], allowance: Allowance) -> None:
        for gpu in self._gpus:
            self._gpu_debts[gpu.id].charge(uses[gpu.id], allowance.gpus[gpu.id].watts - _held_back_watts(gpu))
        total = _Use(sum(use.joules for use in uses.values()), sum(use.seconds for use in uses.values()) / len(uses))
        self._replica_debt.charge(total, allowance.watts - sum(map(_held_back_watts, self._gpus)))
        self._recent_watts += (total.joules - self._recent_watts * total.seconds) / max(total.seconds, _RECENT_S)


def _measured_use(old: GpuReading, new: GpuReading, allowed: GpuAllowance) -> _Use:
    """What a GPU drew beyond its idle draw and the steps of other replicas."""
    seconds = new.at_s - old.at_s
    return _Use(new.joules - old.joules - (allowed.idle_watts + allowed.others_watts) * seconds, seconds)


def _held_back_watts(gpu: GpuReading) -> float:
    return gpu.max_watts_above_idle * _OVERRUN_S / POWER_WINDOW_S
