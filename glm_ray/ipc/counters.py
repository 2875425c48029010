"""What a process has counted and not yet passed on. Admission adds it all up for /metrics."""

from bisect import bisect_left
from typing import Literal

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
    "late_compilations",
    "cache_hit_tokens",
    "cache_evicted_tokens",
]
Histogram = Literal["time_to_first_token", "inter_token", "queue", "transfer", "host_load"]

# Upper bounds, from 0.3 ms to 700 s.
BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7)][3:]


class Counters:
    def __init__(self) -> None:
        self.counts = Counts()

    def __bool__(self) -> bool:
        return bool(self.counts.totals or self.counts.buckets)

    def add(self, name: Counter, amount: int = 1, label: str = "") -> None:
        if amount:
            self.counts.totals[name, label] = self.counts.totals.get((name, label), 0) + amount

    def observe(self, name: Histogram, seconds: float, times: int = 1) -> None:
        buckets = self._buckets(name)
        buckets[bisect_left(BUCKETS_S, seconds)] += times
        buckets[-1] += seconds * times

    def merge(self, counts: Counts) -> None:
        for key, amount in counts.totals.items():
            self.counts.totals[key] = self.counts.totals.get(key, 0) + amount
        for name, buckets in counts.buckets.items():
            self.counts.buckets[name] = [old + new for old, new in zip(self._buckets(name), buckets, strict=True)]

    def take(self) -> Counts:
        counts, self.counts = self.counts, Counts()
        return counts

    def _buckets(self, name: str) -> list[float]:
        if name not in self.counts.buckets:
            # After the bounded buckets come one for all that is larger, and the sum.
            self.counts.buckets[name] = [0.0] * (len(BUCKETS_S) + 2)
        return self.counts.buckets[name]
