"""/metrics: the deployment's counts and its status, as Prometheus text."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, product
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from glm_ray.errors import Cause
from glm_ray.ipc.admission import Counts
from glm_ray.ipc.counters import KeyUsage, Outcome, bucket_bounds
from glm_ray.version import VERSION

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
    "encoded_images": "Images that went through the vision tower.",
    "late_compilations": "Kernels that a shard had to compile after it was ready.",
}
_BY_TIER = {
    "cache_hit_tokens": "Tokens that a replica found cached, and so did not compute.",
    "cache_evicted_tokens": "Cached tokens that a tier dropped to make room.",
}
_BY_KEY = {  # the fields of KeyUsage
    "requests": "Generating requests, by key name and by how they ended.",
    "prompt_tokens": "Their prompt tokens, cached ones included, as far as they got.",
    "cached_tokens": "Their prompt tokens that came from the prefix cache.",
    "generation_tokens": "Their output tokens.",
    "energy_joules": "Their estimated energy, above the GPUs' idle draw.",
}
_FINISH_REASONS = ("stop", "length", "tool_calls")
_HISTOGRAMS = {
    "time_to_first_token": "From a request's body to each choice's first token.",
    "inter_token": "From one token of a choice to the next.",
    "queue": "The wait for admission.",
    "transfer": "From prefill's first token until decode has all the KV.",
    "host_load": "Loading one request's prefix from the host cache.",
    "request": "From a request's body to the end of its reply, if it was answered in full.",
    "request_prompt_tokens": "Prompt tokens in the usage of a request that was answered in full.",
    "request_generation_tokens": "Output tokens in the usage of a request that was answered in full.",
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
    def __init__(
        self, counts: Counts, status: dict[str, Any], started_at_s: float, model_name: str, shows_keys: bool
    ) -> None:
        self._counts, self._status, self._started_at_s = counts, status, started_at_s
        self._model_name, self._shows_keys = model_name, shows_keys

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        return [*self._counters(), *(self._by_key() if self._shows_keys else ()), *self._histograms(), *self._gauges()]

    def _counters(self) -> Iterator[Metric]:
        totals = self._counts.totals
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"glm_ray_{name}", meaning, totals.get((name, ""), 0))
        for name, meaning in _BY_TIER.items():
            tiers = [(tier, totals.get((name, tier), 0)) for tier in ("gpu", "host")]
            yield _family(CounterMetricFamily, name, meaning, ["tier"], tiers)
        causes = [(cause, totals.get(("refusals", cause), 0)) for cause in get_args(Cause)]
        yield _family(CounterMetricFamily, "refusals", "Requests that ended in an error.", ["cause"], causes)
        reasons = [(reason, totals.get(("finished_choices", reason), 0)) for reason in _FINISH_REASONS]
        meaning = "Choices of the requests that were answered in full."
        yield _family(CounterMetricFamily, "finished_choices", meaning, ["finish_reason"], reasons)
        gpus = [(gpu["id"], gpu["joules"]) for gpu in self._status["power"]["cards"]]
        yield _family(CounterMetricFamily, "gpu_energy_joules", "A GPU's own energy counter.", ["card"], gpus)

    def _by_key(self) -> Iterator[Metric]:
        """A name has all of its outcomes from the start, so that `rate` sees each one's first rise."""
        by_key, nothing = self._counts.by_key, [0.0] * len(KeyUsage._fields)
        rows = list(product(sorted({key_name for key_name, _ in by_key}), get_args(Outcome)))
        for index, name in enumerate(KeyUsage._fields):
            samples = [
                (key_name, outcome, by_key.get((key_name, outcome), nothing)[index]) for key_name, outcome in rows
            ]
            yield _family(CounterMetricFamily, f"key_{name}", _BY_KEY[name], ["key_name", "outcome"], samples)

    def _histograms(self) -> Iterator[Metric]:
        for name, meaning in _HISTOGRAMS.items():
            bounds = [*map(str, bucket_bounds(name)), "+Inf"]
            *counts, total = self._counts.buckets.get(name) or [0.0] * (len(bounds) + 1)
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            unit = "" if name.endswith("_tokens") else "_seconds"
            yield HistogramMetricFamily(f"glm_ray_{name}{unit}", meaning, buckets, total)

    def _gauges(self) -> Iterator[Metric]:
        status, power = self._status, self._status["power"]
        info = [(self._model_name, VERSION, 1)]
        yield _family(
            GaugeMetricFamily, "info", "What is served, and by which release.", ["model_name", "version"], info
        )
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
