"""Reads a replica's GPUs on all of its hosts. This is done beside its ranks, so that no step waits for NVML."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from glm_ray.ipc.power import GpuReading
from glm_ray.log import logger
from glm_ray.power.telemetry import READ_PERIOD_S
from glm_ray.replica.executor import ByStage, Executor, RankError

_READING_TIMEOUT_S = 5.0
_CLOCK_SAMPLES = 100


class Meters:
    def __init__(self, replica_id: str, executor: Executor, gpu_ids: ByStage[list[str]]) -> None:
        self._id, self._executor, self._gpu_ids = replica_id, executor, gpu_ids
        self._clock_offsets_s = [deque[float](maxlen=_CLOCK_SAMPLES) for _ in gpu_ids]

    async def open(self) -> bool:
        """Whether every GPU can be read. Raises DeploymentError if one is above `power_limit_ceiling_watts`."""
        return all(self._gpu_ids) and all(await self._executor.call_hosts("open_meter", self._gpu_ids))

    async def restart(self) -> None:
        """Forgets the idle draw."""
        await self._executor.call_hosts("restart_meter", self._gpu_ids)

    async def first_reading(self) -> list[GpuReading]:
        """It comes before any work, and so shows the idle draw. Empty if the GPUs' counters don't move."""
        deadline_s = time.monotonic() + _READING_TIMEOUT_S
        while not (gpus := await self._read()):
            if time.monotonic() > deadline_s:
                logger.warning("%s: NVML's energy counter stands still, so it has no power control.", self._id)
                break
            await asyncio.sleep(READ_PERIOD_S)
        return gpus

    async def keep_reading(self, take: Callable[[list[GpuReading]], None]) -> NoReturn:
        """While a host's read hangs or fails, `take` gets empty lists, which stand for lost telemetry."""
        while True:
            reading = asyncio.ensure_future(self._read())
            while not (await asyncio.wait([reading], timeout=_READING_TIMEOUT_S))[0]:
                take([])
            take(reading.result())
            await asyncio.sleep(READ_PERIOD_S)

    async def _read(self) -> list[GpuReading]:
        """Of every GPU once, even if stages share it, or of none."""
        try:
            hosts = await self._executor.call_hosts("read_meter")
        except RankError:  # if the host is lost, the ranks' own call ends the replica
            return []
        now_s = time.monotonic()
        gpus: dict[str, GpuReading] = {}
        for host, offsets_s in zip(hosts, self._clock_offsets_s, strict=True):
            offsets_s.append(now_s - host.now_s)
            offset_s = min(offsets_s)  # each is too high by the time that its answer took
            gpus |= {gpu.id: replace(gpu, clock_offset_s=offset_s) for gpu in host.gpus}
        return list(gpus.values()) if all(host.gpus for host in hosts) else []
