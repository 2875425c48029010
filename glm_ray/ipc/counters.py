"""What a process has counted and not yet passed on. Admission adds it all up for /metrics."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

from glm_ray.ipc.admission import Counts

Counter = Literal[
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "generation_tokens",
    "draft_tokens",
    "accepted_draft_tokens",
    "cancelled_requests",
    "refusals",
    "replays",
    "preemptions",
    "kv_transferred_tokens",
    "encoded_images",
    "late_compilations",
    "cache_hit_tokens",
    "cache_evicted_tokens",
    "finished_choices",
]
Histogram = Literal[
    "time_to_first_token",
    "inter_token",
    "queue",
    "transfer",
    "host_load",
    "request",
    "request_prompt_tokens",
    "request_generation_tokens",
]
Outcome = Literal["completed", "cancelled", "failed"]

# Upper bounds, from 0.3 ms to 700 s, and from 1 token to 5 million.
_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7)][3:]
_BUCKETS_TOKENS = [float(digit * 10**power) for power in range(7) for digit in (1, 2, 5)]


def bucket_bounds(histogram: str) -> list[float]:
    return _BUCKETS_TOKENS if histogram.endswith("_tokens") else _BUCKETS_S


class KeyUsage(NamedTuple):
    requests: int
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    energy_joules: float


class Counters:
    def __init__(self) -> None:
        self.counts = Counts()

    def __bool__(self) -> bool:
        return bool(self.counts.totals or self.counts.buckets or self.counts.by_key)

    def add(self, name: Counter, amount: int = 1, label: str = "") -> None:
        if amount:
            self.counts.totals[name, label] = self.counts.totals.get((name, label), 0) + amount

    def observe(self, name: Histogram, value: float, times: int = 1) -> None:
        buckets = self._buckets(name)
        buckets[bisect_left(bucket_bounds(name), value)] += times
        buckets[-1] += value * times

    def charge(self, key_name: str, outcome: Outcome, usage: KeyUsage) -> None:
        self._add_by_key((key_name, outcome), usage)

    def merge(self, counts: Counts) -> None:
        for key, amount in counts.totals.items():
            self.counts.totals[key] = self.counts.totals.get(key, 0) + amount
        for name, buckets in counts.buckets.items():
            self.counts.buckets[name] = [old + new for old, new in zip(self._buckets(name), buckets, strict=True)]
        for labels, amounts in counts.by_key.items():
            self._add_by_key(labels, amounts)

    def take(self) -> Counts:
        counts, self.counts = self.counts, Counts()
        return counts

    def _add_by_key(self, labels: tuple[str, str], amounts: Sequence[float]) -> None:
        totals = self.counts.by_key.get(labels) or [0.0] * len(amounts)
        self.counts.by_key[labels] = [old + new for old, new in zip(totals, amounts, strict=True)]

    def _buckets(self, name: str) -> list[float]:
        if name not in self.counts.buckets:
            # After the bounded buckets come one for all that is larger, and the sum.
            self.counts.buckets[name] = [0.0] * (len(bucket_bounds(name)) + 2)
        return self.counts.buckets[name]
