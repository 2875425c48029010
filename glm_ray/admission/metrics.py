"""/metrics: the deployment's counts and its status, as Prometheus text."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from glm_ray.errors import Cause
from glm_ray.ipc.admission import Counts
from glm_ray.ipc.counters import BUCKETS_S

_COUNTERS = {
    "requests": "Requests that were answered in full.",
    "prompt_tokens": "Prompt tokens in their usage, cached ones included.",
    "cached_tokens": "Prompt tokens in their usage that came from the prefix cache.",
    "generation_tokens": "Output tokens in their usage.",
    "draft_tokens": "Tokens drafted for speculation.",
    "accepted_draft_tokens": "Drafted tokens that the model confirmed.",
    "cancelled_requests": "Requests whose client left before the end.",
    "replays": "Times that a request was sent again, after losing a replica or a transfer.",
    "preemptions": "Times that a running request gave up its pages.",
    "kv_transferred_tokens": "Tokens whose KV moved from prefill to decode.",
    "late_compilations": "Kernels that a shard had to compile after it was ready.",
}
_BY_TIER = {
    "cache_hit_tokens": "Tokens that a replica found cached, and so did not compute.",
    "cache_evicted_tokens": "Cached tokens that a tier dropped to make room.",
}
_HISTOGRAMS = {
    "time_to_first_token": "From a request's body to each choice's first token.",
    "inter_token": "From one token of a choice to the next.",
    "queue": "The wait for admission.",
    "transfer": "From prefill's first token until decode has all the KV.",
    "host_load": "Loading one request's prefix from the host cache.",
}
_BY_REPLICA = {  # its key in /status, and its meaning
    "running_requests": ("running", "Requests in a replica."),
    "kv_tokens_in_use": ("kv_tokens_in_use", "KV that requests hold, without what only the prefix cache holds."),
    "kv_tokens_reserved": ("kv_tokens_reserved", "KV that Admission has promised."),
    "kv_tokens_capacity": ("kv_tokens_total", "The size of the KV pool."),
    "host_tokens_in_use": ("host_tokens_in_use", "What the host cache holds."),
    "host_tokens_pinned": ("host_tokens_pinned", "How much of the host cache can be used so far."),
    "host_tokens_capacity": ("host_tokens_total", "The size of the host cache."),
    "state_blocks_in_use": ("state_blocks_in_use", "Blocks of recurrent state that requests and checkpoints hold."),
    "state_blocks_capacity": ("state_blocks_total", "All blocks of recurrent state."),
}
_BY_GPU = {
    "gpu_power_watts": ("watts", "A GPU's draw, as a 5-second mean."),
    "gpu_power_limit_watts": ("limit_watts", "A GPU's own power limit."),
    "gpu_temperature_celsius": ("temperature_c", "A GPU's temperature."),
}


def _family(kind: Any, name: str, meaning: str, labels: list[str], samples: Iterable[tuple[Any, ...]]) -> Metric:
    """A sample is its labels' values and then its own value. One whose value is None is left out."""
    family = kind(f"glm_ray_{name}", meaning, labels=labels)
    for *label_values, value in samples:
        if value is not None:
            family.add_metric(label_values, value)
    return family


class Metrics(Collector):
    def __init__(self, counts: Counts, status: dict[str, Any], started_at_s: float) -> None:
        self._counts, self._status, self._started_at_s = counts, status, started_at_s

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        return [*self._counters(), *self._histograms(), *self._gauges()]

    def _counters(self) -> Iterator[Metric]:
        totals = self._counts.totals
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"glm_ray_{name}", meaning, totals.get((name, ""), 0))
        for name, meaning in _BY_TIER.items():
            tiers = [(tier, totals.get((name, tier), 0)) for tier in ("gpu", "host")]
            yield _family(CounterMetricFamily, name, meaning, ["tier"], tiers)
        causes = [(cause, totals.get(("refusals", cause), 0)) for cause in get_args(Cause)]
        yield _family(CounterMetricFamily, "refusals", "Requests that ended in an error.", ["cause"], causes)
        gpus = [(gpu["id"], gpu["joules"]) for gpu in self._status["power"]["cards"]]
        yield _family(CounterMetricFamily, "gpu_energy_joules", "A GPU's own energy counter.", ["card"], gpus)

    def _histograms(self) -> Iterator[Metric]:
        bounds = [*map(str, BUCKETS_S), "+Inf"]
        for name, meaning in _HISTOGRAMS.items():
            *counts, total_s = self._counts.buckets.get(name) or [0.0] * (len(bounds) + 1)
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            yield HistogramMetricFamily(f"glm_ray_{name}_seconds", meaning, buckets, total_s)

    def _gauges(self) -> Iterator[Metric]:
        status, power = self._status, self._status["power"]
        for name, meaning, value in (
            ("start_time_seconds", "When the counters started from zero, as Unix time.", self._started_at_s),
            ("ready", "1 if it can generate now.", status["ready"]),
            ("queued_requests", "Choices that wait for admission.", status["queued"]),
            ("requests_in_progress", "Generating requests that are open at an ingress.", status["in_progress"]),
            ("power_watts", "All GPUs' draw, as a 5-second mean.", power["watts"]),
            ("power_budget_watts", "The budget of all GPUs together.", power["budget_watts"]),
            ("gpu_power_budget_watts", "The budget of each GPU.", power["gpu_budget_watts"]),
        ):
            yield _family(GaugeMetricFamily, name, meaning, [], [(value,)])
        for name, (key, meaning) in _BY_REPLICA.items():
            replicas = [(replica["role"], replica["id"], replica[key]) for replica in status["replicas"]]
            yield _family(GaugeMetricFamily, name, meaning, ["role", "replica"], replicas)
        for name, (key, meaning) in _BY_GPU.items():
            gpus = [(gpu["id"], gpu[key]) for gpu in power["cards"]]
            yield _family(GaugeMetricFamily, name, meaning, ["card"], gpus)
