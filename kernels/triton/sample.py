"""Sampling without a sort: float32 logits [rows, vocabulary] to one token per row.

A program makes a few passes over its row, which stays in L2, and skips those that its settings don't need.
The token is the argmax of logit / temperature + Gumbel noise. top_k finds its threshold by bisection.
top_p draws first and checks afterwards: when the winner lies outside the nucleus, so does everything
below it, and the same noise draws again among the rest. That ends on the very token that sorting gives.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.kernels.interface import Sampled, SamplingTable
from glm_ray.kernels.runtime.launch import Launcher, next_power_of_2, pdl_wait
from glm_ray.kernels.triton.ordering import LOWEST_KEY, to_key


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _load(logits: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + ids, ids < VOCABULARY, float("-inf"))


@triton.jit
def _winner(best: tl.tensor, best_ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCABULARY - 1))


@triton.jit
def _mass(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    lowest_key: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The sum of exp((logit - peak) / temperature) over the logits from `lowest_key` up."""
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCABULARY, TILE):
        x = _load(logits, start + tl.arange(0, TILE), VOCABULARY)
        total += tl.where(to_key(x) >= lowest_key, tl.exp((x - peak) / temperature), 0.0)
    return tl.sum(total)


@triton.jit
def _kth_key(logits: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A key that the k largest logits reach and, ties apart, no others."""
    low = tl.full((), LOWEST_KEY, tl.int64)
    high = -low
    while high - low > 1:
        middle = (low + high) >> 1
        counts = tl.zeros((TILE,), tl.int32)
        for start in range(0, VOCABULARY, TILE):
            x = _load(logits, start + tl.arange(0, TILE), VOCABULARY)
            counts += (to_key(x) >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return low.to(tl.int32)


@Launcher
@triton.jit
def _sample(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    token_ids: tl.tensor,
    normalisers: tl.tensor,
    VOCABULARY: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    row = tl.program_id(0)
    logits += row.to(tl.int64) * ROW_STRIDE
    slot = tl.load(slots + row)
    lanes = tl.arange(0, TILE)

    best = tl.full((TILE,), float("-inf"), tl.float32)
    best_ids = tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCABULARY, TILE):
        x = _load(logits, start + lanes, VOCABULARY)
        best_ids = tl.where(x > best, start + lanes, best_ids)
        best = tl.maximum(x, best)
    peak = tl.max(best)
    token = _winner(best, best_ids, VOCABULARY)
    floor = tl.full((), LOWEST_KEY, tl.int32)
    tl.store(normalisers + row, peak + tl.log(_mass(logits, peak, 1.0, floor, VOCABULARY, TILE)))

    temperature = tl.load(floats + 3 * slot)
    if temperature > 0:
        top_p, min_p = tl.load(floats + 3 * slot + 1), tl.load(floats + 3 * slot + 2)
        top_k = tl.load(integers + 3 * slot)
        if min_p > 0:
            floor = to_key(peak + temperature * tl.log(min_p))
        if top_k > 0 and top_k < VOCABULARY:
            floor = tl.maximum(floor, _kth_key(logits, top_k, VOCABULARY, TILE))
        nucleus = tl.zeros((), tl.float32)
        if top_p < 1:
            nucleus = top_p * _mass(logits, peak, temperature, floor, VOCABULARY, TILE)

        position = tl.load(positions + row).to(tl.uint32)
        first = _scramble(_scramble(position + 1) ^ tl.load(integers + 3 * slot + 1).to(tl.uint32))
        second = _scramble(_scramble(first + position) ^ tl.load(integers + 3 * slot + 2).to(tl.uint32))
        drawing = temperature > 0
        while drawing:
            best = tl.full((TILE,), float("-inf"), tl.float32)
            for start in range(0, VOCABULARY, TILE):
                x = _load(logits, start + lanes, VOCABULARY)
                bits = _scramble(_scramble((start + lanes).to(tl.uint32) + first) ^ second)
                noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608.0))
                score = tl.where(to_key(x) >= floor, (x - peak) / temperature + noise, float("-inf"))
                best_ids = tl.where(score > best, start + lanes, best_ids)
                best = tl.maximum(score, best)
            token = _winner(best, best_ids, VOCABULARY)
            drawing = top_p < 1
            if drawing:
                floor = to_key(tl.load(logits + token)) + 1
                ahead = _mass(logits, peak, temperature, floor, VOCABULARY, TILE)
                drawing = (ahead > 0) & (ahead >= nucleus)
    tl.store(token_ids + row, token)


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Sampled:
    rows, vocabulary = logits.shape
    sampled = Sampled(logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows))
    tile = min(8192, next_power_of_2(vocabulary))
    _sample((rows, 1), (logits, slots, positions, *table, *sampled), (vocabulary, logits.stride(0), tile), warps=16)
    return sampled
