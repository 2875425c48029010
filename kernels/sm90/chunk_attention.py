"""Launches chunk_attention.cu, with the keys split for few tokens, and an FP8 context widened once for many."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.kernels.interface import FP8, AttentionMetadata, Heads, HostAttentionMetadata, upload
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel, page_map
from glm_ray.kernels.sm90 import ALL_SHARED_BYTES
from glm_ray.kernels.triton.quantise import widen_pages
from glm_ray.kernels.triton.splits import choose_splits, merge_splits

_TILE = 128  # of tokens, of keys, and a head's width
_PART_BYTES = (_TILE + 1) * torch.float32.itemsize  # of one head of one token, with its log-sum-exp
_MAX_SPLIT_WAVES = 8
_MIN_WIDENING_TOKENS = 256  # for each key on average; for fewer it is faster to widen in the kernel
_kernel = Kernel("chunk_attention", uses_pdl=True)


def suits(heads: Heads, dtype: torch.dtype, device: torch.device) -> bool:
    return _kernel.runs_on(device) and dtype == torch.bfloat16 and heads.width == _TILE


class _Widening(NamedTuple):
    pages: Tensor  # of the cache: each chunk's context in turn
    first_pages: Tensor  # [tokens]: where among those its sequence's begin
    in_order: Tensor  # [pages, 1]: as page tables, its rows overlap, and each counts up from its index


class Chunks:
    def __init__(self, heads: Heads, kv_dtype: torch.dtype, workspace_bytes: int, device: torch.device) -> None:
        """It allocates no more than `workspace_bytes`, which the memory plan counts."""
        self._heads, self._device = heads, device
        num_parts = min(_MAX_SPLIT_WAVES * devices.multiprocessors(device) * _TILE, workspace_bytes // _PART_BYTES)
        self._log_sums = torch.empty(num_parts, device=device)
        self._parts = torch.empty((num_parts, _TILE), device=device)
        token_shape, spare_bytes = (2, heads.key_value, _TILE), workspace_bytes - num_parts * _PART_BYTES
        num_tokens = spare_bytes // (math.prod(token_shape) * torch.bfloat16.itemsize) if kv_dtype == FP8 else 0
        self._widened = torch.empty((num_tokens, *token_shape), dtype=torch.bfloat16, device=device)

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
        self._first_token = int(stops[0] - counts[0])
        key_tiles, heads = (lengths[sequences] - tokens_left) // _TILE + 1, self._heads.query
        longest, max_splits = int(key_tiles.max()), len(self._parts) // (heads * int(counts.sum()))
        self._splits = choose_splits(heads * int(key_tiles.sum()) / longest, longest, max_splits, self._device)
        self._widening = self._plan_widening(host_metadata, num_decodes)

    def _plan_widening(self, host_metadata: HostAttentionMetadata, num_decodes: int) -> _Widening | None:
        counts, lengths = host_metadata.query_lens[num_decodes:], host_metadata.lengths[num_decodes:]
        page_size, tables = host_metadata.page_size, host_metadata.pages[num_decodes:]
        page_counts = (lengths + page_size - 1) // page_size
        if page_counts.sum() * page_size > len(self._widened):
            return None
        if np.average(counts, weights=lengths) < _MIN_WIDENING_TOKENS:
            return None
        pages = tables[np.arange(tables.shape[1]) < page_counts[:, None]]
        first_pages = np.pad(np.repeat(page_counts.cumsum() - page_counts, counts), (self._first_token, 0))
        arrays = pages, first_pages, np.arange(len(pages))[:, None]
        return _Widening(*(upload(array.astype(np.int32), self._device) for array in arrays))

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
        page_size, box_keys = cache.shape[1], math.gcd(cache.shape[1], _TILE)
        slots, page_tables = metadata.slots, metadata.page_tables
        if self._widening:
            pages, slots, page_tables = self._widening
            widened = self._widened[: len(self._widened) // page_size * page_size].unflatten(0, (-1, page_size))
            widen_pages(cache, pages, widened)
            cache = widened
        log2_scale = _TILE**-0.5 * math.log2(math.e)
        _kernel(
            (self._heads.query, len(self._tiles) * self._splits),
            ALL_SHARED_BYTES,
            (q, cache, out, self._parts, self._log_sums, self._tiles, metadata.positions, slots, page_tables),
            (self._first_token, self._splits, page_tables.shape[1], cache.stride(0), log2_scale),
            page_map(cache, box_keys),
            HEADS=self._heads.query,
            KEY_HEADS=self._heads.key_value,
            PAGE_SIZE=page_size,
            BOX_KEYS=box_keys,
            IS_FP8=cache.dtype == FP8,
        )
        if self._splits > 1:
            merge_splits(self._parts, self._log_sums, out[self._first_token :].view(1, -1, _TILE), self._splits)
