"""Unpacks a tile of a packed weight in registers, for the GEMM of gemm.py.

An E2M1 value times an e4m3 or a power-of-two scale is exact in bf16. The outer scale would not be, so the GEMM applies
that to its float32 sums.
"""

import triton
import triton.language as tl


@triton.jit
def _e2m1_values(codes: tl.tensor) -> tl.tensor:
    """A code's three low bits are those of a float16 that is 2**14 times smaller, whether subnormal or not."""
    codes = codes.to(tl.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def load_packed_tile(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    CODE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, TILE_K], from column k on, and finite past the last. GROUP is a power of two, or K."""
    TILE_N: tl.constexpr = rows.shape[0]
    PER_BYTE: tl.constexpr = 1 if CODE == "int8" else 2
    TILE_GROUPS: tl.constexpr = 1 if GROUP == K or GROUP >= TILE_K else TILE_K // GROUP
    columns = (k // PER_BYTE + tl.arange(0, TILE_K // PER_BYTE))[None, :]
    values += rows[:, None] * (K // PER_BYTE) + columns
    codes = tl.load(values) if K % TILE_K == 0 else tl.load(values, columns < K // PER_BYTE, 0)
    if PER_BYTE == 2:
        codes = tl.join(codes & 15, codes >> 4)
    codes = tl.reshape(codes, (TILE_N, TILE_GROUPS, TILE_K // TILE_GROUPS))

    groups = rows[:, None] + N * tl.minimum(k // GROUP + tl.arange(0, TILE_GROUPS), K // GROUP - 1)[None, :]
    scale = tl.load(scales + groups)
    if scales.dtype.element_ty == tl.uint8:  # an exponent alone
        scale = (scale.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    if CODE == "e2m1":
        numbers = _e2m1_values(codes)
    elif zeros is None:
        numbers = codes.to(tl.float32) - (128 if CODE == "int8" else 8)
    else:
        numbers = codes.to(tl.float32) - tl.load(zeros + groups).to(tl.float32)[:, :, None]
    return tl.reshape(numbers * scale.to(tl.float32)[:, :, None], (TILE_N, TILE_K))
