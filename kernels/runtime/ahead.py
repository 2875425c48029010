"""Compiles kernels before their first launch: side by side, and while the weights load.

A rehearsal runs the real launchers on tensors without memory. They take these for tensors on the GPU, and ask for the
variants that they would have launched. A variant that is missed, or that fails, is left for the real launch to meet.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import NamedTuple, TypeVar

import torch

from glm_ray.log import logger

Fact = TypeVar("Fact")


class _Ahead(NamedTuple):
    gpu: torch.device
    threads: ThreadPoolExecutor
    requested: set[Hashable]


_current = ContextVar[_Ahead | None]("rehearsing", default=None)


def per_gpu(look_up: Callable[[torch.device], Fact]) -> Callable[[torch.device], Fact]:
    """Remembers a fact of a device. A rehearsal gets that of its GPU."""
    remembered = cache(look_up)

    @wraps(look_up)
    def fact_of(device: torch.device) -> Fact:
        return remembered(ahead.gpu if (ahead := _current.get()) else device)

    return fact_of


def request(variant: Hashable, prepare: Callable[[torch.device], object]) -> None:
    """In a rehearsal, has another thread call `prepare` with the GPU, once for each variant."""
    if (ahead := _current.get()) and variant not in ahead.requested:
        ahead.requested.add(variant)
        with suppress(RuntimeError):  # the block has failed, and nothing more is wanted
            ahead.threads.submit(_attempt, prepare, ahead.gpu)


def _attempt(prepare: Callable[[torch.device], object], gpu: torch.device) -> None:
    try:
        torch.cuda.set_device(gpu)
        with torch.inference_mode():
            prepare(gpu)
    except Exception:
        logger.warning("Compiling ahead failed, so the first launch will try again.", exc_info=True)


@contextmanager
def compiling_ahead(gpu: torch.device, threads: int, profile_run: Callable[[], object]) -> Iterator[None]:
    """`profile_run` runs beside the block, whose end waits for all that it has requested for.

    If it asks for Triton kernels, the block must launch none: see `launch._cache_launcher`.
    """
    pool = ThreadPoolExecutor(1 + threads, "compile")

    def run(_: torch.device) -> None:
        token = _current.set(_Ahead(gpu, pool, set()))
        try:
            profile_run()
        finally:
            _current.reset(token)

    profile = pool.submit(_attempt, run, gpu)
    try:
        yield
        profile.result()
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
