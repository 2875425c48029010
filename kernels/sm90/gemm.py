"""Launches gemm.cu."""

import math

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, Activations, Packing, Weight
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel, tensor_map
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

TILE_ROWS = 128
_PLAIN, _BY_CHANNEL, _BY_BLOCK = range(3)  # `Format` in instructions.cuh
_kernel = Kernel("gemm", uses_pdl=True)


def suits(weight: Weight, dtype: torch.dtype, gated: bool) -> bool:
    return _kernel.runs_on(weight.values.device) and takes_weight(weight, dtype, gated)


def takes_weight(weight: Weight, dtype: torch.dtype, gated: bool) -> bool:
    """Whether the shape and format are ones that the CUDA GEMMs, large and skinny, are written for."""
    n, k = weight.values.shape[-2:]
    is_whole = n % (256 if gated else 128) == 0 and k * weight.values.itemsize % 128 == 0
    has_format = weight.scale is None or (weight.input_group is not None and weight.block in ((1, k), (128, 128)))
    return dtype == torch.bfloat16 and is_whole and has_format


def weight_format(weight: Weight) -> int:
    if weight.scale is None:
        return _PLAIN
    return _BY_CHANNEL if weight.block[0] == 1 else _BY_BLOCK


def multiply(
    x: Activations,
    weight: Weight,
    *,
    gated: bool,
    limit: float | None = None,
    bias: Tensor | None = None,
    packing: Packing | None = None,
    quantises: bool = False,
) -> Activations:
    """If it `quantises`, the output is FP8 with a scale for each 128 columns. That needs `gated`."""
    values, (n, k) = weight.values, weight.values.shape[-2:]
    routes, tiles, top_k = packing or (None, None, 0)
    num_rows = (x.values if routes is None else routes).shape[0]
    row_tiles = cdiv(num_rows, TILE_ROWS) if tiles is None else tiles.shape[0]
    out = values.new_empty((num_rows, n // 2 if gated else n), dtype=FP8 if quantises else torch.bfloat16)
    out_scale = values.new_empty((num_rows, n // 256), dtype=torch.float32) if quantises else None
    multiprocessors = devices.multiprocessors(values.device)
    halves = 1 if not (gated or packing) and row_tiles * n // 128 <= multiprocessors else 2
    _kernel(
        (min(multiprocessors, row_tiles * cdiv(n, 128 * halves)), 1),
        ALL_SHARED_BYTES,
        (x.values, x.scale, weight.scale, bias, out, out_scale, routes, tiles),
        (
            num_rows,
            row_tiles,
            n,
            k * values.itemsize // 128,
            math.inf if limit is None else float(limit),
        ),
        tensor_map(values, (2, 4, 4, 4), (1, 8, 2, 32)) + tensor_map(x.values, (1, 1, 1, TILE_ROWS), (1, 1, 1, 1)),
        FORMAT=weight_format(weight),
        TOP_K=top_k,
        GATED=gated,
        BIASED=bias is not None,
        QUANTISES=quantises,
        HALVES=halves,
    )
    return Activations(out, out_scale)
