"""What the vision tower does between its GEMMs, each in one pass. No variant depends on the number of patches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait
from glm_ray.kernels.sm90 import image_attention as sm90

_TILE_ELEMENTS = 1024  # 16 bytes for each thread of four warps


@Launcher
@triton.jit(do_not_specialize=["num_rows"])
def _norm_and_rotate_heads(
    qkv: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """A row is one patch's query or key in one head. Its halves are separate tiles, so partners meet in a thread."""
    pdl_wait()
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = tl.arange(0, HALF)[None, :]
    inside = row < num_rows
    patch, head = (row // (2 * HEADS)).to(tl.int64), row % (2 * HEADS)

    source = qkv + (patch * (3 * HEADS) + head) * (2 * HALF) + column
    first, second = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + EPS)
    weight = norms + head // HEADS * (2 * HALF) + column
    first *= inverse * tl.load(weight).to(tl.float32)
    second *= inverse * tl.load(weight + HALF).to(tl.float32)

    angles = cos_sin + patch * (2 * HALF) + column
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
    target = out + row.to(tl.int64) * (2 * HALF) + column
    tl.store(target, (first * cos - second * sin).to(out.dtype.element_ty), inside)
    tl.store(target + HALF, (second * cos + first * sin).to(out.dtype.element_ty), inside)


def norm_and_rotate_heads(qkv: Tensor, norms: Tensor, eps: float, cos_sin: Tensor) -> Tensor:
    patches, _, heads, width = qkv.shape
    out = qkv.new_empty((patches, 2, heads, width))
    num_rows, tile_rows = patches * 2 * heads, _TILE_ELEMENTS // (width // 2)
    _norm_and_rotate_heads(
        (cdiv(num_rows, tile_rows), 1), (qkv, norms, cos_sin, out), (eps, heads, width // 2, tile_rows), (num_rows,)
    )
    return out


def image_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Without a kernel of ours, it asks for torch's FlashAttention by name.

    Left to choose, torch may take cuDNN, which plans each new shape on the host. On meta tensors it would also hold all
    the scores.
    """
    if sm90.suits(q):
        return sm90.attend(q, k, v)
    queries, keys, values = (x[None].transpose(1, 2) for x in (q, k, v))
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values)[0]
    return out[0].transpose(0, 1)


@Launcher
@triton.jit
def _clamped_swiglu(
    gate_up: tl.tensor, out: tl.tensor, LIMIT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    pdl_wait()
    patch, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    source = gate_up + patch * (2 * WIDTH) + columns
    gate = tl.minimum(tl.load(source, inside, 0.0).to(tl.float32), LIMIT)
    up = tl.clamp(tl.load(source + WIDTH, inside, 0.0).to(tl.float32), -LIMIT, LIMIT)
    tl.store(out + patch * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


def clamped_swiglu(gate_up: Tensor, limit: float) -> Tensor:
    patches, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((patches, width))
    _clamped_swiglu((patches, cdiv(width, _TILE_ELEMENTS)), (gate_up, out), (limit, width, _TILE_ELEMENTS))
    return out
