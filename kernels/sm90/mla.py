"""Launches mla_attention.cu."""

from typing import Any

import torch
from torch import Tensor

from glm_ray.kernels.interface import MlaCache, MlaLayout
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_MAX_HEADS = 32
_kernel = Kernel("mla_attention", uses_pdl=True)


def suits(q: Tensor, cache: MlaCache, layout: MlaLayout) -> bool:
    is_bf16 = q.dtype == cache.latents.dtype == torch.bfloat16
    has_shape = len(q) <= _MAX_HEADS and layout.rank == 512 and layout.rope_width in (0, 64)
    return _kernel.runs_on(q.device) and is_bf16 and has_shape


def resident_blocks(device: torch.device) -> int:
    """The blocks that the GPU holds at once."""
    return devices.multiprocessors(device)


def attend(
    tensors: tuple[Any, ...],
    integers: tuple[int, int, int],
    layout: MlaLayout,
    log2_scale: float,
    heads: int,
    count: int,
    pool: int,
) -> None:
    """The arguments are the Triton kernel's."""
    tokens, splits, _ = integers
    _kernel(
        (min(resident_blocks(tensors[0].device), tokens * splits), 1),
        ALL_SHARED_BYTES,
        tensors,
        (*integers, layout.latent_stride, layout.rope_stride, log2_scale),
        HEADS=heads,
        ROPE=layout.rope_width,
        PAGE_SIZE=layout.page_size,
        COUNT=count,
        POOL=pool,
    )
