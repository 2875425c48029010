"""Sets up the one-shot all-reduce: ranks map each other's inboxes, and check its sums against the collective's.

A step that fails on one rank leaves all of them with the collective. The exception is torch's exchange of handles, in
which the others would go on waiting for that rank.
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
from glm_ray.worker import gpu_device

Result = TypeVar("Result")

_ROWS_OF_ALL_RANKS = 128  # a rank sends its whole part to each other one, so more rows are left to the collective
_CHECK_PATIENCE = {"cuda": 2**22, "cpu": 2**17}  # a few seconds


class _Unusable(Exception):
    pass


def open_custom_all_reduce(group: Group, ops: KernelBackend, like: Tensor, path: str) -> AllReduceBuffers | None:
    """For rows with the width, dtype and device of `like`. On the CPU they are files, named after `path`."""
    rows, collective = _ROWS_OF_ALL_RANKS // group.size, "NCCL" if like.is_cuda else "gloo"
    together = partial(_together, group, like.device)
    size = AllReduceBuffers.size_bytes(rows, group.size, like)
    try:
        if like.is_cuda:
            indexes = _from_all(group, like.device, like.device.index)
            own = together(lambda: _allocate_on_gpu(size, like.device, indexes))
            blocks = together(lambda: _map_gpus(own, group))
        else:
            blocks = together(lambda: _map_files(size, [f"{path}-inbox-{rank}" for rank in range(group.size)]))
        all_reduce_buffers = AllReduceBuffers.within(blocks, group.rank, rows, like)
        # The first round only compiles, which ranks finish too far apart to wait for each other.
        for index, count in enumerate((1, 1, rows, 3, rows)):
            trial = all_reduce_buffers._replace(patience=_CHECK_PATIENCE[like.device.type] if index else 0)
            random = torch.Generator().manual_seed(index * group.size + group.rank)
            parts = torch.randint(-15, 16, (3, count, len(like)), generator=random).to(like)  # any sum is exact
            together(partial(_check, ops, trial, parts, group.all_reduce(parts.clone())))
    except _Unusable as cause:
        logger.warning("peer_all_reduce can't be used, so rank %d reduces with %s: %s", group.rank, collective, cause)
        return None
    if group.rank == 0:
        logger.info("peer_all_reduce agrees with %s, and takes steps of up to %d rows.", collective, rows)
    return all_reduce_buffers


def _from_all(group: Group, device: torch.device, value: int) -> list[int]:
    values = [value * (rank == group.rank) for rank in range(group.size)]
    return group.all_reduce(torch.tensor(values, device=device)).tolist()


def _together(group: Group, device: torch.device, step: Callable[[], Result]) -> Result:
    """Returns once every rank has done `step`, and raises on all if it failed on one."""
    try:
        result = step()
    except Exception as error:
        _from_all(group, device, 1)
        raise _Unusable(error) from None
    if any(failures := _from_all(group, device, 0)):
        raise _Unusable(f"it failed on rank {failures.index(1)}")
    return result


def _allocate_on_gpu(size: int, device: torch.device, indexes: list[int]) -> Tensor:
    from torch.distributed import _symmetric_memory

    for other in set(indexes) - {device.index}:
        if not gpu_device.has_atomics(device.index, other):
            raise RuntimeError(f"no NVLink joins GPUs {device.index} and {other}")
    if len(set(indexes)) < len(indexes):
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    return _symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()


def _map_gpus(own: Tensor, group: Group) -> list[Tensor]:
    """torch keeps the others mapped for as long as `own` lives."""
    from torch.distributed import _symmetric_memory

    assert dist.group.WORLD is not None
    mapped = _symmetric_memory.rendezvous(own, dist.group.WORLD)
    return [own if rank == group.rank else mapped.get_buffer(rank, own.shape, own.dtype) for rank in range(group.size)]


def _map_files(size: int, paths: list[str]) -> list[Tensor]:
    if platform.machine() != "x86_64":
        raise RuntimeError(f"on the CPU it needs x86_64, not {platform.machine()}")
    return [torch.from_file(path, shared=True, size=size, dtype=torch.uint8) for path in paths]


def _check(ops: KernelBackend, all_reduce_buffers: AllReduceBuffers, parts: Tensor, sums: Tensor) -> None:
    """Three calls with nothing between them, as in a step, so that ranks can run ahead of each other."""
    residual, weight = torch.zeros_like(parts[1]), torch.ones_like(parts[1, 0])
    first = ops.one_shot_all_reduce(parts[0], all_reduce_buffers)
    normed = ops.all_reduce_add_rms_norm(residual, parts[1], weight, 1.0, None, all_reduce_buffers)[0]
    last = ops.one_shot_all_reduce(parts[2], all_reduce_buffers)
    expected = ops.add_rms_norm(sums[1], None, weight, 1.0, None)[0]
    is_right = torch.equal(torch.stack([first, residual, last]), sums) and torch.allclose(normed, expected, rtol=0.01)
    if all_reduce_buffers.patience and not is_right:
        raise RuntimeError(f"its sums of {len(first)} rows were wrong, or did not come")
