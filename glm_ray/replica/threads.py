"""Threads for calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_daemon_thread(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """A thread pool would not do: it has a fixed size, and Python waits for its threads before it exits."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
