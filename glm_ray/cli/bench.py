"""`glm-ray bench KIND`: measures each cell, shows it and saves it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from glm_ray.cli import display
from glm_ray.errors import CommandError
from glm_ray.tools.bench.bench import Bench
from glm_ray.tools.bench.kinds import Workload
from glm_ray.tools.bench.results import Cell, Results
from glm_ray.tools.bench.server import Server, key_from_environment
from glm_ray.tools.saving import check_writable, save_json


def describe_cell(cell: Cell) -> str:
    figures = {name: display.spread(values) for name, values in cell.figures.items()}
    readings = {"mean_watts": cell.mean_watts, "peak_temperature_c": cell.peak_temperature_c}
    figures |= {name: display.number(value) for name, value in readings.items() if value is not None}
    lines = [*(f"{name:<24}{value}" for name, value in figures.items()), *cell.notes]
    return "\n  ".join([f"{cell.name}: {cell.status}", *lines])


async def run(
    url: str,
    workloads: Sequence[Workload],
    rounds: int,
    model: str | None,
    timeout_s: float,
    path: Path | None,
    processes: int | None = None,
) -> None:
    """Raises CommandError at the end if a cell did not reconcile."""
    now, kind, console = datetime.now(UTC), workloads[0].kind, display.console()
    path = path or Path(f"bench-{kind}-{now:%Y%m%d-%H%M%S}.json")
    check_writable(path)
    async with Server(url, key_from_environment(), timeout_s) as server:
        if (await server.fetch("/ready")).status == 503:
            console.print(f"Waiting up to {timeout_s:g} s for {server.url} to be ready.")
        bench = await Bench.open(server, model, timeout_s)
        max_model_len = bench.model.max_model_len
        limit = max_model_len or "not stated"
        console.print(f"{bench.engine.name} at {server.url}: {bench.model.id}, max_model_len {limit}")
        fitting = list(filter(bench.holds, workloads))
        left_out = [workload.name for workload in workloads if workload not in fitting]
        if not fitting:
            raise CommandError(f"Prompt and output exceed max_model_len ({limit}) in every cell. Ask for shorter ones.")
        if left_out:
            console.print(f"Left out, as too long for the model: {'; '.join(left_out)}", soft_wrap=True)
        results = Results(
            kind=kind,
            started_at=now.isoformat(timespec="seconds"),
            url=server.url,
            engine=bench.engine.name,
            model=bench.model.id,
            max_model_len=max_model_len,
            left_out=left_out,
        )

        def progress(stage: str) -> None:
            done = len(results.cells)
            console.print(f"[{done + 1}/{len(fitting)}] {fitting[done].name}: {stage}", style="dim")

        for workload in fitting:
            results.cells.append(await bench.measure(workload, rounds, progress, processes))
            results.is_complete = len(results.cells) == len(fitting)
            console.print(describe_cell(results.cells[-1]), soft_wrap=True)
            save_json(path, results)
    console.print(f"Saved as {path}", soft_wrap=True)
    if faults := [cell.status for cell in results.cells if cell.status != "reconciled"]:
        raise CommandError(
            f"{len(faults)} of {len(fitting)} cells did not reconcile: {', '.join(dict.fromkeys(faults))}."
        )
