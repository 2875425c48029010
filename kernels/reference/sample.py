"""Sampling by the Gumbel-max rule, with noise that depends on (seed, position, token) alone."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Sampled, SamplingTable

_WORD = 0xFFFFFFFF


def _scramble(word: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in int64."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
    word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
    return word ^ (word >> 16)


def _noise(seed_low: int, seed_high: int, position: Tensor, vocabulary: int) -> Tensor:
    first = _scramble(_scramble(position.long() + 1) ^ seed_low)
    second = _scramble(_scramble(first + position) ^ seed_high)
    bits = _scramble(_scramble(torch.arange(vocabulary, device=position.device) + first) ^ second)
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))


def _filter(scaled: Tensor, top_p: float, min_p: float, top_k: int) -> Tensor:
    """Apply min_p and top_k, then top_p to what is left. Tokens that tie stay or go together."""
    scaled = scaled.masked_fill(scaled.exp() < min_p, -torch.inf)
    if 0 < top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ordered = scaled.sort(descending=True).values
        needed = int((ordered.softmax(0).cumsum(0)[:-1] < top_p).sum())
        scaled = scaled.masked_fill(scaled < ordered[needed], -torch.inf)
    return scaled


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Sampled:
    token_ids = logits.argmax(-1).int()
    settings = zip(table.floats[slots].tolist(), table.integers[slots].tolist(), strict=True)
    for row, ((temperature, top_p, min_p), (top_k, seed_low, seed_high)) in enumerate(settings):
        if temperature > 0:
            scaled = _filter((logits[row] - logits[row].max()) / temperature, top_p, min_p, top_k)
            token_ids[row] = (scaled + _noise(seed_low, seed_high, positions[row], len(scaled))).argmax()
    return Sampled(token_ids, logits.logsumexp(-1))
