"""Launches pack.cu."""

from torch import Tensor

from glm_ray.kernels.runtime.launch import ceil_div, is_hopper
from glm_ray.kernels.runtime.nvrtc import Kernel

_MOST_THREADS = 1024
_BLOCK_ROUTES = 2048
_kernel = Kernel("pack", early=True)


def suits(expert_ids: Tensor, num_experts: int) -> bool:
    return is_hopper(expert_ids.device) and num_experts <= _MOST_THREADS


def pack(expert_ids: Tensor, routes: Tensor, tiles: Tensor, tile_rows: int, num_experts: int) -> None:
    threads = 32 * ceil_div(num_experts, 32) if tile_rows <= 16 else _MOST_THREADS
    numbers = (routes.shape[0], tiles.shape[0], tile_rows, _BLOCK_ROUTES)
    _kernel((ceil_div(routes.shape[0], _BLOCK_ROUTES), 1), 0, (expert_ids, routes, tiles), numbers, THREADS=threads)
