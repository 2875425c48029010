"""Launches index_scores.cu and select_best.cu."""

from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import FP8, AttentionMetadata, Selection
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_SPAN_KEYS = 4096
_SCORING_BYTES = 96 * 1024
_SELECTING_BYTES = 13 * 1024  # and a bit for each key
_scores, _selection = Kernel("index_scores"), Kernel("select_best")


def suits_scoring(q: Tensor, keys: Tensor) -> bool:
    return _scores.runs_on(q.device) and (q.dtype, *q.shape[1:]) == (FP8, 32, 128) and keys.shape[1] % 4 == 0


def score(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    metadata: AttentionMetadata,
    selection: Selection,
    first_token: int,
    scores: Tensor,
) -> None:
    tokens, width = scores.shape
    _scores(
        (cdiv(tokens, 8), cdiv(width, _SPAN_KEYS)),
        _SCORING_BYTES,
        (q, weights, keys, metadata.positions, metadata.slots, metadata.page_tables, scores),
        (first_token, tokens, metadata.page_tables.shape[1], width, keys.stride(0), _SPAN_KEYS),
        PAGE_KEYS=keys.shape[1],
        COUNT=selection.slot_mapping.shape[1],
        POOL=selection.pool,
    )


def suits_selecting(scores: Tensor, metadata: AttentionMetadata, selection: Selection, page_size: int) -> bool:
    """Decided by the longest possible context, so that the choice is the same in every step."""
    max_keys = metadata.page_tables.shape[1] * page_size // selection.pool
    fits = _SELECTING_BYTES + max_keys // 8 <= ALL_SHARED_BYTES
    return _selection.runs_on(scores.device) and selection.slot_mapping.shape[1] <= 2048 and fits


def select(scores: Tensor, metadata: AttentionMetadata, selection: Selection, first_token: int, page_size: int) -> None:
    tokens, width = scores.shape
    _selection(
        (tokens, 1),
        _SELECTING_BYTES + width // 8,
        (scores, metadata.positions, metadata.slots, metadata.page_tables, selection.slot_mapping),
        (first_token, metadata.page_tables.shape[1], width),
        COUNT=selection.slot_mapping.shape[1],
        POOL=selection.pool,
        PAGE_SIZE=page_size,
    )
