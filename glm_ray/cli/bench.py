"""`glm-ray bench KIND`: measures each cell, shows it and saves it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import UNSET

from glm_ray.cli import display
from glm_ray.errors import CommandError
from glm_ray.tools.bench.agents import Agents, Verdict
from glm_ray.tools.bench.bench import Bench
from glm_ray.tools.bench.kinds import Workload
from glm_ray.tools.bench.results import Cell, Results
from glm_ray.tools.bench.server import Server, key_from_environment
from glm_ray.tools.bench.sessions import SessionShape
from glm_ray.tools.bench.sweep import Sweep
from glm_ray.tools.saving import check_writable, save_json
from glm_ray.version import VERSION


def describe_cell(cell: Cell) -> str:
    figures = {name: display.spread(values) for name, values in cell.figures.items()}
    readings = {"mean_watts": cell.mean_watts, "peak_temperature_c": cell.peak_temperature_c}
    figures |= {name: display.number(value) for name, value in readings.items() if value is not None}
    lines = [*(f"{name:<24}{value}" for name, value in figures.items()), *cell.notes]
    return "\n  ".join([f"{cell.name}: {cell.status}", *lines])


@dataclass(frozen=True)
class _Recording:
    bench: Bench
    results: Results
    path: Path

    def add(self, cell: Cell, is_last: bool) -> None:
        self.results.cells.append(cell)
        self.results.is_complete = is_last
        display.console().print(describe_cell(cell), soft_wrap=True)
        save_json(self.path, self.results)


@asynccontextmanager
async def _recording(
    kind: str, url: str, model: str | None, timeout_s: float, path: Path | None
) -> AsyncIterator[_Recording]:
    """Raises CommandError at the end if a cell did not reconcile."""
    now, console = datetime.now(UTC), display.console()
    path = path or Path(f"bench-{kind}-{now:%Y%m%d-%H%M%S}.json")
    check_writable(path)
    async with Server(url, key_from_environment(), timeout_s) as server:
        if (await server.fetch("/ready")).status == 503:
            console.print(f"Waiting up to {timeout_s:g} s for {server.url} to be ready.")
        bench = await Bench.open(server, model, timeout_s)
        results = Results(
            kind=kind,
            started_at=now.isoformat(timespec="seconds"),
            url=server.url,
            engine=bench.engine.name,
            engine_version=await server.version() or UNSET,
            bench_version=VERSION,
            model=bench.model.id,
            max_model_len=bench.model.max_model_len,
        )
        limit = bench.model.max_model_len or "not stated"
        console.print(f"{results.engine_release} at {server.url}: {bench.model.id}, max_model_len {limit}")
        yield _Recording(bench, results, path)
    console.print(f"Saved as {path}", soft_wrap=True)
    if faults := [cell.status for cell in results.cells if cell.status != "reconciled"]:
        raise CommandError(
            f"{len(faults)} of {len(results.cells)} cells did not reconcile: {', '.join(dict.fromkeys(faults))}."
        )


def _show_progress(subject: str, stage: str) -> None:
    display.console().print(f"{subject}: {stage}", style="dim")


async def run(
    url: str,
    workloads: Sequence[Workload],
    rounds: int,
    model: str | None,
    timeout_s: float,
    path: Path | None,
    processes: int | None = None,
) -> None:
    async with _recording(workloads[0].kind, url, model, timeout_s, path) as recording:
        bench = recording.bench
        fitting = list(filter(bench.holds, workloads))
        left_out = recording.results.left_out = [workload.name for workload in workloads if workload not in fitting]
        if not fitting:
            limit = bench.model.max_model_len
            raise CommandError(f"Prompt and output exceed max_model_len ({limit}) in every cell. Ask for shorter ones.")
        if left_out:
            display.console().print(f"Left out, as too long for the model: {'; '.join(left_out)}", soft_wrap=True)
        for number, workload in enumerate(fitting, 1):
            progress = partial(_show_progress, f"[{number}/{len(fitting)}] {workload.name}")
            recording.add(await bench.measure(workload, rounds, progress, processes), is_last=number == len(fitting))


async def run_agents(
    url: str,
    shape: SessionShape,
    counts: list[int] | Sweep,
    ttft_limit_ms: int,
    model: str | None,
    timeout_s: float,
    path: Path | None,
    processes: int | None,
) -> None:
    """Counts that are listed run to their end, however slow. A sweep gives up on one that can't be carried."""
    async with _recording("agents", url, model, timeout_s, path) as recording:
        agents = Agents(recording.bench, shape, ttft_limit_ms, processes)
        await agents.warm_up(partial(_show_progress, "agents"))

        async def measure(count: int, may_give_up: bool) -> Verdict:
            return await agents.measure(count, may_give_up, partial(_show_progress, f"agents {count}"))

        if isinstance(counts, Sweep):
            cells: dict[int, Cell] = {}
            while count := counts.next_count():
                verdict = await measure(count, may_give_up=True)
                cells[count] = verdict.cell
                counts.record(count, verdict.is_carried)
                recording.add(verdict.cell, is_last=False)
            recording.add(agents.conclude(counts, cells), is_last=True)
        else:
            for count in counts:
                verdict = await measure(count, may_give_up=False)
                recording.add(verdict.cell, is_last=count == counts[-1])
