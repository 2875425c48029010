"""Launches expanded_attention.cu, with the keys split where few tokens would leave multiprocessors idle."""

import math

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionPart, ExpandedKeys
from glm_ray.kernels.runtime.nvrtc import Kernel, page_map
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES
from glm_ray.kernels.triton.splits import choose_splits

_WIDTH, _ROPE_WIDTH, _TILE_TOKENS, _TILE_KEYS = 256, 64, 128, 80
_MIN_SPLIT_TILES = 3  # with which even a tile's first token sees a key of the last split
_MAX_GROUP_KEYS = 81920  # times heads: about as many as L2 holds
_MAX_SPLIT_ROWS = 5 * 132 * _TILE_TOKENS  # tokens times heads times splits: five waves of an H100
MAX_SPLIT_BYTES = _MAX_SPLIT_ROWS * (_WIDTH * torch.bfloat16.itemsize + torch.float32.itemsize)
_kernel = Kernel("expanded_attention", uses_pdl=True)


def suits(q: Tensor, context: ExpandedKeys) -> bool:
    widths = [None if part is None else part.shape[-1] for part in context]
    return _kernel.runs_on(q.device) and q.dtype == torch.bfloat16 and widths == [_WIDTH, _ROPE_WIDTH, _WIDTH]


def attend(q: Tensor, context: ExpandedKeys, causal: bool) -> AttentionPart:
    """Returns [tokens, splits * heads, width], for `add_parts`."""
    (tokens, heads, _), num_keys = q.shape, len(context.keys)
    token_tiles, first_position = cdiv(tokens, _TILE_TOKENS), num_keys - (tokens if causal else 1)
    key_tiles = first_position // _TILE_KEYS  # that all tokens see
    max_splits = min(_MAX_SPLIT_ROWS // (tokens * heads), key_tiles // _MIN_SPLIT_TILES)
    splits = choose_splits(heads * token_tiles, key_tiles, max_splits, q.device)
    group_heads = next(size for size in range(min(heads, cdiv(_MAX_GROUP_KEYS, num_keys)), 0, -1) if heads % size == 0)
    out = q.new_empty((tokens, splits * heads, _WIDTH))
    log_sums = q.new_empty(out.shape[:2], dtype=torch.float32)
    _kernel(
        (token_tiles * group_heads, heads // group_heads * splits),
        ALL_SHARED_BYTES,
        (q, out, log_sums),
        (tokens, num_keys, splits, group_heads, first_position, _WIDTH**-0.5 * math.log2(math.e)),
        b"".join(page_map(part[None], _TILE_KEYS) for part in context if part is not None),
        HEADS=heads,
    )
    return AttentionPart(out, log_sums)
