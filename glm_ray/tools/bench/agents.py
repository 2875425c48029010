"""Measures and judges cells of agents' sessions."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from glm_ray.errors import CommandError
from glm_ray.tools.bench.audit import Audit, usage_of
from glm_ray.tools.bench.bench import Bench, audited_cell
from glm_ray.tools.bench.kinds import Figures, elapsed_s, tpots_s
from glm_ray.tools.bench.results import Cell, Totals
from glm_ray.tools.bench.senders import open_senders, share_between
from glm_ray.tools.bench.server import Streamed
from glm_ray.tools.bench.sessions import Sessions, SessionShape, is_late, late_turns_allowed
from glm_ray.tools.bench.sweep import Sweep

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99}


class Verdict(NamedTuple):
    cell: Cell
    is_carried: bool


def _percentiles(name: str, seconds: list[float]) -> Figures:
    """By nearest rank, as `late_turns_allowed` is."""
    if not seconds:
        return {}
    values = np.percentile(seconds, list(_PERCENTILES.values()), method="inverted_cdf")
    return {f"{name}_{label}_ms": 1000 * float(value) for label, value in zip(_PERCENTILES, values, strict=True)}


def turn_figures(replies: list[Streamed], ttft_limit_s: float) -> Figures:
    if not replies:  # a cold arrival failed before the first of them
        return {}
    answered = [reply for reply in replies if not reply.error]
    timely = [reply for reply in replies if not is_late(reply, ttft_limit_s)]
    return (
        _percentiles("ttft", [reply.ttft_s for reply in answered])
        | _percentiles("tpot", tpots_s(answered))
        | {"timely_turns_percent": 100 * len(timely) / len(replies)}
    )


def _median_ttft_ms(replies: list[Streamed]) -> float:
    return 1000 * float(np.median([reply.ttft_s for reply in replies]))


def load_figures(turns: list[Streamed], arrivals: list[Streamed], cached_tokens: int | None) -> Figures:
    """Of later turns and cold arrivals, none of which failed. `cached_tokens` is that of both, if it is known.

    The tokens' time runs until the last of both has ended, so a server gains nothing by putting off cold prompts.
    """
    replies = turns + arrivals
    figures = {"warm_turns_per_s": len(turns) / elapsed_s(turns)}
    if cached_tokens is not None:
        tokens = sum(reply.usage.prompt_tokens + reply.usage.completion_tokens for reply in replies)
        figures["computed_tokens_per_s"] = (tokens - cached_tokens) / elapsed_s(replies)
    if arrivals:
        figures["arrival_ttft_ms"] = _median_ttft_ms(arrivals)
    return figures


def _cached_tokens(cell: Cell) -> int | None:
    """None if the server doesn't say."""
    if cell.usage.cached_tokens is not None:
        return cell.usage.cached_tokens
    if cell.status == "reconciled":
        return cell.counters.cached_tokens or 0  # SGLang has no series until its first hit.
    return None


def _hit_rate(cell: Cell, arrivals: list[Streamed]) -> float | None:
    """The share of the sessions' own prompt tokens that came from a cache, or None if the server doesn't say."""
    cached_tokens, cold = _cached_tokens(cell), usage_of(arrivals)
    prompt_tokens = (cell.usage.prompt_tokens or 0) - (cold.prompt_tokens or 0)
    if cached_tokens is None or not prompt_tokens:
        return None
    if arrivals and cell.usage.cached_tokens is None:  # counters don't tell the arrivals' hits from the turns'
        return None
    return (cached_tokens - (cold.cached_tokens or 0)) / prompt_tokens


@dataclass(frozen=True)
class Agents:
    bench: Bench
    shape: SessionShape
    ttft_limit_ms: int
    processes: int | None

    async def warm_up(self, progress: Callable[[str], None]) -> None:
        """One session of two turns, which also shows whether the server can run this benchmark at all."""
        bench, shape = self.bench, self.shape
        if (limit := bench.model.max_model_len) and shape.session_tokens > limit:
            raise CommandError(f"--session-tokens ({shape.session_tokens}) exceeds max_model_len ({limit}). Lower it.")
        progress("warming up")
        two_turns = replace(shape, session_tokens=shape.two_turns_tokens, think_time_ms=0, cold_every_ms=None)
        session = Sessions(two_turns, 1, bench.prompts)
        audit = Audit(bench.server, bench.engine)
        async with open_senders(bench.server, 1) as senders, audit.watching():
            for turns in (session.first_turns, partial(session.later_turns, give_up_at_ttft_s=None)):
                played = await bench.play(turns, audit, senders, with_token_ids=True)
                if played.has_failed:
                    raise CommandError(f"The warm-up, with one session, failed: {played.replies[0].error}")

    async def measure(self, count: int, may_give_up: bool, progress: Callable[[str], None]) -> Verdict:
        """The first turns have an audit of their own, so that the cell's counters are those of the later turns."""
        bench, limit_s = self.bench, self.ttft_limit_ms / 1000
        sessions, processes = Sessions(self.shape, count, bench.prompts), share_between(self.processes, count)
        figures: Figures = {}
        async with open_senders(bench.server, processes) as senders:
            progress("first turns")
            audit = Audit(bench.server, bench.engine)
            async with audit.watching():
                played = first = await bench.play(sessions.first_turns, audit, senders, with_token_ids=True)
            if not first.has_failed:
                progress(f"{self.shape.later_turns} later turns each")
                later_turns = partial(sessions.later_turns, give_up_at_ttft_s=limit_s if may_give_up else None)
                audit = Audit(bench.server, bench.engine)
                async with audit.watching():
                    played = await bench.play(later_turns, audit, senders, with_token_ids=True)
                    audit.replies += sessions.arrivals
                figures = turn_figures(played.replies, limit_s)
                figures["cold_ttft_ms"] = _median_ttft_ms(first.replies)
        parameters = self._parameters | {"concurrency": count, "processes": processes}
        rounds = {name: [value] for name, value in figures.items()}
        cell = audited_cell(f"agents {count} x ({self.shape})", parameters, rounds, audit, played.client_load)
        if cell.status != "failed request":
            load = load_figures(played.replies, sessions.arrivals, _cached_tokens(cell))
            cell.figures |= {name: [value] for name, value in load.items()}
        if self.shape.cold_every_ms:
            cell.notes.append(f"Cold prompts that arrived during the later turns: {len(sessions.arrivals)}.")
        if (hit_rate := _hit_rate(cell, sessions.arrivals)) is None:
            cell.notes.append("The hit rate is unknown: neither usage nor counters give the turns' cached tokens.")
        elif not first.has_failed:
            cell.figures["hit_rate_percent"] = [100 * hit_rate]
        return self._judge(cell, played.replies, count * self.shape.later_turns)

    def conclude(self, sweep: Sweep, cells: dict[int, Cell]) -> Cell:
        """The sweep's answer, as a cell. It is as sound as the cells on either side of it, from `cells` by count."""
        most, too_many = sweep.most_carried, sweep.fewest_not_carried
        statuses = [cell.status for count, cell in cells.items() if count in (most, too_many)]
        if too_many is None:
            note = f"The server may carry more: raise --max-sessions above {most}."
        else:
            note = f"The fewest that it did not carry: {too_many}."
        return Cell(
            name=f"agents with P90 TTFT under {self.ttft_limit_ms / 1000:g} s ({self.shape})",
            parameters=self._parameters,
            status=next((status for status in statuses if status != "reconciled"), "reconciled"),
            notes=[note],
            figures={"most_sessions": [most]},
            usage=Totals(),
            counters=Totals(),
        )

    @property
    def _parameters(self) -> dict[str, int]:
        shape = {name: value for name, value in asdict(self.shape).items() if value is not None}
        return shape | {"ttft_limit_ms": self.ttft_limit_ms}

    def _judge(self, cell: Cell, replies: list[Streamed], planned_turns: int) -> Verdict:
        if cell.status == "failed request":
            cell.notes.append("Not carried: a request failed.")
            return Verdict(cell, is_carried=False)
        late_turns = sum(is_late(reply, self.ttft_limit_ms / 1000) for reply in replies)
        is_carried = late_turns <= late_turns_allowed(planned_turns)
        cell.notes.append(
            f"{'Carried' if is_carried else 'Not carried'}: {late_turns} of {len(replies)} later turns had a TTFT of "
            f"{self.ttft_limit_ms / 1000:g} s or more."
        )
        if len(replies) < planned_turns:
            cell.notes.append(f"It gave up early, since the other {planned_turns - len(replies)} could not save P90.")
        return Verdict(cell, is_carried)
