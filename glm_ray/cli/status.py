"""`glm-ray status`: /metrics, as tables."""

import asyncio
import math

from rich.console import Group, RenderableType
from rich.live import Live

from glm_ray.cli import display
from glm_ray.errors import CommandError
from glm_ray.ipc.counters import KeyUsage
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.tools.bench.server import Server, key_from_environment

_COUNTERS = [
    *("requests", "prompt_tokens", "cached_tokens", "generation_tokens", "draft_tokens", "accepted_draft_tokens"),
    "kv_transferred_tokens",
    *("cancelled_requests", "preemptions", "replays", "late_compilations"),
]
_HISTOGRAMS = ["time_to_first_token", "inter_token", "request", "queue", "transfer", "host_load"]


def quantile(buckets: dict[str, float], share: float) -> float:
    """`buckets` has cumulative counts by their upper bounds. It interpolates as Prometheus does."""
    rank, low, below = share * buckets["+Inf"], 0.0, 0.0
    for high, count in sorted((float(bound), count) for bound, count in buckets.items()):
        if count >= rank:
            return low if high == math.inf else low + (high - low) * (rank - below) / (count - below)
        low, below = high, count
    return low


def _counters(now: Scrape, earlier: Scrape | None) -> RenderableType:
    def counts(scrape: Scrape) -> dict[str, float]:
        refusals = scrape.by("cause", "glm_ray_refusals_total")
        return (
            {name: scrape.total(f"glm_ray_{name}_total") for name in _COUNTERS}
            | {
                f"{name}, {tier}": count
                for name in ("cache_hit_tokens", "cache_evicted_tokens")
                for tier, count in scrape.by("tier", f"glm_ray_{name}_total").items()
            }
            | {"refusals": sum(refusals.values())}
            | {f"  {cause}": count for cause, count in refusals.items() if count}
        )

    table = display.table("Counters", ["total", "per second"] if earlier else ["total"])
    before = counts(earlier) if earlier else {}
    for name, count in counts(now).items():
        rate = [display.number((count - before.get(name, 0)) / (now.at_s - earlier.at_s))] if earlier else []
        table.add_row(name, f"{count:,.0f}", *rate)
    return table


def _times(now: Scrape) -> RenderableType:
    table = display.table("Times, ms", ["count", "mean", "median", "P99"])
    for name in _HISTOGRAMS:
        buckets, total_s = now.by("le", f"glm_ray_{name}_seconds_bucket"), now.total(f"glm_ray_{name}_seconds_sum")
        count = buckets.get("+Inf", 0)
        seconds = [total_s / count, quantile(buckets, 0.5), quantile(buckets, 0.99)] if count else []
        table.add_row(name, f"{count:,.0f}", *(display.number(1000 * time_s) for time_s in seconds))
    return table


def _by_label(now: Scrape, title: str, label: str, columns: dict[str, str]) -> RenderableType:
    """A line for each value that `label` has in the first column's metric. `columns` has metrics by their headings."""
    table = display.table(title, columns)
    values = [now.by(label, f"glm_ray_{name}") for name in columns.values()]
    for name in values[0]:
        table.add_row(name, *(display.number(column.get(name)) for column in values))
    return table


def render(url: str, now: Scrape, earlier: Scrape | None) -> RenderableType:
    def gauge(name: str, absent: str = "-", unit: str = "") -> str:
        return display.number(now.total(f"glm_ray_{name}")) + unit if f"glm_ray_{name}" in now else absent

    state = "ready" if now.total("glm_ray_ready") else "NOT READY"
    replicas = {"running": "running_requests", "KV in use": "kv_tokens_in_use", "reserved": "kv_tokens_reserved"}
    replicas["KV tokens"] = "kv_tokens_capacity"
    if now.total("glm_ray_host_tokens_capacity"):
        replicas |= {"host in use": "host_tokens_in_use", "host tokens": "host_tokens_capacity"}
    if now.total("glm_ray_state_blocks_capacity"):
        replicas |= {"state in use": "state_blocks_in_use", "state blocks": "state_blocks_capacity"}
    gpus = {"limit, W": "gpu_power_limit_watts", "W": "gpu_power_watts", "°C": "gpu_temperature_celsius"}
    gpus["joules"] = "gpu_energy_joules_total"
    budget, gpu_budget = gauge("power_budget_watts", "none", " W"), gauge("gpu_power_budget_watts", "none", " W")
    model, version = (", ".join(now.by(label, "glm_ray_info")) or "unknown" for label in ("model_name", "version"))
    parts: list[RenderableType] = [
        f"{url}: {state}, {gauge('requests_in_progress')} in progress, {gauge('queued_requests')} queued",
        f"Model: {model}; glm-ray's version: {version}",
        f"Power: {gauge('power_watts', 'not metered', ' W')}; budget: {budget}; for each GPU: {gpu_budget}",
        _counters(now, earlier if earlier and earlier.start_time() == now.start_time() else None),
        _times(now),
        _by_label(now, "Replica", "replica", replicas),
    ]
    if "glm_ray_gpu_power_limit_watts" in now:
        parts.append(_by_label(now, "GPU", "card", gpus))
    if "glm_ray_key_requests_total" in now:
        parts.append(_by_label(now, "Key", "key_name", {name: f"key_{name}_total" for name in KeyUsage._fields}))
    return Group(*parts)


async def _read(server: Server) -> Scrape:
    status, text = await server.fetch("/metrics")
    if status == 503:
        raise CommandError(f"{server.url} is starting, or replacing its Admission.")
    if b"\nglm_ray_ready " not in text:
        raise CommandError(f"{server.url}/metrics is not glm-ray's (status {status}). Has it a route prefix?")
    return Scrape(text.decode())


async def show_status(url: str, period_s: float | None) -> None:
    """With a period it goes on until Ctrl-C, through the server's absences."""
    console = display.console()
    async with Server(url, key_from_environment()) as server:
        now = await _read(server)
        if period_s is None:
            console.print(render(server.url, now, None))
            return
        with Live(console=console, auto_refresh=False) as live:
            show = (lambda view: live.update(view, refresh=True)) if console.is_terminal else console.print
            show(render(server.url, now, None))
            while True:
                await asyncio.sleep(period_s)
                try:
                    earlier, now = now, await _read(server)
                    show(render(server.url, now, earlier))
                except CommandError as error:
                    show(str(error))
