"""How the commands show tables and numbers."""

from collections.abc import Iterable
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table


def console(stderr: bool = False) -> Console:
    """Into a file or a pipe, tables are never squeezed."""
    width = None if Console(stderr=stderr).is_terminal else 200
    return Console(markup=False, highlight=False, emoji=False, width=width, stderr=stderr)


def table(heading: str, columns: Iterable[str]) -> Table:
    made = Table(heading, box=box.SIMPLE_HEAD)
    for column in columns:
        made.add_column(column, justify="right")
    return made


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    """The median, and the range."""
    middle = number(median(values))
    return f"{middle} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else middle
