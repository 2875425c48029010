"""Where the work on a request is done: on the event loop if it is brief, and else on the threads for its kind."""

import asyncio
import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Literal, TypeVar

from glm_ray.api.limits import HUGE_BODY_BYTES

SHORT_BYTES = 8192  # such a text is tokenised sooner than a thread would hand it back
_FLAT_BYTES, _FLAT_PARTS = 32768, 64
_HUGE_PARTS = 2**16
_LOOP_TURN_S = 0.02
_MAX_AHEAD = 32  # jobs of a lane; a busy loop has yet to hear that their requests have filled the queue

ThreadPoolName = Literal["quick", "slow", "grammar", "huge"]
Result = TypeVar("Result")


def _parts(body: bytes) -> int:
    return sum(map(body.count, b"{[:"))


def lane_of(body: bytes) -> ThreadPoolName:
    """Before it is parsed, so it may have schemas."""
    is_huge = len(body) >= HUGE_BODY_BYTES or (len(body) > _HUGE_PARTS and _parts(body) > _HUGE_PARTS)
    return "huge" if is_huge else "slow"


def _without_collections(work: Callable[[], Result]) -> Result:
    """A collection stops every thread while it goes through all objects, and huge work has millions until it ends."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return work()
    finally:
        if was_enabled:
            gc.enable()


class Lanes:
    """Quick work never queues behind slow work."""

    def __init__(self) -> None:
        self._threads: dict[ThreadPoolName, ThreadPoolExecutor] = {
            "quick": ThreadPoolExecutor(4, "quick"),
            "slow": ThreadPoolExecutor(4, "slow"),
            "grammar": ThreadPoolExecutor(4, "grammar"),  # each waits for a process that compiles a new grammar
            "huge": ThreadPoolExecutor(1, "huge"),  # its calls are long, and those of two would add up in a stream
        }
        self._places = {lane: asyncio.Semaphore(_MAX_AHEAD) for lane in self._threads}
        self._spent_s = 0.0  # in this turn of the loop

    def suits_the_loop(self, body: bytes) -> bool:
        """A few long strings or lists are parsed at once. A burst would add up, so each turn takes only some."""
        is_flat = len(body) <= SHORT_BYTES or (len(body) <= _FLAT_BYTES and _parts(body) <= _FLAT_PARTS)
        return is_flat and self._spent_s < _LOOP_TURN_S

    @contextmanager
    def on_the_loop(self) -> Iterator[None]:
        if not self._spent_s:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        started_s = time.perf_counter()
        try:
            yield
        finally:
            self._spent_s += time.perf_counter() - started_s

    async def run(self, lane: ThreadPoolName, work: Callable[[], Result]) -> Result:
        """Work that is cancelled before its turn is never begun."""
        if lane == "huge":
            work = partial(_without_collections, work)
        async with self._places[lane]:
            return await asyncio.get_running_loop().run_in_executor(self._threads[lane], copy_context().run, work)

    def _begin_turn(self) -> None:
        self._spent_s = 0.0
