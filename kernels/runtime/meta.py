"""The GPU operations on tensors without memory, for the memory plan: they allocate as on a GPU, and compute nothing.

Our own kernels do that by themselves. FlashInfer's need stand-ins, which also have its modules compiled ahead.
"""

import numpy as np
import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, Heads, HostAttentionMetadata
from glm_ray.kernels.runtime import ahead
from glm_ray.kernels.triton import attention
from glm_ray.kernels.triton.backend import *  # noqa: F403

_MAX_MULTIPROCESSORS = 188  # of any supported GPU
_DENSE_WORKSPACE_BYTES = 32 << 20


def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:  # type: ignore[no-redef]
    def use_once(gpu: torch.device) -> None:
        query, keys, values = (torch.zeros((1, *x.shape[1:]), dtype=x.dtype, device=gpu) for x in (q, k, v))
        attention.dense_attention(query, keys, values, causal)

    ahead.ask(dense_attention, use_once)
    workspace = q.new_empty(_DENSE_WORKSPACE_BYTES, dtype=torch.uint8)
    return q.new_empty((*q.shape[:2], v.shape[2])), workspace.new_empty(q.shape[:2], dtype=torch.float32)


class _Chunks(attention.FlashInferChunks):
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        size = attention.workspace_bytes(heads, _MAX_MULTIPROCESSORS) + attention.PLAN_BYTES
        self._workspace, two = torch.empty(size, dtype=torch.uint8, device=device), np.array([2])
        chunk = HostAttentionMetadata(two, two, np.zeros((1, 1), np.int32), 16, two)
        ahead.ask(_Chunks, lambda gpu: attention.FlashInferChunks(heads, dtype, kv_dtype, gpu).plan(chunk, 0))

    def plan(self, host_metadata: HostAttentionMetadata, singles: int) -> None:
        pass

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
        pass


class PagedAttention(attention.PagedAttention):  # type: ignore[no-redef]
    _portable = _Chunks
