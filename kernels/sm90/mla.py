"""Launches mla_attention.cu, mla_fp8.cu for an FP8 cache, and partial_attention.cu for a divided cache."""

from typing import Any

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, PARTIAL_TAIL, MlaCache, MlaLayout
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_MAX_HEADS, _MAX_PARTIAL_HEADS = 32, 64
_MAX_FP8_BLOCK_HEADS = 24  # more would not fit the registers
_kernel = Kernel("mla_attention", uses_pdl=True)
_fp8_kernel = Kernel("mla_fp8", uses_pdl=True)
_partial_kernel = Kernel("partial_attention", uses_pdl=True)


def _has_widths(layout: MlaLayout) -> bool:
    return layout.rank == 512 and layout.rope_width in (0, 64)


def suits(q: Tensor, cache: MlaCache, layout: MlaLayout) -> bool:
    kernel = _fp8_kernel if cache.latents.dtype == FP8 else _kernel
    return kernel.runs_on(q.device) and q.dtype == torch.bfloat16 and len(q) <= _MAX_HEADS and _has_widths(layout)


def suits_partial(q: Tensor, layout: MlaLayout) -> bool:
    has_shape = q.shape[0] * q.shape[2] <= _MAX_PARTIAL_HEADS and _has_widths(layout)
    return _partial_kernel.runs_on(q.device) and q.dtype == torch.bfloat16 and has_shape


def resident_blocks(device: torch.device) -> int:
    """The blocks that the GPU holds at once. It holds twice as many of mla_fp8.cu's."""
    return devices.multiprocessors(device)


def attend(
    tensors: tuple[Any, ...],
    integers: tuple[int, int, int],
    layout: MlaLayout,
    log2_scale: float,
    heads: int,
    count: int,
    pool: int,
    has_keys_early: bool,
) -> None:
    """The arguments are the Triton kernel's. If it `has_keys_early`, it fetches them while the kernel before runs."""
    (q, latents, *_), (tokens, splits, _) = tensors, integers
    numbers = (*integers, layout.latent_stride, layout.rope_stride, has_keys_early, log2_scale)
    shape = {"HEADS": heads, "ROPE": layout.rope_width, "PAGE_SIZE": layout.page_size, "COUNT": count, "POOL": pool}
    if latents.dtype == FP8:
        head_groups = cdiv(heads, _MAX_FP8_BLOCK_HEADS)
        octets = cdiv(heads, 8 * head_groups)
        kibibytes = 81 + 10 * octets  # of its `Shared`
        shape |= {"OCTETS": octets, "KIBIBYTES": kibibytes}
        _fp8_kernel((tokens * splits, head_groups), kibibytes * 1024, tensors, numbers, b"", **shape)
    else:
        _kernel((min(resident_blocks(q.device), tokens * splits), 1), ALL_SHARED_BYTES, tensors, numbers, b"", **shape)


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
