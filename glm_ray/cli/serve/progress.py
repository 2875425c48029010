"""The progress display: lines that change in place on a terminal, and plain lines into a file or a pipe."""

import io
import re
import select
import time
from contextlib import suppress
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from glm_ray.cli.serve.events import Activity

_PLAIN_PERIOD_S = 5.0  # between plain lines that differ only in their numbers
_READER_TIMEOUT_S = 1.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that the output goes to. The server must still drain, so this does not exit."""
        self.quiet = True


@dataclass
class _Line:
    activity: Activity
    started_s: float
    shown_s: float  # when it last changed


class ProgressDisplay:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or _Console(markup=False, highlight=False, emoji=False)
        self._lines: dict[str, _Line] = {}
        self._live: Live | None = None
        self._is_unread = False
        self._spinner = Spinner("dots" if self._console.encoding.startswith("utf") else "line")

    def update(self, activity: Activity) -> None:
        now_s, old = time.monotonic(), self._lines.get(activity.subject)
        if old and (old.activity == activity or self._is_too_soon(old, activity, now_s)):
            return
        line = self._lines[activity.subject] = _Line(activity, old.started_s if old else now_s, now_s)
        if not self._is_live:
            duration = f" ({now_s - line.started_s:.0f} s)" if activity.is_done else ""
            self.say(f"{activity.subject}: {activity.text}{duration}")
        elif not self._live:
            self._live = Live(console=self._console, get_renderable=self._table, refresh_per_second=4)
            with suppress(OSError):
                self._live.start(refresh=True)

    def say(self, text: str, style: str | None = None) -> None:
        """Above the changing lines. It is never wrapped, so that a command in it can be copied."""
        with suppress(OSError):  # the terminal has gone
            if self._has_room():
                self._console.print(text, style=style, soft_wrap=True)

    def finish(self) -> None:
        """Leaves the lines as they stand. A later update starts new ones below."""
        if self._live:
            with suppress(OSError):
                self._live.stop()
        self._live, self._lines = None, {}

    @property
    def _is_live(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def _has_room(self) -> bool:
        """Lines are dropped while nobody reads the pipe. Waiting for room would keep signals from being handled."""
        with suppress(io.UnsupportedOperation):  # it is no file
            timeout_s = 0 if self._is_unread else _READER_TIMEOUT_S
            self._is_unread = not select.select([], [self._console.file], [], timeout_s)[1]
        return not self._is_unread

    def _is_too_soon(self, old: _Line, new: Activity, now_s: float) -> bool:
        if self._is_live or new.is_done or now_s - old.shown_s >= _PLAIN_PERIOD_S:
            return False
        return re.sub(r"[\d,]+", "", old.activity.text) == re.sub(r"[\d,]+", "", new.text)

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 1))
        for line in list(self._lines.values()):  # a copy, since Rich calls this from its own thread
            activity = line.activity
            mark = Text("✓", "green") if activity.is_done else self._spinner
            elapsed_s = (line.shown_s if activity.is_done else time.monotonic()) - line.started_s
            table.add_row(mark, Text(activity.subject, "bold"), Text(activity.text), Text(f"{elapsed_s:.0f} s", "dim"))
        return table
