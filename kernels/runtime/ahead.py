"""Compiles kernels before their first launch: in parallel, and while the weights load.

A profile run calls the real launchers on meta tensors. Within `compiling_ahead`, the launchers treat those as tensors
on the GPU, and request the variants that they would have launched. A variant that is missed, or that fails to compile,
is compiled at its first real launch.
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


_current = ContextVar[_Ahead | None]("compiling_ahead", default=None)


def per_gpu(look_up: Callable[[torch.device], Fact]) -> Callable[[torch.device], Fact]:
    """Caches a fact about a device. While compiling ahead, the meta device has the facts of the real GPU."""
    remembered = cache(look_up)

    @wraps(look_up)
    def fact_of(device: torch.device) -> Fact:
        return remembered(ahead.gpu if (ahead := _current.get()) else device)

    return fact_of


def request(variant: Hashable, prepare: Callable[[torch.device], object]) -> None:
    """While compiling ahead, has another thread call `prepare` with the GPU, once for each variant."""
    if (ahead := _current.get()) and variant not in ahead.requested:
        ahead.requested.add(variant)
        with suppress(RuntimeError):  # the pool has been shut down, because the `with` block failed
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
    """Runs `profile_run` on another thread. The `with` block's end waits for every variant that it has requested.

    If it requests Triton kernels, the block must launch none: see `launch._cache_launcher`.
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
