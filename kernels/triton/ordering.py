"""float32 values as int32 keys in the same order: integers reduce in one instruction, and can be bisected."""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
