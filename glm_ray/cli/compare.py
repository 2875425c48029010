"""`glm-ray bench compare`: the change in each figure between two saved runs."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

from glm_ray.cli import display
from glm_ray.errors import CommandError
from glm_ray.tools.bench.results import Cell, read_results

_COLOURS = {"better": "tab:green", "worse": "tab:red"}


class Percents(NamedTuple):
    of_medians: float
    lowest: float  # between any round of one run and any round of the other
    highest: float


class Change(NamedTuple):
    cell: str
    figure: str
    before: list[float]
    after: list[float]
    doubt: str | None  # why it doesn't count

    @property
    def has_percents(self) -> bool:
        return min(self.before) > 0

    @property
    def percents(self) -> Percents:
        def percent(before: float, after: float) -> float:
            return 100 * (after / before - 1)

        return Percents(
            of_medians=percent(median(self.before), median(self.after)),
            lowest=percent(max(self.before), min(self.after)),
            highest=percent(min(self.before), max(self.after)),
        )

    @property
    def reading(self) -> str:
        if self.doubt:
            return self.doubt
        if not self.has_percents:
            return "A is zero"
        if min(len(self.before), len(self.after)) < 2:
            return "one round: no spread"
        if self.percents.lowest <= 0 <= self.percents.highest:
            return "within the spread"
        has_risen, is_a_rate = self.percents.of_medians > 0, self.figure.endswith("_per_s")
        return "better" if has_risen == is_a_rate else "worse"


def _changes(before: Cell, after: Cell) -> list[Change]:
    doubts = [f"{side}: {cell.status}" for side, cell in (("A", before), ("B", after)) if cell.status != "reconciled"]
    pairs = ((name, values, after.figures.get(name)) for name, values in before.figures.items())
    doubt = ", ".join(doubts) or None
    return [Change(before.name, name, old, new, doubt) for name, old, new in pairs if old and new]


def compare(first: Path, second: Path, plot: Path | None) -> None:
    console, runs = display.console(), [read_results(path) for path in (first, second)]
    for side, path, run in zip("AB", (first, second), runs, strict=True):
        ending = "" if run.is_complete else ", interrupted"
        console.print(f"{side}: {path} ({run.engine_release}, {run.model}, {run.started_at}{ending})", soft_wrap=True)
    before, after = ({cell.name: cell for cell in run.cells} for run in runs)
    changes = {name: _changes(cell, after[name]) for name, cell in before.items() if name in after}
    for name in before | after:
        if not changes.get(name):
            console.print(f"{name}: only one of them has figures")
            continue
        table = display.table(name, ["A", "B", "change", ""])
        for change in changes[name]:
            percents = "{:+.1f}% ({:+.1f} to {:+.1f})".format(*change.percents) if change.has_percents else ""
            table.add_row(change.figure, *map(display.spread, (change.before, change.after)), percents, change.reading)
        for reading in ("mean_watts", "peak_temperature_c"):
            if any(values := [getattr(cells[name], reading) for cells in (before, after)]):
                table.add_row(reading, *map(display.number, values))
        if len(set(counts := [cells[name].parameters.get("processes", 1) for cells in (before, after)])) > 1:
            table.add_row("client processes", *map(str, counts), "", "the clients differ")
        console.print(table)
    if not any(changes.values()):
        raise CommandError("The two runs have no measured cell in common. Run both with the same kind and options.")
    if plot:
        drawn = [change for cell in changes.values() for change in cell if change.has_percents]
        _plot(drawn, f"{second.name} against {first.name}", plot)
        console.print(f"Plotted in {plot}", soft_wrap=True)


def _plot(changes: list[Change], title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise CommandError("--plot needs matplotlib: install glm-ray with its `plot` extra.") from None
    figure = Figure((9, 1.5 + 0.28 * len(changes)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for row, change in enumerate(changes):
        label = f"{change.cell}: {change.figure}"
        labels.append(f"{label} ({change.doubt})" if change.doubt else label)
        middle, lowest, highest = change.percents
        colour = _COLOURS.get(change.reading, "tab:gray")
        axes.barh(row, middle, xerr=[[middle - lowest], [highest - middle]], color=colour, capsize=3)
    axes.set_yticks(range(len(changes)), labels, fontsize=8)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="change, % (green: better, red: worse)", ylim=(len(changes) - 0.4, -0.6))
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise CommandError(f"Can't write {path}: {error}") from None
