"""Causal GQA over the paged cache, for a step that may mix decodes and chunks.

q [tokens, heads, width] and cache [pages, page size, 2, key_value, width] to [tokens, heads, width]. Drafts, or else
sequences of one token, come first and go to `gqa_decode`, which needs no plan. Chunks go to the CUDA kernel where it
suits, and otherwise to FlashInfer.
"""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Heads, HostAttentionMetadata
from glm_ray.kernels.sm90 import chunk_attention as sm90
from glm_ray.kernels.triton.flashinfer_attention import (
    FlashInferChunks,
    FlashInferChunksOnMeta,
    planned_workspace_bytes,
)
from glm_ray.kernels.triton.gqa_decode import gqa_decode


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._num_decodes, self._tokens_per_seq = 0, 1
        self._chunks: sm90.Chunks | FlashInferChunks | FlashInferChunksOnMeta
        if sm90.suits(heads, dtype, device):
            self._chunks = sm90.Chunks(heads, kv_dtype, planned_workspace_bytes(heads), device)
        elif device.type == "meta":
            self._chunks = FlashInferChunksOnMeta(heads, dtype, kv_dtype, device)
        else:
            self._chunks = FlashInferChunks(heads, dtype, kv_dtype, device)

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._num_decodes = host_metadata.verified_tokens or int((host_metadata.query_lens == 1).sum())
        self._tokens_per_seq = host_metadata.tokens_per_seq
        if self._num_decodes < len(host_metadata.query_lens):
            self._chunks.plan(host_metadata, self._num_decodes)

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        out, num_decodes = torch.empty_like(q), self._num_decodes
        if num_decodes:
            gqa_decode(q[:num_decodes], cache, metadata, self._tokens_per_seq, out[:num_decodes])
        if num_decodes < len(q):
            self._chunks(q, cache, metadata, out)
        return out
