"""Sets up the custom one-shot all-reduce: ranks map each other's buffers, and check its sums against the collective's.

If any part of the set-up fails on one rank, all ranks fall back to the collective. The exception is torch's exchange of
memory handles, in which the others would go on waiting for the rank that failed.
"""

import os
import platform
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.kernels.interface import AllReduceBuffers, KernelBackend
from glm_ray.log import logger

Result = TypeVar("Result")

# A rank sends its whole part to every other one, so larger steps are faster through the collective.
_MAX_TOKENS_OF_ALL_RANKS = 128
_CHECK_PATIENCE = {"cuda": 2**22, "cpu": 2**17}  # polls for another rank's part, which take a few seconds


class _Unusable(Exception):
    pass


def open_custom_all_reduce(group: Group, ops: KernelBackend, like: Tensor, path: str) -> AllReduceBuffers | None:
    """`like` is one token's hidden state. On the CPU the buffers are files, whose names begin with `path`."""
    max_tokens = _MAX_TOKENS_OF_ALL_RANKS // group.size
    collective = "NCCL" if like.is_cuda else "gloo"
    try:
        blocks = _map_blocks(group, AllReduceBuffers.size_bytes(max_tokens, group.size, like), like.device, path)
        buffers = AllReduceBuffers.within(blocks, group.rank, max_tokens, like)
        _check_against_collective(group, ops, buffers, like, max_tokens)
    except _Unusable as cause:
        logger.warning("peer_all_reduce can't be used, so rank %d reduces with %s: %s", group.rank, collective, cause)
        return None
    if group.rank == 0:
        logger.info("peer_all_reduce agrees with %s, and takes steps of up to %d tokens.", collective, max_tokens)
    return buffers


def _gather_integers(group: Group, device: torch.device, value: int) -> list[int]:
    values = [0] * group.size
    values[group.rank] = value
    return group.all_reduce(torch.tensor(values, device=device)).tolist()


def _on_all_ranks(group: Group, device: torch.device, action: Callable[[], Result]) -> Result:
    """Returns once every rank has done `action`, and raises on all if it failed on one."""
    try:
        result = action()
    except Exception as error:
        _gather_integers(group, device, 1)
        raise _Unusable(error) from None
    if any(failures := _gather_integers(group, device, 0)):
        raise _Unusable(f"it failed on rank {failures.index(1)}")
    return result


def _map_blocks(group: Group, size_bytes: int, device: torch.device, path: str) -> list[Tensor]:
    """Each rank's block of memory, as this rank sees it."""
    if device.type != "cuda":
        paths = [f"{path}-all-reduce-{rank}" for rank in range(group.size)]
        return _on_all_ranks(group, device, partial(_map_files, size_bytes, paths))
    gpu_indexes = _gather_integers(group, device, device.index)
    local_block = _on_all_ranks(group, device, partial(_allocate_on_gpu, size_bytes, device, gpu_indexes))
    return _on_all_ranks(group, device, partial(_map_gpus, local_block, group))


def _has_atomics(gpu_index: int, other_index: int) -> bool:
    """Whether one GPU can change another's memory atomically, as it can over NVLink and can't over PCIe."""
    from cuda.bindings import driver

    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    failure, is_supported = driver.cuDeviceGetP2PAttribute(attribute, gpu_index, other_index)
    return not failure and bool(is_supported)


def _allocate_on_gpu(size_bytes: int, device: torch.device, gpu_indexes: list[int]) -> Tensor:
    from torch.distributed import _symmetric_memory

    for other_index in set(gpu_indexes) - {device.index}:
        if not _has_atomics(device.index, other_index):
            raise RuntimeError(f"no NVLink joins GPUs {device.index} and {other_index}")
    if len(set(gpu_indexes)) < len(gpu_indexes):
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    return _symmetric_memory.empty(size_bytes, dtype=torch.uint8, device=device).zero_()


def _map_gpus(local_block: Tensor, group: Group) -> list[Tensor]:
    """torch keeps the other ranks' blocks mapped for as long as `local_block` lives."""
    from torch.distributed import _symmetric_memory

    assert dist.group.WORLD is not None
    mapped = _symmetric_memory.rendezvous(local_block, dist.group.WORLD)
    return [
        local_block if rank == group.rank else mapped.get_buffer(rank, local_block.shape, local_block.dtype)
        for rank in range(group.size)
    ]


def _map_files(size_bytes: int, paths: list[str]) -> list[Tensor]:
    if platform.machine() != "x86_64":
        raise RuntimeError(f"on the CPU it needs x86_64, not {platform.machine()}")
    return [torch.from_file(path, shared=True, size=size_bytes, dtype=torch.uint8) for path in paths]


def _check_against_collective(
    group: Group, ops: KernelBackend, buffers: AllReduceBuffers, like: Tensor, max_tokens: int
) -> None:
    for index, num_tokens in enumerate((1, 1, max_tokens, 3, max_tokens)):
        # The first round only compiles. Ranks finish that too far apart to wait for each other.
        patience = 0 if index == 0 else _CHECK_PATIENCE[like.device.type]
        random = torch.Generator().manual_seed(index * group.size + group.rank)
        # The sums of small integers are exact in any dtype and any order.
        parts = torch.randint(-15, 16, (3, num_tokens, len(like)), generator=random).to(like)
        sums = group.all_reduce(parts.clone())
        _on_all_ranks(group, like.device, partial(_check_round, ops, buffers._replace(patience=patience), parts, sums))


def _check_round(ops: KernelBackend, buffers: AllReduceBuffers, parts: Tensor, sums: Tensor) -> None:
    """Three calls with nothing between them, as in a step, so that ranks can run ahead of each other."""
    residual, weight = torch.zeros_like(parts[1]), torch.ones_like(parts[1, 0])
    first = ops.one_shot_all_reduce(parts[0], buffers)
    normed = ops.all_reduce_add_rms_norm(residual, parts[1], weight, 1.0, None, buffers)[0]
    last = ops.one_shot_all_reduce(parts[2], buffers)
    expected = ops.add_rms_norm(sums[1], None, weight, 1.0, None)[0]
    is_right = torch.equal(torch.stack([first, residual, last]), sums) and torch.allclose(normed, expected, rtol=0.01)
    if buffers.patience and not is_right:
        raise RuntimeError(f"its sums of {len(first)} tokens were wrong, or did not come")
