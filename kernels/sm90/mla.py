"""Launches mla_attention.cu."""

from typing import Any

import torch
from torch import Tensor

from glm_ray.kernels.interface import MlaCache
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES
from glm_ray.kernels.triton.mla_store import cache_layout

_kernel = Kernel("mla_attention", uses_pdl=True)


def suits(q: Tensor, cache: MlaCache) -> bool:
    is_bf16 = q.dtype == cache.latents.dtype == torch.bfloat16
    return _kernel.runs_on(q.device) and is_bf16 and len(q) <= 32 and cache_layout(cache)[:2] in ((512, 0), (512, 64))


def resident_blocks(device: torch.device) -> int:
    """The blocks that the GPU holds at once."""
    return devices.multiprocessors(device)


def attend(
    tensors: tuple[Any, ...],
    integers: tuple[int, int, int],
    layout: tuple[int, int, int, int, int],
    log2_scale: float,
    heads: int,
    count: int,
    pool: int,
) -> None:
    """The arguments are the Triton kernel's."""
    (tokens, splits, _), (_, rope, page_size, *strides) = integers, layout
    grid, numbers = (min(resident_blocks(tensors[0].device), tokens * splits), 1), (*integers, *strides, log2_scale)
    _kernel(
        grid, ALL_SHARED_BYTES, tensors, numbers, HEADS=heads, ROPE=rope, PAGE_SIZE=page_size, COUNT=count, POOL=pool
    )
