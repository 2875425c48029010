"""What launchers need to know about the device that a tensor is on."""

import sys

import torch

from glm_ray.kernels.runtime.ahead import per_gpu
from glm_ray.kernels.runtime.architectures import ARCHITECTURES, Architecture
from glm_ray.kernels.runtime.capabilities import has_fp8

# Triton's interpreter and the memory plan take the portable kernels, with no limit on their tiles.
_NOT_A_GPU = Architecture(nvrtc_target="", shared_memory_bytes=sys.maxsize)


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


@per_gpu
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
