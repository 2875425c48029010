"""CUDA kernels for H100 and H200. Each replaces a Triton kernel, at the shapes that its launcher's `suits` accepts."""

from glm_ray.kernels.runtime.architectures import ARCHITECTURES

ALL_SHARED_BYTES = ARCHITECTURES[90].shared_memory_bytes
