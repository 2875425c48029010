"""Launches image_attention.cu."""

import math

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.nvrtc import Kernel, page_map
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_WIDTH, _TILE_PATCHES, _PIECE_BYTES = 64, 128, 16
_kernel = Kernel("image_attention", uses_pdl=True)


def suits(q: Tensor) -> bool:
    return _kernel.runs_on(q.device) and q.dtype == torch.bfloat16 and q.shape[-1] == _WIDTH


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each operand's patches may lie apart, but not a patch's heads."""
    patches, heads, _ = q.shape
    out = q.new_empty(q.shape)
    _kernel(
        (cdiv(patches, _TILE_PATCHES), heads),
        ALL_SHARED_BYTES,
        (q, out),
        (patches, q.stride(0) * q.itemsize // _PIECE_BYTES, _WIDTH**-0.5 * math.log2(math.e)),
        page_map(k[None], _TILE_PATCHES) + page_map(v[None], _TILE_PATCHES),
    )
    return out
