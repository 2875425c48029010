"""The all-reduce of small steps, by PyTorch's kernels that read the other GPUs' memory over NVLink.

Both kernels add the parts in the ranks' order, so every rank gets the same bits, and gets them again for the same
parts. They keep no count on the host, so CUDA graphs can replay them.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory

MAX_BYTES = 4 * 2**20  # beyond this the time goes on moving bytes, which NCCL does as fast
# In one shot a rank reads all of every part. In two it sums a share and reads the other sums, and waits once more.
_MAX_ONE_SHOT_READ_BYTES = 2 * 2**20
_ALIGNMENT_BYTES = 16


class PeerAllReduce:
    """Over torch's default process group, all of whose ranks must create one together."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        world = dist.group.WORLD
        assert world is not None
        self._group_name, self._num_ranks = world.group_name, world.size()
        gpu_indexes = torch.zeros(self._num_ranks, dtype=torch.int32, device=device)
        gpu_indexes[world.rank()] = device.index
        dist.all_reduce(gpu_indexes)
        _check_links(device.index, gpu_indexes.tolist())
        self._buffer = _symmetric_memory.empty(MAX_BYTES // dtype.itemsize, dtype=dtype, device=device)
        _symmetric_memory.rendezvous(self._buffer, world)

    def takes(self, x: Tensor) -> bool:
        """The same on every rank."""
        return x.dtype == self._buffer.dtype and x.nbytes <= MAX_BYTES and x.nbytes % _ALIGNMENT_BYTES == 0

    def __call__(self, x: Tensor) -> Tensor:
        x, shared = x.contiguous(), self._buffer[: x.numel()].view(x.shape)
        if x.nbytes * self._num_ranks <= _MAX_ONE_SHOT_READ_BYTES:
            return torch.ops.symm_mem.one_shot_all_reduce_copy(shared, x, "sum", self._group_name)
        return torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(x), "sum", self._group_name, x)


def _check_links(gpu_index: int, all_gpu_indexes: list[int]) -> None:
    """The kernels signal each other with atomics, which NVLink carries and PCIe does not."""
    from cuda.bindings import driver

    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    for other_index in set(all_gpu_indexes) - {gpu_index}:
        failure, is_supported = driver.cuDeviceGetP2PAttribute(attribute, gpu_index, other_index)
        if failure or not is_supported:
            raise RuntimeError(f"no NVLink joins GPUs {gpu_index} and {other_index}")
    if len(set(all_gpu_indexes)) < len(all_gpu_indexes):
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
