"""Where the work on a request is done: on the event loop if it is brief, and else on the threads for its kind."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Literal, TypeVar

from glm_ray.api.limits import HUGE_BODY_BYTES
from glm_ray.garbage import without_gc

SHORT_BYTES = 8192  # So short a text is tokenised sooner than a thread would hand it back.
# A part of a body is an object, a list or a key. A body of a few long strings or lists is flat, and quick to parse.
_MAX_FLAT_BYTES = 32768
_MAX_FLAT_PARTS = 64
_HUGE_BODY_PARTS = 2**16
_BUDGET_PER_ITERATION_S = 0.02  # of the event loop
# For each pool. If threads ran far ahead of a busy loop, they would prepare requests that it must then refuse, because
# the earlier ones have filled the queue.
_MAX_SUBMITTED_JOBS = 32

ThreadPoolName = Literal["quick", "slow", "grammar", "huge"]
_NUM_THREADS: dict[ThreadPoolName, int] = {
    "quick": 4,  # for flat bodies without schemas, and for long replies
    "slow": 4,  # for all other bodies
    "grammar": 4,  # Each waits for a process that compiles a new grammar.
    "huge": 1,  # Its calls hold the GIL for long, and the pauses from two such threads would add up.
}

Result = TypeVar("Result")


def _count_parts(body: bytes) -> int:
    return body.count(b"{") + body.count(b"[") + body.count(b":")


def lane_of(body: bytes) -> ThreadPoolName:
    """For a body that is not parsed yet. It may have schemas, so it is never quick."""
    if len(body) >= HUGE_BODY_BYTES:
        return "huge"
    has_many_parts = len(body) > _HUGE_BODY_PARTS and _count_parts(body) > _HUGE_BODY_PARTS
    return "huge" if has_many_parts else "slow"


class Lanes:
    """A thread pool for each kind of work, so that quick work never queues behind slow work."""

    def __init__(self) -> None:
        self._executors = {name: ThreadPoolExecutor(count, name) for name, count in _NUM_THREADS.items()}
        self._job_slots = {name: asyncio.Semaphore(_MAX_SUBMITTED_JOBS) for name in _NUM_THREADS}
        self._spent_in_iteration_s = 0.0

    def suits_the_loop(self, body: bytes) -> bool:
        """Whether to parse it on the event loop. A burst would add up, so each iteration takes only some bodies."""
        if self._spent_in_iteration_s >= _BUDGET_PER_ITERATION_S:
            return False
        return len(body) <= SHORT_BYTES or (len(body) <= _MAX_FLAT_BYTES and _count_parts(body) <= _MAX_FLAT_PARTS)

    @contextmanager
    def on_the_loop(self) -> Iterator[None]:
        """Counts the time within it against this iteration's budget."""
        if not self._spent_in_iteration_s:
            asyncio.get_running_loop().call_soon(self._reset_budget)
        started_s = time.perf_counter()
        try:
            yield
        finally:
            self._spent_in_iteration_s += time.perf_counter() - started_s

    async def run(self, pool_name: ThreadPoolName, work: Callable[[], Result]) -> Result:
        """Work that is cancelled while it waits for a thread is never begun."""
        if pool_name == "huge":
            # A collection stops every thread while it goes through all objects, and such work has millions.
            work = without_gc()(work)
        async with self._job_slots[pool_name]:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._executors[pool_name], copy_context().run, work)

    def _reset_budget(self) -> None:
        self._spent_in_iteration_s = 0.0
