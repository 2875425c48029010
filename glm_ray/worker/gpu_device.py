"""A shard's GPU: which one it is, and what is in its memory."""

import os
import time

import torch

from glm_ray.config.settings import Settings
from glm_ray.memory.host import read_host_memory
from glm_ray.memory.sizing import RUNTIME_BYTES, Memory
from glm_ray.power.telemetry import survey_gpus

_PREDECESSOR_TIMEOUT_S = 30.0


def gpu_id(device: torch.device) -> str:
    """Its UUID. NVML ignores CUDA_VISIBLE_DEVICES, and indexes repeat between hosts, so an index won't do."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def share_gpu_between_ranks(rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts; it then uses sockets."""
    os.environ["NCCL_HOSTID"] = f"glm-ray-{os.getpid()}-{rank}"


def wait_for_budget(settings: Settings) -> None:
    """A dead shard's memory comes back a little after its replacement starts."""
    budget_bytes = Memory(torch.cuda.mem_get_info()[1]).budget_bytes(settings)
    deadline_s = time.monotonic() + _PREDECESSOR_TIMEOUT_S
    while torch.cuda.mem_get_info()[0] + RUNTIME_BYTES < budget_bytes and time.monotonic() < deadline_s:
        time.sleep(0.5)


def used_bytes(settings: Settings) -> int:
    """How much of this shard's budget is in use.

    A shard that has a GPU to itself counts other processes' memory too. One that shares it can't tell those from the
    other shards, and counts them only as far as they leave less free than its budget.
    """
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if settings.shards_per_gpu == 1:
        return total_bytes - free_bytes
    return max(torch.cuda.memory_reserved(), Memory(total_bytes).budget_bytes(settings) - free_bytes)


def read_memory(settings: Settings, expected_bytes: int) -> Memory:
    """`expected_bytes` is what the plan has in use by now. Whatever is in use beyond it is unplanned."""
    torch.cuda.empty_cache()
    unplanned_bytes, host_spare_bytes = max(0, used_bytes(settings) - expected_bytes), read_host_memory().spare_bytes
    host_gpus = max(torch.cuda.device_count(), len(survey_gpus()))  # NVML ignores CUDA_VISIBLE_DEVICES
    return Memory(torch.cuda.mem_get_info()[1], unplanned_bytes, host_spare_bytes, host_gpus)
