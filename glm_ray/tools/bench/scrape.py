"""One reading of a server's /metrics."""

import time
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class Scrape:
    """Raises ValueError for a text that is not in Prometheus's format."""

    def __init__(self, text: str = "") -> None:
        self.at_s = time.monotonic()
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                self._samples[sample.name].append(sample)

    def __contains__(self, name: str) -> bool:
        return name in self._samples

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._samples)

    def values(self, name: str) -> list[float]:
        return [sample.value for sample in self._samples.get(name, [])]

    def total(self, name: str) -> float:
        """Over all labels."""
        return sum(self.values(name))

    def by(self, label: str, name: str) -> dict[str, float]:
        """Over all other labels."""
        totals: defaultdict[str, float] = defaultdict(float)
        for sample in self._samples.get(name, []):
            totals[sample.labels.get(label, "")] += sample.value
        return dict(totals)

    def start_time(self) -> float | None:
        """When the process that keeps the counters started. Engines have different names for that."""
        names = ("glm_ray_start_time_seconds", "process_start_time_seconds", "vllm:prompt_tokens_created")
        return next((min(self.values(name)) for name in names if name in self), None)
