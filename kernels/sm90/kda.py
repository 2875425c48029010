"""Launches solve_tiles.cu."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import KDA_TILE_TOKENS, L2_EPS
from glm_ray.kernels.runtime.nvrtc import Kernel

_SHARED_BYTES = 75 * 1024
_kernel = Kernel("solve_tiles")


def suits(qkv: Tensor, taps: int, width: int) -> bool:
    return _kernel.runs_on(qkv.device) and (qkv.dtype, taps, width, KDA_TILE_TOKENS) == (torch.bfloat16, 4, 128, 32)


def solve_tiles(blocks: int, tensors: tuple[Tensor, ...], lowest: float, heads: int, window_stride: int) -> None:
    _kernel((blocks, 1), _SHARED_BYTES, tensors, (window_stride, float(lowest), L2_EPS), HEADS=heads)
