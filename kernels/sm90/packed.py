"""Launches packed_skinny.cu and packed_gemm.cu, the GEMMs of packed weights. A step is 128 inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, Packing, Weight
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.launch import next_power_of_2
from glm_ray.kernels.runtime.nvrtc import Kernel, tensor_map
from glm_ray.kernels.sm90 import KIBIBYTES_BY_RESIDENT

# The most tokens for packed_skinny.cu: where packed_gemm.cu takes over, and where Triton's kernel does.
_MAX_DENSE_TOKENS, _MAX_EXPERT_TOKENS, _MAX_TOKENS_ELSEWHERE = 32, 4, 64
_SKINNY_WARPS = 16  # on a multiprocessor
_CODES = ("e2m1", "int4", "int8")  # in the order of packed.cuh's enums
_SCALE_TYPES = (FP8, torch.uint8, torch.bfloat16, torch.float16, torch.float32)
_SKINNY_ROWS = 8
_skinny_kernel, _kernel = Kernel("packed_skinny", uses_pdl=True), Kernel("packed_gemm", uses_pdl=True)


class Shape(NamedTuple):
    rows: int  # of a tile
    warpgroups: int  # of a block. A multiprocessor has two


# By the most rows for each matrix. Narrow tiles spread a small GEMM over more multiprocessors.
_DENSE_SHAPES = {128: Shape(64, 1), 256: Shape(64, 2), math.inf: Shape(128, 2)}
_EXPERT_SHAPES = {1: Shape(16, 1), 4: Shape(16, 2), 8: Shape(32, 2), 40: Shape(64, 2), math.inf: Shape(128, 2)}


def suits_skinny(tokens: int, dtype: torch.dtype, *weights: Weight) -> bool:
    """`weights` are a dense one, or the experts' two."""
    values, max_tokens = weights[0].values, _MAX_TOKENS_ELSEWHERE
    if suits(dtype, *weights):
        max_tokens = _MAX_DENSE_TOKENS if values.dim() == 2 else _MAX_EXPERT_TOKENS
    is_gpu = bool(devices.architecture(values.device).nvrtc_target)
    return is_gpu and tokens <= max_tokens and all(_takes(weight, dtype) for weight in weights)


def suits(dtype: torch.dtype, *weights: Weight) -> bool:
    has_tiles = all(weight.shape[0] >= 256 and weight.shape[1] % 128 == 0 for weight in weights)
    return _kernel.runs_on(weights[0].values.device) and has_tiles and all(_takes(weight, dtype) for weight in weights)


def _takes(weight: Weight, dtype: torch.dtype) -> bool:
    n, k = weight.shape
    return bool(weight.code) and dtype == torch.bfloat16 and n % 32 == k % 32 == weight.block[1] % 16 == 0


def _constants(weight: Weight, gated: bool, top_k: int) -> dict[str, int]:
    assert weight.code and weight.scale is not None
    return {
        "N": weight.shape[0],
        "K": weight.shape[1],
        "CODE": _CODES.index(weight.code),
        "GROUP": weight.block[1],
        "SCALE_TYPE": _SCALE_TYPES.index(weight.scale.dtype),
        "SCALE_BYTES": weight.scale.itemsize,
        "HAS_ZEROS": weight.zeros is not None,
        "OUTER_ROWS": weight.outer_rows,
        "GATED": gated,
        "TOP_K": top_k,
    }


def _splits(tiles: int, steps: int, multiprocessors: int) -> int:
    """The warps that divide k. Each has four steps or more, and there are eight only if all fit the GPU at once."""
    counts = (count for count in (2, 4, 8) if steps % count == 0 and 4 * count <= steps)
    return max((count for count in counts if count <= max(4, _SKINNY_WARPS * multiprocessors / tiles)), default=1)


def multiply_skinny(
    x: Tensor,
    weight: Weight,
    *,
    gated: bool,
    limit: float | None = None,
    bias: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> Tensor:
    """With `expert_ids` the output has a row for each route, and so has x unless it is `gated`."""
    n, k = weight.shape
    num_rows, top_k = (len(x), 0) if expert_ids is None else (expert_ids.numel(), expert_ids.shape[1])
    most_tokens = next_power_of_2(num_rows // max(1, top_k))  # so that the warm-up meets every variant
    most_row_tiles = most_tokens * top_k or cdiv(most_tokens, _SKINNY_ROWS)
    splits = _splits(n // 32 * most_row_tiles, cdiv(k, 128), devices.multiprocessors(x.device))
    tiles = math.gcd(n // 32, max(1, 4 // splits))
    out = x.new_empty((num_rows, n // 2 if gated else n))
    _skinny_kernel(
        (n // 32 // tiles, num_rows if top_k else cdiv(num_rows, _SKINNY_ROWS)),
        0,
        (weight.values, weight.scale, weight.zeros, weight.outer_scale, x, bias, out, expert_ids),
        (num_rows, math.inf if limit is None else float(limit)),
        b"",
        **_constants(weight, gated, top_k),
        MAX_ROUTES=most_tokens * top_k,
        TILES=tiles,
        SPLITS=splits,
    )
    return out


def choose_shape(rows_per_matrix: float, weight: Weight) -> Shape:
    shapes = _DENSE_SHAPES if weight.values.dim() == 2 else _EXPERT_SHAPES
    return next(shape for max_rows, shape in shapes.items() if rows_per_matrix <= max_rows)


def multiply(
    x: Tensor,
    weight: Weight,
    shape: Shape,
    *,
    gated: bool,
    limit: float | None = None,
    bias: Tensor | None = None,
    packing: Packing | None = None,
) -> Tensor:
    """x is interleaved. With a `packing`, a `gated` output is too."""
    assert weight.scale is not None
    n, width, resident = weight.shape[0], 128 * shape.warpgroups, 2 // shape.warpgroups
    routes, tiles, top_k = packing or (None, None, 0)
    num_rows = len(x if routes is None else routes)
    row_tiles = cdiv(num_rows, shape.rows) if tiles is None else len(tiles)
    out = x.new_empty((num_rows, n // 2 if gated else n))
    # These sizes are those of `Shared` in the kernel, where a static_assert checks that it fits.
    step_bytes, step_groups = 16 * weight.bits, max(1, 128 // weight.block[1])
    zeros_bytes = step_groups * (width + 16)
    stage_bytes = 256 * shape.rows + width * step_bytes + step_groups * (width * weight.scale.itemsize + 16) + 16
    stage_bytes += 0 if weight.zeros is None else zeros_bytes
    kibibytes = KIBIBYTES_BY_RESIDENT[resident]
    counts, steps = ((width // 4, 2, 2, 1), (2, 1, n // 2, 16)) if gated else ((width // 4, 4, 1, 1), (4, 1, 1, 16))
    _kernel(
        (min(resident * devices.multiprocessors(x.device), row_tiles * cdiv(n, width)), 1),
        kibibytes * 1024,
        (x, weight.scale, weight.zeros, weight.outer_scale, bias, out, routes, tiles),
        (num_rows, row_tiles, math.inf if limit is None else float(limit)),
        tensor_map(weight.values, counts, steps, step_bytes),
        **_constants(weight, gated, top_k),
        ROWS=shape.rows,
        WARPGROUPS=shape.warpgroups,
        STAGES=(kibibytes * 1024 - zeros_bytes - 32 * shape.rows - 128) // stage_bytes,
        KIBIBYTES=kibibytes,
    )
    return out
