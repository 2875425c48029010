"""Prints measurements as rows of a Markdown table."""

from collections.abc import Sequence
from statistics import median


def heading(title: str, unit: str) -> None:
    print(f"\n| {title} | median, {unit} | range |\n|---|---|---|", flush=True)


def row(name: str, samples: Sequence[float]) -> None:
    def show(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    print(f"| {name} | {show(median(samples))} | {show(min(samples))} to {show(max(samples))} |", flush=True)
