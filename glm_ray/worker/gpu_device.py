"""A shard's GPU: which one it is, and what is in its memory."""

import os
import time

import torch

from glm_ray.config.settings import Settings
from glm_ray.memory.sizing import RUNTIME_BYTES, Memory

_PREDECESSOR_TIMEOUT_S = 30.0


def gpu_index(assigned: int | str, mask: str | None) -> int:
    """Shards see all of their host's GPUs, for peer-to-peer copies. Ray names one as the mask does."""
    return mask.split(",").index(str(assigned)) if mask else int(assigned)


def gpu_id(device: torch.device) -> str:
    """Its name in NVML, which knows no mask, and which no GPU of another host has."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def share_gpu_between_ranks(rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts; it then uses sockets."""
    os.environ["NCCL_HOSTID"] = f"glm-ray-{os.getpid()}-{rank}"


def has_atomics(index: int, other: int) -> bool:
    """Whether one GPU can change another's memory atomically, as it can over NVLink and can't over PCIe."""
    from cuda.bindings import driver

    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    failure, is_supported = driver.cuDeviceGetP2PAttribute(attribute, index, other)
    return not failure and bool(is_supported)


def wait_for_budget(settings: Settings) -> None:
    """A dead shard's memory comes back a little after its replacement starts."""
    budget_bytes = Memory(torch.cuda.mem_get_info()[1]).budget_bytes(settings)
    deadline_s = time.monotonic() + _PREDECESSOR_TIMEOUT_S
    while torch.cuda.mem_get_info()[0] + RUNTIME_BYTES < budget_bytes and time.monotonic() < deadline_s:
        time.sleep(0.5)


def used_bytes(settings: Settings) -> int:
    """Of this shard's budget. Alone on a GPU it also pays for strangers; among other shards it can't tell."""
    free, total = torch.cuda.mem_get_info()
    if settings.shards_per_gpu == 1:
        return total - free
    return max(torch.cuda.memory_reserved(), Memory(total).budget_bytes(settings) - free)


def memory(settings: Settings, expected_bytes: int) -> Memory:
    """`expected_bytes` is what the plan has in use by now."""
    torch.cuda.empty_cache()
    return Memory(torch.cuda.mem_get_info()[1], max(0, used_bytes(settings) - expected_bytes))
