"""Unpacks weights: a tile in registers for the GEMM of gemm.py, or whole matrices for long chunks.

FP8 weights whose inputs stay 16-bit count as packed too. FP8 is read as bytes, which needs no GPU that has it.
An E2M1 value times an e4m3 or a power-of-two scale is exact in bf16. The outer scale would not be, so the GEMM applies
that to its float32 sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, Weight
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait

_UNPACKED_TILE = (32, 128)
_INTERLEAVED_STEPS = 16


class Layout(NamedTuple):
    """The constants of `load_packed_tile`."""

    code: str | None
    scale_code: str | None


def is_packed(weight: Weight) -> bool:
    return weight.code is not None or (weight.values.dtype == FP8 and weight.input_group is None)


def operands_of(weight: Weight) -> tuple[tuple[Tensor | None, ...], Layout]:
    """Its values, scales, zero points and outer scales, as the kernels take them."""
    values, scale, layout = weight.values, weight.scale, Layout(None, None)
    if scale is not None and is_packed(weight):
        layout = Layout(weight.code or "e4m3", {FP8: "e4m3", torch.uint8: "exponent"}.get(scale.dtype))
        values = values.view(torch.int32 if weight.code == "e2m1" else torch.uint8)
        scale = scale.view(torch.uint8) if layout.scale_code else scale
    return (values, scale, weight.zeros, weight.outer_scale), layout


@triton.jit
def _e4m3_values(codes: tl.tensor) -> tl.tensor:
    """The float32 that has their bits is smaller by the difference of the biases, whether it is subnormal or not."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20).to(tl.uint32, bitcast=True) & 0x87F00000
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _e2m1_values(words: tl.tensor) -> tl.tensor:
    """Likewise, to [rows, words, 2, 2, 2]. Each of these four has two codes' bits where two bf16 have them."""
    words = words.to(tl.uint32, bitcast=True)
    even = tl.join(words, words >> 6 | words << 26)
    odd = tl.join(words >> 3 | words << 29, (words & 0x001B001B) * 0x4108)
    pairs = tl.join(even, odd)
    bits = tl.permute(tl.join(pairs << 16, pairs), (0, 1, 4, 2, 3)) & 0x81C00000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def load_packed_tile(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_N: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_CODE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, TILE_K], from column k on, and finite past the last. GROUP is a power of two, or K."""
    TILE_N: tl.constexpr = rows.shape[0]
    PER_VALUE: tl.constexpr = 8 if CODE == "e2m1" else 2 if CODE == "int4" else 1
    GROUPS: tl.constexpr = K // GROUP
    TILE_GROUPS: tl.constexpr = 1 if GROUP == K or GROUP >= TILE_K else TILE_K // GROUP
    columns = (k // PER_VALUE + tl.arange(0, TILE_K // PER_VALUE))[None, :]
    values += matrix * (N * K // PER_VALUE) + rows[:, None] * (K // PER_VALUE) + columns
    codes = tl.load(values) if K % TILE_K == 0 else tl.load(values, columns < K // PER_VALUE, 0)
    if CODE == "e2m1":
        numbers = _e2m1_values(codes)
    elif CODE == "e4m3":
        numbers = _e4m3_values(codes)
    else:
        numbers = (tl.join(codes & 15, codes >> 4) if CODE == "int4" else codes).to(tl.float32)
    numbers = tl.reshape(numbers, (TILE_N, TILE_GROUPS, TILE_K // TILE_GROUPS))

    groups = tl.minimum(k // GROUP + tl.arange(0, TILE_GROUPS), GROUPS - 1)[None, :]
    places = rows[:, None] // SCALE_N * GROUPS + groups if CODE == "e4m3" else groups * N + rows[:, None]
    places += matrix * (N // SCALE_N * GROUPS)
    scale = tl.load(scales + places)
    if SCALE_CODE == "e4m3":
        scale = _e4m3_values(scale)
    elif SCALE_CODE == "exponent":
        scale = (scale.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    if zeros is not None:
        numbers -= tl.load(zeros + places).to(tl.float32)[:, :, None]
    elif CODE == "int4" or CODE == "int8":
        numbers -= 128 if CODE == "int8" else 8
    return tl.reshape(numbers * scale.to(tl.float32)[:, :, None], (TILE_N, TILE_K))


@Launcher
@triton.jit(do_not_specialize=["first_matrix"])
def _unpack(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outer_scale: tl.tensor,
    out: tl.tensor,
    first_matrix: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALE_N: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    SCALE_CODE: tl.constexpr,
    OUTER_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    pdl_wait()
    TILES_K: tl.constexpr = (K + TILE_K - 1) // TILE_K
    rows = tl.minimum(tl.program_id(0) // TILES_K * TILE_N + tl.arange(0, TILE_N), N - 1)
    k, place = tl.program_id(0) % TILES_K * TILE_K, tl.program_id(1).to(tl.int64)
    matrix = first_matrix + place
    tile = load_packed_tile(values, scales, zeros, matrix, rows, k, N, K, SCALE_N, GROUP, CODE, SCALE_CODE, TILE_K)
    if outer_scale is not None:
        tile *= tl.load(outer_scale + (matrix * N + rows) // OUTER_ROWS)[:, None]
    columns = k + tl.arange(0, TILE_K)[None, :]
    tl.store(out + (place * N + rows[:, None]) * K + columns, tile.to(out.dtype.element_ty), columns < K)


def unpack(weight: Weight, dtype: torch.dtype, experts: range | None = None) -> Weight:
    """The 16-bit matrix that a dense weight stands for, or those of some experts."""
    (n, k), (tile_n, tile_k), (tensors, layout) = weight.shape, _UNPACKED_TILE, operands_of(weight)
    out = weight.values.new_empty((len(experts), n, k) if experts else (n, k), dtype=dtype)
    matrices = experts or range(1)
    _unpack(
        (cdiv(n, tile_n) * cdiv(k, tile_k), len(matrices)),
        (*tensors, out),
        (n, k, *weight.block, *layout, weight.outer_rows, tile_n, tile_k),
        (matrices.start,),
    )
    return Weight(out)


@Launcher
@triton.jit(do_not_specialize=["num_steps"])
def _interleave(x: tl.tensor, out: tl.tensor, num_steps: tl.tensor, STEPS: tl.constexpr) -> None:
    pdl_wait()
    steps = tl.program_id(0).to(tl.int64) * STEPS + tl.arange(0, STEPS)[:, None]
    places, inside = steps * 128 + tl.arange(0, 128)[None, :], steps < num_steps
    by_lane = tl.reshape(tl.load(x + places, inside), (STEPS, 4, 4, 2, 4))
    tl.store(out + places, tl.reshape(tl.permute(by_lane, (0, 2, 4, 1, 3)), (STEPS, 128)), inside)


def interleave(x: Tensor) -> Tensor:
    """Brings each 128 columns into the order in which sm90/packed.cuh unpacks weights."""
    out, num_steps = torch.empty_like(x), x.numel() // 128
    _interleave((cdiv(num_steps, _INTERLEAVED_STEPS), 1), (x, out), (_INTERLEAVED_STEPS,), (num_steps,))
    return out
