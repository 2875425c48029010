"""Divides the power budgets among the replicas, and says what they draw. Each replica paces itself to its part."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from glm_ray.config.settings import POWER_WINDOW_S, PROMPT_POWER_SHARE, AdmissionSettings, Role
from glm_ray.ipc.admission import ReplicaReport
from glm_ray.ipc.power import Allowance, GpuAllowance, GpuReading, Power

_TARGET_SHARE = 0.96  # of a budget. The rest is for bursts, and for what the counters have not shown yet
_NEARLY_EXHAUSTED_SHARE = 0.85
_MAX_SURPLUS_SHARE = 0.025  # of a window's energy
_SURPLUS_SPENDING_S = 0.6  # spending it faster would oscillate, since the counters lag by tenths of a second
_MIN_SHARE = 0.01
_MIN_WATTS = 1.0


class _Claim(NamedTuple):
    """A replica's demand for watts, and its weight when there are too few for all."""

    weight: float
    watts: float


class Consumer(NamedTuple):
    """A replica, ready or starting."""

    address: str  # that its allowance goes to
    role: Role
    power: Power | None


def _share_out(watts: float, claims: dict[str, _Claim]) -> dict[str, float]:
    """Meets the claims in proportion to their weights, and passes what one doesn't want on to the others.

    If watts are left when all claims are met, every part is scaled up, so the busiest gets most of them.
    """
    if watts == math.inf:
        return dict.fromkeys(claims, watts)
    parts, left_watts = {}, watts
    left_weight = sum(claim.weight for claim in claims.values())
    for name, claim in sorted(claims.items(), key=lambda entry: entry[1].watts / entry[1].weight):  # modest ones first
        wanted_watts = claim.watts + watts * _MIN_SHARE / len(claims)  # an idle replica needs a little, to start
        parts[name] = min(wanted_watts, left_watts * claim.weight / left_weight)
        left_watts, left_weight = left_watts - parts[name], left_weight - claim.weight
    scale = watts / sum(parts.values()) if watts else 0.0
    return {name: part * scale for name, part in parts.items()}


class Surplus:
    """The energy that a budget has recently left unused, by the GPUs' counters. It is handed out on top of the budget.

    Demand moves between replicas faster than their allowances follow, so some part of those always goes unused.
    """

    def __init__(self) -> None:
        self._joules = 0.0
        self._counted: dict[str, GpuReading] = {}

    def watts(self, target_watts: float, gpus: list[GpuReading]) -> float:
        for gpu in gpus:
            if (old := self._counted.get(gpu.id)) and gpu.at_s > old.at_s and gpu.joules >= old.joules:
                self._joules += target_watts / len(gpus) * (gpu.at_s - old.at_s) - (gpu.joules - old.joules)
        self._counted = {gpu.id: gpu for gpu in gpus}
        max_joules = target_watts * POWER_WINDOW_S * _MAX_SURPLUS_SHARE
        self._joules = min(max(self._joules, -max_joules), max_joules)
        return self._joules / _SURPLUS_SPENDING_S


class _Vacancy(NamedTuple):
    since_s: float
    role: Role
    gpus: list[GpuReading]


class Vacancies:
    """The GPUs of replicas that have died. They go on drawing while a replacement loads."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._vacancies: list[_Vacancy] = []

    def add(self, report: ReplicaReport) -> None:
        if report.load.power:
            self._vacancies.append(_Vacancy(self._clock(), report.role, report.load.power.gpus))

    def fill(self, role: Role) -> None:
        if oldest := next((vacancy for vacancy in self._vacancies if vacancy.role == role), None):
            self._vacancies.remove(oldest)

    def idle_watts(self, longest_s: float) -> dict[str, float]:
        """By GPU. A vacancy that no replacement has filled in `longest_s` is forgotten."""
        self._vacancies = [vacancy for vacancy in self._vacancies if self._clock() - vacancy.since_s < longest_s]
        return {gpu.id: gpu.idle_watts for vacancy in self._vacancies for gpu in vacancy.gpus}


class PowerView:
    """The deployment at one moment. A GPU counts once, however many shards it has."""

    def __init__(self, consumers: Iterable[Consumer], settings: AdmissionSettings, vacant: dict[str, float]) -> None:
        """`vacant` has the idle watts of GPUs whose replicas have died."""
        self._settings = settings
        self._roles: dict[str, Role] = {}  # by the replica's address, as is the next
        self._powers: dict[str, Power] = {}
        self._unmetered = 0
        self._gpus: dict[str, GpuReading] = {}
        self._idle_watts: dict[str, float] = {}
        self._users: defaultdict[str, list[str]] = defaultdict(list)  # the replicas on each GPU
        for address, role, power in consumers:
            if not power:
                self._unmetered += 1
                continue
            self._roles[address], self._powers[address] = role, power
            for gpu in power.gpus:
                if gpu.id not in self._gpus or gpu.at_s > self._gpus[gpu.id].at_s:
                    self._gpus[gpu.id] = gpu
                self._idle_watts[gpu.id] = min(gpu.idle_watts, self._idle_watts.get(gpu.id, math.inf))
                self._users[gpu.id].append(address)
        vacant_watts = sum(watts for gpu_id, watts in vacant.items() if gpu_id not in self._gpus)
        self._budget_watts = settings.power_budget_watts  # less what the vacant GPUs draw
        if self._budget_watts:
            self._budget_watts = max(0.0, self._budget_watts - vacant_watts / _TARGET_SHARE)

    def is_short(self) -> bool:
        """Whether the deployment draws about all that it may."""
        watts = sum(gpu.watts for gpu in self._gpus.values())
        return self._budget_watts is not None and watts > _NEARLY_EXHAUSTED_SHARE * self._budget_watts

    def impossible(self) -> str | None:
        for key, idle_watts, drawer in (
            ("power_budget_watts", sum(self._idle_watts.values()), "the GPUs draw"),
            ("gpu_power_budget_watts", max(self._idle_watts.values(), default=0), "a GPU draws"),
        ):
            if (watts := getattr(self._settings, key)) and watts * _TARGET_SHARE <= idle_watts:
                return (
                    f"{key} ({watts:g}) is impossible: {drawer} {idle_watts:.0f} W when idle. "
                    f"Set it well above {math.ceil(idle_watts / _TARGET_SHARE)}."
                )
        return None

    def notice(self) -> str | None:
        """Why a budget may not hold."""
        settings = self._settings
        if not (settings.power_budget_watts or settings.gpu_power_budget_watts or settings.max_gpu_temperature_c):
            return None
        if impossible := self.impossible():
            return impossible
        if self._unmetered:
            return "Power budgets and max_gpu_temperature_c are not enforced on CPU, or on GPUs that NVML can't read."
        if not all(power.is_metered for power in self._powers.values()):
            return "A replica has lost its telemetry. It paces itself by prediction alone, with no temperature guard."
        return None

    def allowances(self, surpluses: dict[str | None, Surplus]) -> dict[str, Allowance]:
        """By each replica's address. The caller keeps `surpluses` between calls: by GPU, and under None the total's."""
        earlier = dict(surpluses)
        surpluses.clear()  # those that this call doesn't use are dropped

        def divide(gpu_id: str | None, budget_watts: float | None, claims: dict[str, _Claim]) -> dict[str, float]:
            """One GPU's budget, or for None the deployment's."""
            gpu_ids = [gpu_id] if gpu_id else list(self._gpus)
            watts = self._above_idle(budget_watts, gpu_ids)
            is_contested = len(claims) > 1 and 0 < watts < math.inf
            if budget_watts and is_contested and all(self._powers[address].is_metered for address in claims):
                surplus = surpluses[gpu_id] = earlier.get(gpu_id) or Surplus()
                watts += surplus.watts(budget_watts * _TARGET_SHARE, [self._gpus[key] for key in gpu_ids])
            return _share_out(max(0.0, watts), claims)

        claims = self._claims()
        by_gpu: dict[str, dict[str, GpuAllowance]] = {address: {} for address in claims}
        for gpu_id, users in self._users.items():
            gpu_claims = {
                user: _Claim(claims[user].weight, claims[user].watts / self._num_gpus(user)) for user in users
            }
            parts = divide(gpu_id, self._settings.gpu_power_budget_watts, gpu_claims)
            for user, share in self._shares(gpu_id).items():
                others_watts = sum(self._predicted_watts(other) for other in set(users) - {user})
                by_gpu[user][gpu_id] = GpuAllowance(parts[user], share, self._idle_watts[gpu_id], others_watts)
        for address, claim in claims.items():  # what its GPUs can't draw is for other replicas
            drawable_watts = sum(
                min(allowance.watts, self._gpus[gpu_id].limit_watts) for gpu_id, allowance in by_gpu[address].items()
            )
            claims[address] = claim._replace(watts=min(claim.watts, drawable_watts))
        totals = divide(None, self._budget_watts, claims)
        return {address: Allowance(totals[address], by_gpu[address]) for address in claims}

    def _claims(self) -> dict[str, _Claim]:
        """Each pool has a fixed weight, which its replicas share evenly."""
        pool_sizes = Counter(self._roles.values())
        pool_weights = {"prefill": PROMPT_POWER_SHARE, "decode": 1 - PROMPT_POWER_SHARE}
        return {
            address: _Claim(pool_weights[role] / pool_sizes[role], self._powers[address].wanted_watts)
            for address, role in self._roles.items()
        }

    def status(self) -> dict[str, Any]:
        metered = {gpu.id for power in self._powers.values() if power.is_metered for gpu in power.gpus}
        is_whole = bool(metered) and metered == self._gpus.keys()
        return {
            "watts": round(sum(gpu.watts for gpu in self._gpus.values()), 1) if is_whole else None,
            "budget_watts": self._settings.power_budget_watts,
            "gpu_budget_watts": self._settings.gpu_power_budget_watts,
            "notice": self.notice(),
            "joules_per_token": {role: self._joules_per_token(role) for role in dict.fromkeys(self._roles.values())},
            "cards": [
                {
                    "id": gpu.id,
                    "watts": round(gpu.watts, 1) if gpu.id in metered else None,
                    "temperature_c": gpu.temperature_c if gpu.id in metered else None,
                    "joules": gpu.joules,
                    "idle_watts": round(self._idle_watts[gpu.id], 1),
                    "limit_watts": gpu.limit_watts,
                }
                for gpu in self._gpus.values()
            ],
        }

    def _num_gpus(self, address: str) -> int:
        return len(self._powers[address].gpus)

    def _predicted_watts(self, address: str) -> float:
        """On each of its GPUs."""
        return self._powers[address].predicted_watts / self._num_gpus(address)

    def _shares(self, gpu_id: str) -> dict[str, float]:
        """The counter can't tell a GPU's replicas apart, so their predictions divide it."""
        watts = {user: _MIN_WATTS + self._predicted_watts(user) for user in self._users[gpu_id]}
        return {user: user_watts / sum(watts.values()) for user, user_watts in watts.items()}

    def _above_idle(self, budget_watts: float | None, gpu_ids: list[str]) -> float:
        """A budget that the GPUs' own limits keep them under needs no pacing."""
        if budget_watts is None or budget_watts >= sum(self._gpus[gpu_id].limit_watts for gpu_id in gpu_ids):
            return math.inf
        return max(0.0, budget_watts * _TARGET_SHARE - sum(self._idle_watts[gpu_id] for gpu_id in gpu_ids))

    def _joules_per_token(self, role: Role) -> float | None:
        pool = {address: power for address, power in self._powers.items() if self._roles[address] == role}
        tokens_per_s = sum(power.tokens_per_s for power in pool.values())
        if not tokens_per_s or not all(power.is_metered for power in pool.values()):
            return None
        watts = sum(gpu.watts * self._shares(gpu.id)[user] for user, power in pool.items() for gpu in power.gpus)
        return float(f"{watts / tokens_per_s:.3g}")
