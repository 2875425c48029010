"""Launches pack.cu."""

from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.nvrtc import Kernel

_MAX_THREADS = 1024
_BLOCK_ROUTES = 2048
_kernel = Kernel("pack", uses_pdl=True)


def suits(expert_ids: Tensor, num_experts: int) -> bool:
    return _kernel.runs_on(expert_ids.device) and num_experts <= _MAX_THREADS


def pack(expert_ids: Tensor, routes: Tensor, tiles: Tensor, tile_rows: int, num_experts: int) -> None:
    threads = 32 * cdiv(num_experts, 32) if tile_rows <= 16 else _MAX_THREADS
    numbers = (routes.shape[0], tiles.shape[0], tile_rows, _BLOCK_ROUTES)
    _kernel((cdiv(routes.shape[0], _BLOCK_ROUTES), 1), 0, (expert_ids, routes, tiles), numbers, THREADS=threads)
