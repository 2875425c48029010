"""Divides the power budgets among the replicas, and says what they draw. Each replica paces itself to its part."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from glm_ray.config.settings import POWER_WINDOW_S, PROMPT_POWER_SHARE, AdmissionSettings, Role
from glm_ray.ipc.admission import ReplicaReport
from glm_ray.ipc.power import Allowance, Card, CardAllowance, Power

_AIM = 0.96  # of a budget. The rest is for bursts, and for what the counters have not shown yet
_NEARLY_ALL = 0.85
_LARGEST_SURPLUS = 0.025  # of a window's energy
_SPENDING_S = 0.6  # any quicker, and it would swing: its effect takes a few tenths to show
_LEAST_SHARE = 0.01
_LEAST_WATTS = 1.0


class _Claim(NamedTuple):
    weight: float
    watts: float


class Consumer(NamedTuple):
    """A replica, ready or starting."""

    address: str  # that its allowance goes to
    role: Role
    power: Power | None


def _share_out(watts: float, claims: dict[str, _Claim]) -> dict[str, float]:
    """By weight, with what one doesn't want going to the others. What nobody wants goes mostly to the busiest."""
    if watts == math.inf:
        return dict.fromkeys(claims, watts)
    parts, left = {}, watts
    weight = sum(claim.weight for claim in claims.values())
    for name, claim in sorted(claims.items(), key=lambda entry: entry[1].watts / entry[1].weight):
        parts[name] = min(claim.watts + watts * _LEAST_SHARE / len(claims), left * claim.weight / weight)
        left, weight = left - parts[name], weight - claim.weight
    stretch = watts / sum(parts.values()) if watts else 0.0
    return {name: part * stretch for name, part in parts.items()}


class Surplus:
    """What a budget had to spare of late, by the counters. It is handed out on top.

    Demand moves between replicas faster than their allowances follow, so some part of those always goes unused.
    """

    def __init__(self) -> None:
        self._joules = 0.0
        self._counted: dict[str, Card] = {}

    def watts(self, aim_watts: float, cards: list[Card]) -> float:
        for card in cards:
            if (old := self._counted.get(card.id)) and card.at_s > old.at_s and card.joules >= old.joules:
                self._joules += aim_watts / len(cards) * (card.at_s - old.at_s) - (card.joules - old.joules)
        self._counted = {card.id: card for card in cards}
        largest = aim_watts * POWER_WINDOW_S * _LARGEST_SURPLUS
        self._joules = min(max(self._joules, -largest), largest)
        return self._joules / _SPENDING_S


class Vacancies:
    """The cards of replicas that have died. They go on drawing while a replacement loads."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: list[tuple[float, Role, list[Card]]] = []

    def add(self, report: ReplicaReport) -> None:
        if report.load.power:
            self._entries.append((self._clock(), report.role, report.load.power.cards))

    def fill(self, role: Role) -> None:
        if entry := next((entry for entry in self._entries if entry[1] == role), None):
            self._entries.remove(entry)

    def idle_watts(self, longest_s: float) -> dict[str, float]:
        self._entries = [entry for entry in self._entries if self._clock() - entry[0] < longest_s]
        return {card.id: card.idle_watts for *_, cards in self._entries for card in cards}


class PowerView:
    """The deployment at one moment. A card counts once, however many shards it has."""

    def __init__(self, consumers: Iterable[Consumer], settings: AdmissionSettings, vacant: dict[str, float]) -> None:
        """`vacant` has the idle watts of cards whose replicas have died."""
        self._settings = settings
        self._roles: dict[str, Role] = {}  # these by the replica's address
        self._powers: dict[str, Power] = {}
        self._unmetered = 0
        self._cards: dict[str, Card] = {}
        self._idle_watts: dict[str, float] = {}
        self._users: defaultdict[str, list[str]] = defaultdict(list)
        for address, role, power in consumers:
            if not power:
                self._unmetered += 1
                continue
            self._roles[address], self._powers[address] = role, power
            for card in power.cards:
                if card.id not in self._cards or card.at_s > self._cards[card.id].at_s:
                    self._cards[card.id] = card
                self._idle_watts[card.id] = min(card.idle_watts, self._idle_watts.get(card.id, math.inf))
                self._users[card.id].append(address)
        vacant_watts = sum(watts for card_id, watts in vacant.items() if card_id not in self._cards)
        self._budget_watts = settings.power_budget_watts and max(0.0, settings.power_budget_watts - vacant_watts / _AIM)

    def is_short(self) -> bool:
        """Whether the deployment draws about all that it may."""
        watts = sum(card.watts for card in self._cards.values())
        return self._budget_watts is not None and watts > _NEARLY_ALL * self._budget_watts

    def impossible(self) -> str | None:
        for key, idle_watts, drawer in (
            ("power_budget_watts", sum(self._idle_watts.values()), "the cards draw"),
            ("gpu_power_budget_watts", max(self._idle_watts.values(), default=0), "a card draws"),
        ):
            if (watts := getattr(self._settings, key)) and watts * _AIM <= idle_watts:
                return (
                    f"{key} ({watts:g}) is impossible: {drawer} {idle_watts:.0f} W when idle. "
                    f"Set it well above {math.ceil(idle_watts / _AIM)}."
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
            return "Power budgets and max_gpu_temperature_c are not enforced on CPU, or on cards that NVML can't read."
        if not all(power.is_metered for power in self._powers.values()):
            return "A replica has lost its telemetry. It paces itself by prediction alone, with no temperature guard."
        return None

    def allowances(self, surpluses: dict[str | None, Surplus]) -> dict[str, Allowance]:
        """`surpluses` is kept from call to call: by card, and under None the deployment's."""
        earlier = dict(surpluses)
        surpluses.clear()

        def divide(name: str | None, budget: float | None, claims: dict[str, _Claim]) -> dict[str, float]:
            ids = [name] if name else list(self._cards)
            watts = self._above_idle(budget, ids)
            if budget and 0 < watts < math.inf and len(claims) > 1 and all(self._powers[x].is_metered for x in claims):
                surpluses[name] = earlier.get(name) or Surplus()
                watts += surpluses[name].watts(budget * _AIM, [self._cards[card_id] for card_id in ids])
            return _share_out(max(0.0, watts), claims)

        sizes = Counter(self._roles.values())
        claims = {
            address: _Claim(
                (PROMPT_POWER_SHARE if role == "prefill" else 1 - PROMPT_POWER_SHARE) / sizes[role],
                self._powers[address].wanted_watts,
            )
            for address, role in self._roles.items()
        }
        cards: dict[str, dict[str, CardAllowance]] = {address: {} for address in claims}
        for card_id, users in self._users.items():
            own = {user: _Claim(claims[user].weight, claims[user].watts / self._size(user)) for user in users}
            parts = divide(card_id, self._settings.gpu_power_budget_watts, own)
            for user, share in self._shares(card_id).items():
                others_watts = sum(self._predicted_watts(other) for other in set(users) - {user})
                cards[user][card_id] = CardAllowance(parts[user], share, self._idle_watts[card_id], others_watts)
        for address, claim in claims.items():  # what its cards can't draw is for other replicas
            most = sum(min(each.watts, self._cards[card].limit_watts) for card, each in cards[address].items())
            claims[address] = claim._replace(watts=min(claim.watts, most))
        totals = divide(None, self._budget_watts, claims)
        return {address: Allowance(totals[address], cards[address]) for address in claims}

    def status(self) -> dict[str, Any]:
        metered = {card.id for power in self._powers.values() if power.is_metered for card in power.cards}
        is_whole = bool(metered) and metered == self._cards.keys()
        return {
            "watts": round(sum(card.watts for card in self._cards.values()), 1) if is_whole else None,
            "budget_watts": self._settings.power_budget_watts,
            "gpu_budget_watts": self._settings.gpu_power_budget_watts,
            "notice": self.notice(),
            "joules_per_token": {role: self._joules_per_token(role) for role in dict.fromkeys(self._roles.values())},
            "cards": [
                {
                    "id": card.id,
                    "watts": round(card.watts, 1) if card.id in metered else None,
                    "temperature_c": card.temperature_c if card.id in metered else None,
                    "joules": card.joules,
                    "idle_watts": round(self._idle_watts[card.id], 1),
                    "limit_watts": card.limit_watts,
                }
                for card in self._cards.values()
            ],
        }

    def _size(self, address: str) -> int:
        return len(self._powers[address].cards)

    def _predicted_watts(self, address: str) -> float:
        """On each of its cards."""
        return self._powers[address].predicted_watts / self._size(address)

    def _shares(self, card_id: str) -> dict[str, float]:
        """The counter can't tell a card's replicas apart, so their predictions divide it."""
        watts = {user: _LEAST_WATTS + self._predicted_watts(user) for user in self._users[card_id]}
        return {user: own / sum(watts.values()) for user, own in watts.items()}

    def _above_idle(self, budget_watts: float | None, card_ids: list[str]) -> float:
        """A budget that the cards' own limits keep them under needs no pacing."""
        if budget_watts is None or budget_watts >= sum(self._cards[card_id].limit_watts for card_id in card_ids):
            return math.inf
        return max(0.0, budget_watts * _AIM - sum(self._idle_watts[card_id] for card_id in card_ids))

    def _joules_per_token(self, role: Role) -> float | None:
        pool = {address: power for address, power in self._powers.items() if self._roles[address] == role}
        tokens_per_s = sum(power.tokens_per_s for power in pool.values())
        if not tokens_per_s or not all(power.is_metered for power in pool.values()):
            return None
        watts = sum(card.watts * self._shares(card.id)[user] for user, power in pool.items() for card in power.cards)
        return float(f"{watts / tokens_per_s:.3g}")
