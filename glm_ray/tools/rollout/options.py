"""The options of a rollout. `glm-ray rollout --help` explains each."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    config: Path
    application: str | None
    is_dry_run: bool
    neighbour_urls: list[str]
    load_timeout_s: float
    inference_timeout_s: float
    drain_timeout_s: float | None
    smoke_prompt: str
    smoke_expect: str | None
    bench_concurrency: int | None
    bench_min_tokens_per_s: float | None
    restarts: bool
    stops_first: bool
    allows_key_removal: bool
    allows_two_budgets: bool
    address: str | None
    url: str | None
    record: Path | None
