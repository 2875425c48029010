"""Reads GPUs through NVML, on their own host. It only reads, so it needs no privileges."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import pynvml

from glm_ray.config.settings import POWER_WINDOW_S
from glm_ray.errors import DeploymentError
from glm_ray.ipc.power import GpuReading
from glm_ray.log import logger

READ_PERIOD_S = 0.05  # the counter moves about ten times a second, and one read takes 5 ms
_FIRST_IDLE_WINDOW_S = 1.0  # short, because a starting replica waits for it
_IDLE_WINDOW_S = 2.0
_STALE_S = 2.0


class Sample(NamedTuple):
    joules: float  # since the driver was loaded
    temperature_c: float
    limit_watts: float


def _temperature_c(handle: object) -> float:
    """Drivers before 565 have only the unversioned call, and CUDA 14 drops it."""
    try:
        return pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError_FunctionNotFound:
        return pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)


def sample_nvml(gpu_id: str) -> Sample:
    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_id)
    return Sample(
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
        _temperature_c(handle),
        pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000,
    )


class _Point(NamedTuple):
    at_s: float
    joules: float

    def watts_since(self, earlier: "_Point") -> float:
        return (self.joules - earlier.joules) / (self.at_s - earlier.at_s)


class _History:
    """One GPU's energy counter, at the moments when it was seen to have moved, for a budget's window."""

    def __init__(self) -> None:
        self.points: deque[_Point] = deque()
        self.idle_watts: float | None = None

    def add(self, now_s: float, joules: float) -> None:
        if self.points:
            latest = self.points[-1]
            if joules == latest.joules:
                return
            if joules < latest.joules or now_s - latest.at_s > _STALE_S:  # it was reset, or stood still
                self.points.clear()
        self.points.append(_Point(now_s, joules))
        while len(self.points) > 2 and now_s - self.points[1].at_s >= POWER_WINDOW_S:
            self.points.popleft()
        window_s = _FIRST_IDLE_WINDOW_S if self.idle_watts is None else _IDLE_WINDOW_S
        if watts := self._mean_watts(window_s):
            self.idle_watts = min(watts, self.idle_watts or watts)

    def _mean_watts(self, window_s: float) -> float | None:
        """The oldest point is left out, because the counter had that value for some time before it was first read."""
        latest = self.points[-1]
        for point in reversed(list(self.points)[1:]):
            if latest.at_s - point.at_s >= window_s:
                return latest.watts_since(point)
        return None


class Meter:
    """It takes the lowest draw that it has seen for the idle draw, so its first second should have no work in it."""

    def __init__(
        self,
        gpu_ids: Iterable[str],
        sample: Callable[[str], Sample] = sample_nvml,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._histories = {gpu_id: _History() for gpu_id in gpu_ids}
        self._sample, self._clock = sample, clock

    def read(self) -> list[GpuReading]:
        """A reading of every GPU. There is none in the first second, nor while any counter fails or stands still."""
        try:
            gpus = [self._read(gpu_id, history) for gpu_id, history in self._histories.items()]
        except pynvml.NVMLError:
            return []
        return [gpu for gpu in gpus if gpu] if all(gpus) else []

    def _read(self, gpu_id: str, history: _History) -> GpuReading | None:
        sample = self._sample(gpu_id)
        history.add(self._clock(), sample.joules)
        latest = history.points[-1]
        if history.idle_watts is None or len(history.points) < 2 or self._clock() - latest.at_s > _STALE_S:
            return None
        return GpuReading(
            id=gpu_id,
            joules=sample.joules,
            at_s=latest.at_s,
            watts=latest.watts_since(history.points[0]),
            idle_watts=history.idle_watts,
            limit_watts=sample.limit_watts,
            temperature_c=sample.temperature_c,
        )


def open_meter(gpu_ids: list[str], ceiling_watts: float | None) -> Meter | None:
    """None if these GPUs can't be read. A ceiling that can't be checked is an error."""
    try:
        pynvml.nvmlInit()
        limits = {gpu_id: sample_nvml(gpu_id).limit_watts for gpu_id in gpu_ids}
    except pynvml.NVMLError as error:
        if ceiling_watts:
            raise DeploymentError(
                f"power_limit_ceiling_watts can't be checked, since NVML says: {error}. Mend NVML, or remove the key."
            ) from None
        logger.warning("NVML can't read this replica's GPUs (%s), so it has no power or temperature control.", error)
        return None
    check_ceiling(limits, ceiling_watts)
    return Meter(gpu_ids)


def check_ceiling(limits_watts: Mapping[str, float | None], ceiling_watts: float | None) -> None:
    if not ceiling_watts:
        return
    for gpu_id, watts in limits_watts.items():
        if watts is None:
            raise DeploymentError(f"power_limit_ceiling_watts can't be checked: NVML has no limit for GPU {gpu_id}.")
        if watts > ceiling_watts:
            raise DeploymentError(
                f"GPU {gpu_id} has a power limit of {watts:g} W, above power_limit_ceiling_watts "
                f"({ceiling_watts:g}). glm-ray never changes a GPU: have its limit lowered, or raise the ceiling."
            )


class GpuFacts(NamedTuple):
    id: str
    memory_bytes: int  # that CUDA can use
    limit_watts: float | None
    capability: int  # as 10 * major + minor
    nvlink_peers: frozenset[str] = frozenset()  # the ids of the GPUs that NVLink joins it to


def survey_gpus() -> list[GpuFacts]:
    """This host's GPUs, found with no CUDA call. The list is empty if NVML doesn't work."""

    def facts(handle: object) -> GpuFacts:
        memory, limit_watts = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2), None
        with suppress(pynvml.NVMLError):
            limit_watts = pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000
        peers = (other for other in handles if other is not handle and _has_nvlink(handle, other))
        peer_ids = frozenset(map(pynvml.nvmlDeviceGetUUID, peers))
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        usable_bytes = memory.total - memory.reserved
        return GpuFacts(pynvml.nvmlDeviceGetUUID(handle), usable_bytes, limit_watts, 10 * major + minor, peer_ids)

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [facts(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def _has_nvlink(handle: object, other: object) -> bool:
    with suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return status == pynvml.NVML_P2P_STATUS_OK
    return False


def count_linked(gpus: list[GpuFacts]) -> int:
    """The largest power of two such that, taken so many at a time, these GPUs are all joined by NVLink."""
    count = 1
    while 2 * count <= len(gpus):
        groups = (gpus[first : first + 2 * count] for first in range(0, len(gpus), 2 * count))
        if not all(other.id in gpu.nvlink_peers for group in groups for gpu, other in combinations(group, 2)):
            break
        count *= 2
    return count
