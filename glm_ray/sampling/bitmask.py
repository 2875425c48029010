"""Sets of tokens as llguidance writes them: int32 words with one bit for each token, lowest first. No torch."""

from collections.abc import Sequence

import numpy as np

from glm_ray.integers import cdiv

_WORD_BITS = 32


def bitmask_words(vocab_size: int) -> int:
    return cdiv(vocab_size, _WORD_BITS)


def bitmask_of(token_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    flags = np.zeros(_WORD_BITS * bitmask_words(vocab_size), bool)
    flags[np.asarray(token_ids, np.intp)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def add_token(bitmask: np.ndarray, token_id: int) -> None:
    bitmask.view(np.uint8)[token_id >> 3] |= 1 << (token_id & 7)
