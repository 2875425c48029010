"""What `LLM` shows while it works, and how it takes Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from glm_ray.offline.batch import Batch

_REFRESH_PERIOD_S = 0.25


@contextmanager
def start_up_status() -> Iterator[Callable[[str], None]]:
    """One line, on a terminal only. Yields a function that takes the current phase."""
    with Console(stderr=True).status("starting") as status:
        yield lambda phase: status.update(Text(phase))


@contextmanager
def progress_bar(batch: Batch, total_choices: int, is_shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. It draws on the caller's thread, so that no other slows the steps."""
    progress = Progress(
        TextColumn("Generating"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[tokens_per_s]:,.0f} output tokens/s"),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        disable=not is_shown,
    )
    task = progress.add_task("", total=total_choices, tokens_per_s=0)
    started_s = drawn_at_s = time.monotonic()

    def draw() -> None:
        nonlocal drawn_at_s
        drawn_at_s = time.monotonic()
        tokens_per_s = batch.output_tokens / max(drawn_at_s - started_s, 1e-6)
        progress.update(task, completed=batch.finished_choices, tokens_per_s=tokens_per_s, refresh=True)

    def draw_if_due() -> None:
        if time.monotonic() - drawn_at_s >= _REFRESH_PERIOD_S:
            draw()

    with progress:
        yield draw_if_due
        draw()


@contextmanager
def interrupts_held() -> Iterator[Callable[[], None]]:
    """Ctrl-C in the middle of a step would spoil the engine. Yields a function that lets a held one through."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None  # no handler of Python's runs on this thread
        return
    held = threading.Event()

    def let_through() -> None:
        if held.is_set():
            held.clear()
            handler(signal.SIGINT, None)

    signal.signal(signal.SIGINT, lambda *_: held.set())
    try:
        yield let_through
    finally:
        signal.signal(signal.SIGINT, handler)
    let_through()
