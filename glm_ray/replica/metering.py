"""Reads a replica's GPUs. This is done beside its ranks and not in them, so that no step waits for NVML."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from glm_ray.ipc.power import GpuReading
from glm_ray.log import logger
from glm_ray.power.telemetry import READ_PERIOD_S, Meter

_READING_TIMEOUT_S = 5.0


async def first_reading(replica_id: str, meter: Meter) -> list[GpuReading]:
    """It comes before any work, and so shows the idle draw. Empty if the GPUs' counters don't move."""
    deadline_s = time.monotonic() + _READING_TIMEOUT_S
    while not (gpus := await asyncio.to_thread(meter.read)):
        if time.monotonic() > deadline_s:
            logger.warning("%s: NVML's energy counter stands still, so it has no power control.", replica_id)
            break
        await asyncio.sleep(READ_PERIOD_S)
    return gpus


async def keep_reading(meter: Meter, take: Callable[[list[GpuReading]], None]) -> NoReturn:
    """While a read hangs, `take` gets empty lists, which stand for lost telemetry."""
    while True:
        reading = asyncio.ensure_future(asyncio.to_thread(meter.read))
        while not (await asyncio.wait([reading], timeout=_READING_TIMEOUT_S))[0]:
            take([])
        take(reading.result())
        await asyncio.sleep(READ_PERIOD_S)
