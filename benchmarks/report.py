"""Prints measurements as rows of a Markdown table."""

from collections.abc import Mapping, Sequence
from statistics import median


def heading(title: str, unit: str) -> None:
    print(f"\n| {title} | median, {unit} | range |\n|---|---|---|", flush=True)


def row(name: str, samples: Sequence[float]) -> None:
    def show(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    print(f"| {name} | {show(median(samples))} | {show(min(samples))} to {show(max(samples))} |", flush=True)


def shares(title: str, times: Mapping[str, float], unit: str = "ms") -> None:
    """Largest first, down to half a percent."""
    total = sum(times.values())
    print(f"\n| {title} | {unit} | share |\n|---|---|---|\n| all | {total:.4g} | |")
    for name in sorted(times, key=times.__getitem__, reverse=True):
        if times[name] >= total / 200:
            print(f"| {name[:60]} | {times[name]:.3g} | {times[name] / total:.0%} |", flush=True)
