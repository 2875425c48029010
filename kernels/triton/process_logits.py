"""Copies some rows of float32 logits, with a repetition penalty and a mask of allowed tokens.

A set of tokens is a row of `sets`, one bit for each token, so that a step uploads 19 KB for it and not 600.
Programs are independent tiles of one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime.launch import Launcher, pdl_wait

_TILE = 4096


@triton.jit
def _is_in(sets: tl.tensor, index: tl.tensor, ids: tl.tensor, IF_NONE: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    words = tl.load(sets + index * WORDS + ids // 32, ids // 32 < tl.where(index < 0, 0, WORDS), IF_NONE)
    return (words >> (ids % 32)) & 1 != 0


@Launcher
@triton.jit
def _process_logits(
    logits: tl.tensor,
    choices: tl.tensor,
    penalties: tl.tensor,
    sets: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pdl_wait()
    index, ids = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, allowed = tl.load(choices + 3 * index), tl.load(choices + 3 * index + 1)
    repeated, penalty = tl.load(choices + 3 * index + 2), tl.load(penalties + index)
    x = tl.load(logits + row.to(tl.int64) * ROW_STRIDE + ids, ids < VOCABULARY, 0.0)
    x = tl.where(_is_in(sets, repeated, ids, 0, WORDS), tl.where(x > 0, tl.div_rn(x, penalty), x * penalty), x)
    x = tl.where(_is_in(sets, allowed, ids, -1, WORDS), x, float("-inf"))
    tl.store(out + index.to(tl.int64) * VOCABULARY + ids, x, ids < VOCABULARY)


def process_logits(logits: Tensor, choices: Tensor, penalties: Tensor, sets: Tensor) -> Tensor:
    rows, vocabulary = len(choices), logits.shape[1]
    out = torch.empty((rows, vocabulary), dtype=torch.float32, device=logits.device)
    grid = (rows, cdiv(vocabulary, _TILE))
    _process_logits(grid, (logits, choices, penalties, sets, out), (vocabulary, logits.stride(0), sets.shape[1], _TILE))
    return out
