"""Measures cells on one server."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple, Self

import msgspec

from glm_ray.errors import CommandError
from glm_ray.tools.bench.audit import Audit, usage_of
from glm_ray.tools.bench.engines import Engine, recognise
from glm_ray.tools.bench.kinds import Send, Workload
from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.results import Cell
from glm_ray.tools.bench.scrape import Scrape
from glm_ray.tools.bench.senders import Sender, open_senders, share_between
from glm_ray.tools.bench.server import Server, Streamed

_SATURATED = 0.9  # a client process that is busy for a larger share of a round may be what limits it


class Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class Models(msgspec.Struct):
    data: list[Model]


class Round(NamedTuple):
    replies: list[Streamed]
    client_load: float  # the share of the round for which the busiest client process was running

    @property
    def has_failed(self) -> bool:
        return any(reply.error for reply in self.replies)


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
        processes = share_between(processes, workload.concurrency)
        one_round = partial(workload.round, prompts=self.prompts)
        async with open_senders(self.server, processes) as senders:
            async with audit.watching():
                is_warm = not (await self.play(one_round, audit, senders)).has_failed
            if is_warm:
                audit = Audit(self.server, self.engine)
                async with audit.watching():
                    for number in range(1, rounds + 1):
                        progress(f"round {number} of {rounds}")
                        if (done := await self.play(one_round, audit, senders)).has_failed:
                            break
                        load = max(load, done.client_load)
                        for name, value in workload.figures(done.replies).items():
                            figures[name].append(value)
        parameters = asdict(workload) | {"processes": processes}
        return audited_cell(workload.name, parameters, dict(figures), audit, load)

    async def play(
        self,
        requests: Callable[[Send], Awaitable[list[Streamed]]],
        audit: Audit,
        senders: list[Sender],
        with_token_ids: bool = False,
    ) -> Round:
        """Lets `requests` send through the senders in turn, and adds its replies to the audit."""
        await self.server.wait_until_ready(self.ready_timeout_s)
        round_robin = cycle(senders)

        def send(prompt: list[int], output_tokens: int) -> Awaitable[Streamed]:
            return next(round_robin).stream(self.model.id, prompt, output_tokens, with_token_ids)

        busy_before_s, started_s = [sender.busy_s for sender in senders], time.perf_counter()
        replies = await requests(send)
        busy_s = max(sender.busy_s - before_s for sender, before_s in zip(senders, busy_before_s, strict=True))
        audit.replies += replies
        return Round(replies, busy_s / (time.perf_counter() - started_s))


def audited_cell(
    name: str, parameters: dict[str, int], figures: dict[str, list[float]], audit: Audit, client_load: float
) -> Cell:
    status, notes = audit.verdict()
    if client_load > _SATURATED:
        processes = parameters["processes"]
        notes.append(f"The client may be the limit: a process, of {processes}, was {min(client_load, 1):.0%} busy.")
    return Cell(
        name=name,
        parameters=parameters,
        status=status,
        notes=notes,
        figures=figures,
        usage=usage_of(audit.replies),
        counters=audit.counters(),
        mean_watts=audit.mean_watts(),
        peak_temperature_c=audit.peak_temperature_c,
    )
