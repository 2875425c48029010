"""Watches a server's counters while a cell runs, and says whether they agree with what the client saw."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from msgspec.structs import asdict

from glm_ray.tools.bench.engines import Engine
from glm_ray.tools.bench.results import Totals, Verdict
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.tools.bench.server import Server, Streamed

SETTLING_S = 5.0  # engines count a request some time after they have answered it
_POLL_PERIOD_S = 0.1
_WATCH_PERIOD_S = 1.0
_SHORTEST_METERING_S = 1.0  # an energy counter moves ten times a second
_ENERGY = "glm_ray_gpu_energy_joules_total"


def usage_of(replies: list[Streamed]) -> Totals:
    usages = [reply.usage for reply in replies if not reply.error]
    cached = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    return Totals(
        requests=len(usages),
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        cached_tokens=sum(cached) if cached else None,
        generated_tokens=sum(usage.completion_tokens for usage in usages),
    )


def _show(totals: Totals) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in asdict(totals).items() if count is not None)


class Audit:
    """Add every reply to `replies` while it is `watching`."""

    def __init__(self, server: Server, engine: Engine) -> None:
        self.replies: list[Streamed] = []
        self.peak_temperature_c: float | None = None
        self._server, self._engine = server, engine
        self._first = self._latest = self._at_end = Scrape()
        self._was_reset = self._has_baseline = False

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        first = await self._server.scrape() or await self._server.scrape()  # a busy server gets a second chance
        self._first = self._latest = first or Scrape()
        self._has_baseline = first is not None
        watcher = asyncio.ensure_future(self._watch())
        try:
            yield
        finally:
            watcher.cancel()
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + SETTLING_S
        await self._look()
        self._at_end = self._latest
        while (self._is_behind() or self._is_busy(self._latest)) and loop.time() < deadline_s:
            await asyncio.sleep(_POLL_PERIOD_S)
            await self._look()

    def counters(self) -> Totals:
        names = {field: name for field, name in self._engine.counters.items() if name in self._latest}
        return Totals(**{field: self._moved(name) for field, name in names.items()})

    def mean_watts(self) -> float | None:
        before, after = (scrape.by("card", _ENERGY) for scrape in (self._first, self._at_end))
        elapsed_s = self._at_end.at_s - self._first.at_s
        is_metered = self._at_end.values("glm_ray_power_watts") and before.keys() == after.keys()
        if not is_metered or elapsed_s < _SHORTEST_METERING_S:
            return self._at_end.total("glm_ray_power_watts") or None
        return (sum(after.values()) - sum(before.values())) / elapsed_s

    def verdict(self) -> tuple[Verdict, list[str]]:
        """The verdict is the first thing that is wrong. The notes have the evidence for everything that is."""
        faults = list(self._faults())
        notes = [note for _, note in faults]
        if usage_of(self.replies).cached_tokens is None and (cached := self.counters().cached_tokens):
            advice = self._engine.advice.get("usage", "")
            notes.append(f"{cached} cached tokens could not be checked, since usage leaves them out.{advice}")
        if (replays := self._moved("glm_ray_replays_total")) > 0:
            notes.append(f"The times include {replays} replays after a failure in the server.")
        if not faults:
            return "reconciled", notes
        first_verdict, _ = faults[0]
        return first_verdict, notes

    def _faults(self) -> Iterator[tuple[Verdict, str]]:
        engine, usage = self._engine, usage_of(self.replies)
        comparison = f"The counters moved by {_show(self.counters())}, and the client saw {_show(usage)}."
        if errors := [reply.error for reply in self.replies if reply.error]:
            yield "failed request", f"{len(errors)} of {len(self.replies)} requests failed. The first: {errors[0]}"
        if self._was_reset:
            yield "counter reset", "The server's counters started again from zero."
            return
        if not engine.counters:
            yield "missing counters", "Its /metrics is not that of glm-ray, vLLM or SGLang."
        elif not self._has_baseline:
            yield "missing counters", "/metrics did not answer before the cell."
        elif absent := self._absent():
            yield "missing counters", f"/metrics has no {', '.join(absent)}.{engine.advice.get('counters', '')}"
        elif errors:
            pass  # engines differ in what they count of a request that fails
        elif any(excess > 0 for excess in self._excesses()):
            yield "other traffic", comparison
        elif self._is_behind():
            yield "missing counters", f"{comparison} Are there several servers behind this address?"
        elif self._is_busy(self._first) or self._is_busy(self._latest) or any(map(self._moved, engine.unanswered)):
            yield "other traffic", "The server was working on requests that were not the benchmark's."
        if count := self._moved("glm_ray_late_compilations_total"):
            yield "late compilation", f"{count} kernels were compiled meanwhile; the server's log names them."

    def _absent(self) -> list[str]:
        """The counters that the server should show by now, and doesn't."""
        usage, engine = asdict(usage_of(self.replies)), self._engine
        due = (name for field, name in engine.counters.items() if usage[field] or field not in engine.lazy_counters)
        return [name for name in due if name not in self._latest]

    def _excesses(self) -> list[int]:
        """By how much each counter has moved further than the client's usage. Negative if it is behind."""
        usage, counters = asdict(usage_of(self.replies)), asdict(self.counters())
        return [(counters[field] or 0) - usage[field] for field in self._engine.counters if usage[field] is not None]

    def _is_behind(self) -> bool:
        return not self._was_reset and any(excess < 0 for excess in self._excesses())

    def _is_busy(self, scrape: Scrape) -> bool:
        return any(map(scrape.total, self._engine.in_progress))

    def _moved(self, name: str) -> int:
        return round(self._latest.total(name) - self._first.total(name))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_PERIOD_S)
            await self._look()

    async def _look(self) -> None:
        if (scrape := await self._server.scrape()) is None:
            return
        earlier, self._latest = self._latest, scrape
        self._was_reset |= earlier.start_time() not in (None, scrape.start_time())
        self._was_reset |= any(scrape.total(name) < earlier.total(name) for name in self._engine.counters.values())
        for temperature_c in scrape.values("glm_ray_gpu_temperature_celsius"):
            self.peak_temperature_c = max(temperature_c, self.peak_temperature_c or temperature_c)
