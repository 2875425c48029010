"""A shard's card: which one it is, and how much of its memory the shard may use."""

import os
import time

import torch

from glm_ray.errors import DeploymentError
from glm_ray.settings import Settings

_CONTEXT_BYTES = 2**30  # an allowance for what CUDA and NCCL keep outside torch's allocator
_PREDECESSOR_TIMEOUT_S = 30.0


def card_index(assigned: int | str, mask: str | None) -> int:
    """Shards see all of their host's cards, for peer-to-peer copies. Ray names one as the mask does."""
    return mask.split(",").index(str(assigned)) if mask else int(assigned)


def share_card_with_peers(rank: int) -> None:
    """NCCL refuses two ranks on one card, unless it takes them for two hosts; it then uses sockets."""
    os.environ["NCCL_HOSTID"] = f"glm-ray-{os.getpid()}-{rank}"


def budget_bytes(settings: Settings) -> int:
    _, total = torch.cuda.mem_get_info()
    return int(total * settings.gpu_memory_fraction / settings.shards_per_gpu)


def wait_for_budget(settings: Settings, weight_bytes: int) -> None:
    """A dead shard's memory comes back a little after its replacement starts."""
    budget = budget_bytes(settings)
    if weight_bytes > budget:
        raise DeploymentError(
            f"Each shard has {weight_bytes / 2**30:.1f} GiB of weights, and a budget of {budget / 2**30:.1f} GiB. "
            "Raise tensor_parallel_size, or use an FP8 checkpoint or larger cards."
        )
    deadline = time.monotonic() + _PREDECESSOR_TIMEOUT_S
    while torch.cuda.mem_get_info()[0] + _CONTEXT_BYTES < budget and time.monotonic() < deadline:
        time.sleep(0.5)
    if (free := torch.cuda.mem_get_info()[0]) < weight_bytes:
        raise DeploymentError(
            f"Each shard has {weight_bytes / 2**30:.1f} GiB of weights, but other processes leave only "
            f"{free / 2**30:.1f} GiB of card {torch.cuda.current_device()} free."
        )


def room_bytes(settings: Settings) -> int:
    """What is left of this shard's budget. Alone on a card, it also pays for strangers' memory."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    used = total - free if settings.shards_per_gpu == 1 else torch.cuda.memory_reserved() + _CONTEXT_BYTES
    return min(free, budget_bytes(settings) - used)
