"""A one-shot all-reduce of part [tokens, hidden] for few tokens, alone or fused with add_rms_norm.

Each rank writes its part into every other rank's buffer, and then adds up what it has received. All ranks add in the
same order. A program takes one token, so it waits only for that token from the other ranks.

Calls alternate between the two halves of a buffer. No rank can be two calls ahead of another, since it needs that
rank's part to end a call. So nothing is overwritten before it is read, and nothing needs a reset. The count of calls is
read from the buffer, so a CUDA graph can replay the kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import Activations, AllReduceBuffers
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait, prefetch_and_pdl_wait
from glm_ray.kernels.triton.norm import NormOutputs, store_normed


@triton.jit
def _buffer_of(addresses: tl.tensor, owner: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses + owner).to(like.dtype), 16)


@triton.jit
def _sum_over_ranks(
    part: tl.tensor,
    addresses: tl.tensor,
    patience: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    token, columns = tl.program_id(0), tl.arange(0, TILE)
    inside = columns < HIDDEN
    local_counts = tl.load(addresses + RANKS + RANK).to(tl.pointer_type(tl.int32)) + token * RANKS
    all_counts = tl.load(addresses + RANKS + tl.arange(0, RANKS)).to(tl.pointer_type(tl.int32)) + token * RANKS
    count = tl.load(local_counts + RANK) + 1
    offsets = (2 * token + (count & 1)) * (RANKS * HIDDEN) + columns
    local = tl.load(part + token * HIDDEN + columns, inside, 0.0)
    for owner in tl.static_range(RANKS):
        if owner != RANK:
            tl.store(_buffer_of(addresses, owner, part) + RANK * HIDDEN + offsets, local, inside)
    tl.debug_barrier()  # so that a release by a few threads covers the stores of all
    tl.atomic_xchg(all_counts + RANK, count, sem="release", scope="sys")

    for sender in tl.static_range(RANKS):
        if sender != RANK:
            while (tl.atomic_add(local_counts + sender, 0, sem="acquire", scope="sys") - count < 0) & (patience != 0):
                patience -= (patience > 0).to(tl.int32)
    tl.debug_barrier()
    received, total = _buffer_of(addresses, RANK, part), tl.zeros((TILE,), tl.float32)
    for sender in tl.static_range(RANKS):
        addend = local if sender == RANK else tl.load(received + sender * HIDDEN + offsets, inside, 0.0, volatile=True)
        total += addend.to(tl.float32)
    return total.to(local.dtype)


@Launcher
@triton.jit(do_not_specialize=["patience"])
def _one_shot_all_reduce(
    part: tl.tensor,
    addresses: tl.tensor,
    patience: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    columns = tl.arange(0, TILE)
    total = _sum_over_ranks(part, addresses, patience, RANK, RANKS, HIDDEN, TILE)
    tl.store(part + tl.program_id(0) * HIDDEN + columns, total, columns < HIDDEN)


@Launcher
@triton.jit(do_not_specialize=["patience"])
def _all_reduce_add_rms_norm(
    residual: tl.tensor,
    part: tl.tensor,
    addresses: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    patience: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, TILE)
    weights = prefetch_and_pdl_wait(weight + columns, columns < HIDDEN)
    residual += token * HIDDEN + columns
    x = tl.load(residual, columns < HIDDEN, 0.0)
    update = _sum_over_ranks(part, addresses, patience, RANK, RANKS, HIDDEN, TILE)
    x = (x.to(tl.float32) + update.to(tl.float32)).to(x.dtype)
    tl.store(residual, x, columns < HIDDEN)
    store_normed(x, token, weights, normed, values, scales, EPS, HIDDEN, NUM_GROUPS, TILE_GROUPS)


def one_shot_all_reduce(part: Tensor, buffers: AllReduceBuffers) -> Tensor:
    tokens, hidden = part.shape
    constants = (buffers.rank, len(buffers.parts), hidden, next_power_of_2(hidden))
    _one_shot_all_reduce((tokens, 1), (part, buffers.addresses), constants, (buffers.patience,), warps=8)
    return part


def all_reduce_add_rms_norm(
    residual: Tensor, part: Tensor, weight: Tensor, eps: float, group: int | None, buffers: AllReduceBuffers
) -> tuple[Tensor, Activations]:
    out = NormOutputs(len(residual), weight, eps, group)
    tensors = (residual, part, buffers.addresses, *out.tensors)
    constants = (buffers.rank, len(buffers.parts), *out.constants)
    _all_reduce_add_rms_norm((len(residual), 1), tensors, constants, (buffers.patience,), out.warps)
    return out.result
