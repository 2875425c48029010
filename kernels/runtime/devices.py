"""What launchers need to know about the device that a tensor is on."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import torch

from glm_ray.kernels.runtime.ahead import per_gpu
from glm_ray.kernels.runtime.architectures import ARCHITECTURES, Architecture
from glm_ray.kernels.runtime.capabilities import has_fp8

# Triton's interpreter and the memory plan take the portable kernels, with no limit on their tiles.
_NOT_A_GPU = Architecture(nvrtc_target="", shared_memory_bytes=sys.maxsize)
_reserved_multiprocessors = ContextVar("reserved_multiprocessors", default=0)


@per_gpu
def architecture(device: torch.device) -> Architecture:
    """A GPU that the table lacks gets the portable kernels, with tiles that fit its shared memory."""
    if device.type != "cuda":
        return _NOT_A_GPU
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    if capability in ARCHITECTURES:
        return ARCHITECTURES[capability]
    shared_memory_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Architecture(f"sm_{gpu.major}0", shared_memory_bytes, has_fp8=has_fp8(capability))


def multiprocessors(device: torch.device) -> int:
    """Those that a launch may count on."""
    count = _all_multiprocessors(device)
    return max(count // 2, count - _reserved_multiprocessors.get())


def reserve_multiprocessors(count: int) -> None:
    """From now on, this thread's launches leave so many to another stream."""
    _reserved_multiprocessors.set(count)


def stream_getter() -> Callable[[], int]:
    """For the handle of the current stream on this process's GPU. `torch.cuda.current_stream` is many times slower."""
    return partial(torch._C._cuda_getCurrentRawStream, torch.cuda.current_device())


@per_gpu
def _all_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
