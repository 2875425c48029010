"""Launches mla_attention.cu, and partial_attention.cu for a divided cache."""

from typing import Any

import torch
from torch import Tensor

from glm_ray.kernels.interface import FP8, PARTIAL_TAIL, MlaCache, MlaLayout
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_MAX_HEADS, _MAX_PARTIAL_HEADS = 32, 64
_kernel = Kernel("mla_attention", uses_pdl=True)
_partial_kernel = Kernel("partial_attention", uses_pdl=True)


def _has_widths(layout: MlaLayout) -> bool:
    return layout.rank == 512 and layout.rope_width in (0, 64)


def suits(q: Tensor, cache: MlaCache, layout: MlaLayout) -> bool:
    is_bf16 = q.dtype == cache.latents.dtype == torch.bfloat16
    return _kernel.runs_on(q.device) and is_bf16 and len(q) <= _MAX_HEADS and _has_widths(layout)


def suits_partial(q: Tensor, layout: MlaLayout) -> bool:
    has_shape = q.shape[0] * q.shape[2] <= _MAX_PARTIAL_HEADS and _has_widths(layout)
    return _partial_kernel.runs_on(q.device) and q.dtype == torch.bfloat16 and has_shape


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


def attend_partial(
    tensors: tuple[Any, ...], integers: tuple[int, int, int], layout: MlaLayout, log2_scale: float, max_keys: int
) -> None:
    """The arguments are the Triton kernel's."""
    q, latents, *_ = tensors
    (tokens, splits, _), (ranks, _, rank_heads, _) = integers, q.shape
    _partial_kernel(
        (min(resident_blocks(q.device), tokens * splits), 1),
        ALL_SHARED_BYTES,
        tensors,
        (*integers, layout.latent_stride, layout.rope_stride, log2_scale),
        HEADS=ranks * rank_heads,
        RANK_HEADS=rank_heads,
        ROPE=layout.rope_width,
        PAGE_SIZE=layout.page_size,
        MAX_KEYS=max_keys,
        IS_FP8=latents.dtype == FP8,
        TAIL=PARTIAL_TAIL,
    )
