"""Stands in for NVML: one GPU that idles at 100 W, and takes a joule for each byte of the file $TEST_FAULTS/gpu.

It has no function that changes a GPU.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_TEMPERATURE_GPU = nvmlMemory_v2 = 0


class NVMLError(Exception):
    pass


def _file(name):
    return Path(os.environ["TEST_FAULTS"], name)


def _handle(name):
    if _file("nvml-fails").exists():
        raise NVMLError("a planted fault")
    return name


def _millijoules(handle):
    return 1000 * (100 * time.monotonic() + _file("gpu").stat().st_size)


def _nothing():
    pass


def _temperature(handle, sensor):
    return 90 if _file("hot").exists() else 50


def _limit(handle):
    return 700_000


def _memory(handle, version):
    return SimpleNamespace(total=24 << 30, reserved=1 << 29)


def _capability(handle):
    return 9, 0


def _count():
    return 1


nvmlDeviceGetMemoryInfo, nvmlDeviceGetCount, nvmlDeviceGetUUID = _memory, _count, "GPU-{}".format
nvmlInit, nvmlDeviceGetHandleByUUID, nvmlDeviceGetHandleByIndex = _nothing, _handle, _handle
nvmlDeviceGetTotalEnergyConsumption, nvmlDeviceGetTemperatureV = _millijoules, _temperature
nvmlDeviceGetPowerManagementLimit, nvmlDeviceGetCudaComputeCapability = _limit, _capability
