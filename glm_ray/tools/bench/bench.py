"""Measures cells on one server."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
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

_SATURATED = 0.9  # a client process that is busy for a larger share of a round may be what limits it


class Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class Models(msgspec.Struct):
    data: list[Model]


class _Round(NamedTuple):
    replies: list[Streamed]
    client_load: float  # the share of the round for which the busiest client process was running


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
        max_model_len = self.model.max_model_len
        return max_model_len is None or workload.prompt_tokens + workload.output_tokens <= max_model_len

    async def measure(
        self, workload: Workload, rounds: int, progress: Callable[[str], None], processes: int | None = None
    ) -> Cell:
        """The warm-up has an audit of its own, which waits until the server has counted it."""
        progress("warming up")
        audit = Audit(self.server, self.engine)
        figures = defaultdict[str, list[float]](list)
        load = 0.0
        processes = min(processes or processes_for(workload.concurrency), workload.concurrency)
        async with open_senders(self.server, processes) as senders:
            async with audit.watching():
                is_warm = await self._round(workload, audit, senders) is not None
            if is_warm:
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
            name=workload.name,
            parameters=asdict(workload) | {"processes": processes},
            status=status,
            notes=notes,
            figures=dict(figures),
            usage=usage_of(audit.replies),
            counters=audit.counters(),
            mean_watts=audit.mean_watts(),
            peak_temperature_c=audit.peak_temperature_c,
        )

    async def _round(self, workload: Workload, audit: Audit, senders: list[Sender]) -> _Round | None:
        """None if a request failed."""
        await self.server.wait_until_ready(self.ready_timeout_s)
        round_robin = cycle(senders)

        def send(prompt: list[int], output_tokens: int) -> Awaitable[Streamed]:
            return next(round_robin).stream(self.model.id, prompt, output_tokens)

        busy_before_s, started_s = [sender.busy_s for sender in senders], time.perf_counter()
        replies = await workload.round(send, self.prompts)
        busy_s = max(sender.busy_s - before_s for sender, before_s in zip(senders, busy_before_s, strict=True))
        audit.replies += replies
        if any(reply.error for reply in replies):
            return None
        return _Round(replies, busy_s / (time.perf_counter() - started_s))
