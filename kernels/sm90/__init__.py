"""CUDA kernels for H100 and H200. Each replaces a Triton kernel, at the shapes that its launcher's `suits` accepts.

packed_skinny.cu runs on the other GPUs too.
"""

from glm_ray.kernels.runtime.architectures import ARCHITECTURES

ALL_SHARED_BYTES = ARCHITECTURES[90].shared_memory_bytes
KIBIBYTES_BY_RESIDENT = {1: 225, 2: 112, 3: 74}  # of shared memory for a block, by the blocks on a multiprocessor
