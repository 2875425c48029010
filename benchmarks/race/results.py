"""What a race leaves behind: a line of JSON for each cell of each engine, and the tables that compare them."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

OURS, VLLM = "glm-ray", "vllm"
_MAX_SPREAD, _MIN_CACHED_SHARE = 0.2, 0.9


def spread(figures: list[float]) -> float:
    """The range, as a share of the median."""
    return (max(figures) - min(figures)) / median(figures) if min(figures) > 0 else math.inf


class Result(NamedTuple):
    engine: str
    version: str
    device: str
    model: str  # with any `:fp8`
    cell: str
    seconds: list[float]  # of each run that counts. None do if the cell doesn't fit the engine's cache
    settings: dict[str, Any]  # those that the command changed
    # Of the last run, to tell a cache miss, or weights that make every stream alike and so spare the experts.
    fewest_cached_tokens: int = 0
    due_cached_tokens: int = 0
    distinct_last_tokens: int = 0

    @property
    def is_noisy(self) -> bool:
        return bool(self.seconds) and spread(self.seconds) > _MAX_SPREAD

    @property
    def missed_cache(self) -> bool:
        """It computed much of a prompt that the cell takes as cached."""
        return bool(self.seconds) and self.fewest_cached_tokens < _MIN_CACHED_SHARE * self.due_cached_tokens

    @property
    def is_doubtful(self) -> bool:
        return self.is_noisy or self.missed_cache

    def figure(self) -> str:
        return _in_ms(median(self.seconds)) + " \\*" * self.is_doubtful if self.seconds else "no room"

    def line(self) -> str:
        runs = ", ".join(map(_in_ms, self.seconds))
        last_run = f"{self.fewest_cached_tokens:,} tokens cached; {self.distinct_last_tokens} distinct last tokens"
        details = f" ms ({runs}; {last_run})" if self.seconds else ""
        return f"{self.engine} {self.model} {self.cell}: {self.figure()}{details}"

    def save(self, path: Path) -> None:
        with path.open("a") as file:
            file.write(json.dumps(self._asdict()) + "\n")


class Pair(NamedTuple):
    ours: Result | None
    theirs: Result | None

    @property
    def lead(self) -> float | None:
        """Their time over ours."""
        if self.ours and self.theirs and self.ours.seconds and self.theirs.seconds:
            ours_s, theirs_s = median(self.ours.seconds), median(self.theirs.seconds)
            return theirs_s / ours_s if min(ours_s, theirs_s) > 0 else None
        return None

    @property
    def is_clear(self) -> bool:
        """Neither is doubtful, and every run of one is faster than every run of the other."""
        if not (self.lead and self.ours and self.theirs) or self.ours.is_doubtful or self.theirs.is_doubtful:
            return False
        ours, theirs = self.ours.seconds, self.theirs.seconds
        return max(ours) < min(theirs) or max(theirs) < min(ours)


def load(paths: Iterable[Path]) -> list[Result]:
    results = []
    for path in paths:
        for number, line in enumerate(path.read_text().splitlines(), 1):
            try:
                results += [Result(**json.loads(line))] if line.strip() else []
            except (ValueError, TypeError) as error:
                raise ValueError(f"line {number} of {path} is no result: {error}") from None
    return results


def pairs(results: Iterable[Result]) -> dict[tuple[str, str], dict[str, Pair]]:
    """By model and kind of GPU, since times on two kinds don't compare, and then by cell. A later result replaces."""
    by_model: dict[tuple[str, str], dict[str, Pair]] = {}
    for result in results:
        cells = by_model.setdefault((result.model, result.device), {})
        ours, theirs = cells.get(result.cell, Pair(None, None))
        cells[result.cell] = Pair(result, theirs) if result.engine == OURS else Pair(ours, result)
    return by_model


def tables(results: Iterable[Result]) -> str:
    text = "\n\n".join("\n".join(_table(*key, cells)) for key, cells in pairs(results).items())
    note = f"\\* Nothing can be claimed: the runs are over {_MAX_SPREAD:.0%} apart, the two engines' overlap"
    note += ", or one missed its prefix cache."
    return f"{text}\n\n{note}" if "\\*" in text else text


def _table(model: str, device: str, cells: dict[str, Pair]) -> Iterator[str]:
    columns = [column for column in zip(*cells.values(), strict=True) if any(column)]
    engines = [sorted({f"{each.engine} {each.version}" for each in column if each}) for column in columns]
    has_both = len(columns) == 2
    headings = [f"`{model}` on {device}, ms", *map(" and ".join, engines), *[f"{VLLM} / {OURS}"] * has_both]
    yield _row(headings)
    yield "|---" * len(headings) + "|"
    for (cell, pair), *row in zip(cells.items(), *columns, strict=True):
        lead = f"{pair.lead:.2f}" + " \\*" * (not pair.is_clear) if pair.lead else ""
        yield _row([cell, *(result.figure() if result else "" for result in row), *[lead] * has_both])
    changes = {
        f"{each.engine}: {json.dumps(each.settings)}" for row in columns for each in row if each and each.settings
    }
    for change in sorted(changes):
        yield f"\nChanged settings of {change}"


def _row(fields: list[str]) -> str:
    return f"| {' | '.join(fields)} |"


def _in_ms(seconds: float) -> str:
    milliseconds = seconds * 1e3
    return f"{milliseconds:,.{0 if milliseconds >= 99.95 else 1 if milliseconds >= 9.995 else 2}f}"
