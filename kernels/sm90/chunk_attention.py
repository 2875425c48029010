"""Launches chunk_attention.cu."""

import math

import numpy as np
import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Heads, HostAttentionMetadata, upload
from glm_ray.kernels.runtime.nvrtc import Kernel, page_map
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES

_TILE = 128  # of tokens, of keys, and a head's width
_kernel = Kernel("chunk_attention", uses_pdl=True)


def suits(heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> bool:
    return _kernel.runs_on(device) and dtype == kv_dtype == torch.bfloat16 and heads.width == _TILE


class Chunks:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def plan(self, host_metadata: HostAttentionMetadata, num_decodes: int) -> None:
        """The tiles with the most keys come first, so that the GPU ends on short ones."""
        counts, lengths = host_metadata.query_lens[num_decodes:], host_metadata.lengths[num_decodes:]
        stops = host_metadata.query_lens.cumsum()[num_decodes:]
        tile_counts = (counts + _TILE - 1) // _TILE
        first_tiles = tile_counts.cumsum() - tile_counts
        # The arrays from here on have an entry for each tile.
        sequences = np.repeat(np.arange(len(counts)), tile_counts)
        tokens_left = counts[sequences] - _TILE * (np.arange(len(sequences)) - first_tiles[sequences])
        tiles = np.stack([stops[sequences] - tokens_left, np.minimum(tokens_left, _TILE)], 1, dtype=np.int32)
        self._tiles = upload(tiles[np.argsort(tokens_left - lengths[sequences])], self._device)

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
        page_size, box_keys = cache.shape[1], math.gcd(cache.shape[1], _TILE)
        _kernel(
            (q.shape[1], len(self._tiles)),
            ALL_SHARED_BYTES,
            (q, out, self._tiles, metadata.positions, metadata.slots, metadata.page_tables),
            (metadata.page_tables.shape[1], _TILE**-0.5 * math.log2(math.e)),
            page_map(cache, box_keys),
            HEADS=q.shape[1],
            KEY_HEADS=cache.shape[3],
            PAGE_SIZE=page_size,
            BOX_KEYS=box_keys,
        )
