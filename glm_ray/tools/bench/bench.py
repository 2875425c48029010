"""Measures cells on one server."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import cycle
from typing import NamedTuple, Self

import msgspec

from glm_ray.errors import CommandError
from glm_ray.tools.bench.audit import Audit, usage_of
from glm_ray.tools.bench.engines import Engine, recognise
from glm_ray.tools.bench.kinds import Workload
from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.results import Cell
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.tools.bench.senders import Sender, open_senders, processes_for
from glm_ray.tools.bench.server import Server, Streamed

_SATURATED = 0.9


class Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class Models(msgspec.Struct):
    data: list[Model]


class _Round(NamedTuple):
    replies: list[Streamed]
    client_load: float  # of its busiest process


@dataclass(frozen=True)
class Bench:
    server: Server
    engine: Engine
    model: Model
    prompts: Prompts
    ready_timeout_s: float

    @classmethod
    async def open(cls, server: Server, model_name: str | None, ready_timeout_s: float) -> Self:
        await server.wait_until_ready(ready_timeout_s)
        models: list[Model] = (await server.json("/v1/models", kind=Models)).data
        if not (model := next((model for model in models if model_name in (None, model.id)), None)):
            names = ", ".join(model.id for model in models) or "none"
            raise CommandError(f"{server.url} has no model {model_name or 'at all'}. It has: {names}.")
        engine = recognise(model.owned_by or "", await server.scrape() or Scrape())
        return cls(server, engine, model, await Prompts.ask(server, model.id), ready_timeout_s)

    def holds(self, workload: Workload) -> bool:
        most = self.model.max_model_len
        return most is None or workload.prompt_tokens + workload.output_tokens <= most

    async def measure(
        self, workload: Workload, rounds: int, progress: Callable[[str], None], processes: int | None = None
    ) -> Cell:
        """The warm-up has an audit of its own, which waits until the server has counted it."""
        progress("warming up")
        audit, figures, load = Audit(self.server, self.engine), defaultdict[str, list[float]](list), 0.0
        processes = min(processes or processes_for(workload.concurrency), workload.concurrency)
        async with open_senders(self.server, processes) as senders:
            async with audit.watching():
                is_sound = await self._round(workload, audit, senders) is not None
            if is_sound:
                audit = Audit(self.server, self.engine)
                async with audit.watching():
                    for number in range(1, rounds + 1):
                        progress(f"round {number} of {rounds}")
                        if (done := await self._round(workload, audit, senders)) is None:
                            break
                        load = max(load, done.client_load)
                        for name, value in workload.figures(done.replies).items():
                            figures[name].append(value)
        status, notes = audit.verdict()
        if load > _SATURATED:
            notes.append(f"The client may be the limit: a process, of {processes}, was {min(load, 1):.0%} busy.")
        return Cell(
            *(workload.name, asdict(workload) | {"processes": processes}, status, notes, dict(figures)),
            *(usage_of(audit.replies), audit.counters(), audit.mean_watts(), audit.peak_temperature_c),
        )

    async def _round(self, workload: Workload, audit: Audit, senders: list[Sender]) -> _Round | None:
        """None if a request failed."""
        await self.server.wait_until_ready(self.ready_timeout_s)
        turns, before_s, started_s = cycle(senders), [each.busy_s for each in senders], time.perf_counter()
        replies = await workload.round(lambda *request: next(turns).stream(self.model.id, *request), self.prompts)
        busy_s = max(each.busy_s - earlier_s for each, earlier_s in zip(senders, before_s, strict=True))
        audit.replies += replies
        if any(reply.error for reply in replies):
            return None
        return _Round(replies, busy_s / (time.perf_counter() - started_s))
