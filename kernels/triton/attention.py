"""Dense attention: causal and grouped over the paged cache, or over one sequence's plain keys.

Paged: q [rows, heads, width] and cache [pages, page size, 2, key_value, width] to [rows, heads, width]. Single rows
go to `gqa_decode`, which needs no plan. Chunks go to our Hopper kernel where it suits, and else to FlashInfer.
Its back ends are named because its automatic choice changes with the batch, and would compile while serving.

FlashInfer is imported where it is used, so that memory can be planned without it.
"""

import functools
import math
import os
import sysconfig
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import AttentionMetadata, Heads, HostAttentionMetadata, upload
from glm_ray.kernels.sm90 import chunk_attention as sm90
from glm_ray.kernels.triton.gqa_decode import gqa_decode

_HEAD_WIDTHS = (64, 128, 256)
_LARGEST_QUERY_TILE = 128
PLAN_BYTES = 8 << 20


def _pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def _offsets(counts: np.ndarray) -> Tensor:
    return _pinned(np.concatenate([[0], counts.cumsum()]))


@functools.cache
def _flashinfer() -> Any:
    """It compiles with `ninja`, which pip puts where PATH finds it only in an activated environment."""
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    import flashinfer

    return flashinfer


def _resident_programs(multiprocessors: int) -> int:
    return 2 * multiprocessors


def workspace_bytes(heads: Heads, multiprocessors: int) -> int:
    """Contexts are split only until the GPU is full, which bounds the partial results."""
    if heads.width not in _HEAD_WIDTHS:
        raise DeploymentError(
            f"head_dim is {heads.width}, but attention on a GPU needs one of {_HEAD_WIDTHS}: set device: cpu."
        )
    partial_rows = _resident_programs(multiprocessors) * _LARGEST_QUERY_TILE * heads.query // heads.key_value
    return 4 * partial_rows * (heads.width + 2)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    backend = "fa3" if torch.cuda.get_device_capability(q.device)[0] == 9 else "fa2"
    out, log2_sums = _flashinfer().single_prefill_with_kv_cache(
        q, k, v, causal=causal, backend=backend, return_lse=True
    )
    return out, log2_sums.mul_(math.log(2))


class FlashInferChunks:
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._heads, self._dtype, self._kv_dtype, self._device = heads, dtype, kv_dtype, device
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self._resident_programs, self._singles = _resident_programs(multiprocessors), 0
        workspace = torch.zeros(workspace_bytes(heads, multiprocessors), dtype=torch.uint8, device=device)
        self._wrapper = _flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")

    def plan(self, host_metadata: HostAttentionMetadata, singles: int) -> None:
        self._singles = singles
        query_lens, lengths, pages = (
            host_metadata.query_lens[singles:],
            host_metadata.lengths[singles:],
            host_metadata.pages[singles:],
        )
        page_counts = -(-lengths // host_metadata.page_size)
        self._wrapper.plan(
            _offsets(query_lens),
            _offsets(page_counts),
            upload(pages[np.arange(pages.shape[1]) < page_counts[:, None]], self._device),
            _pinned((lengths - 1) % host_metadata.page_size + 1),
            self._heads.query,
            self._heads.key_value,
            self._heads.width,
            host_metadata.page_size,
            causal=True,
            q_data_type=self._dtype,
            kv_data_type=self._kv_dtype,
            seq_lens=_pinned(lengths),
            disable_split_kv=len(lengths) * self._heads.key_value >= self._resident_programs,
        )

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
        self._wrapper.run(q[self._singles :], cache.unbind(2), out=out[self._singles :])


class PagedAttention:
    _portable = FlashInferChunks

    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        given, self._singles = (heads, dtype, kv_dtype, device), 0
        self._chunks = sm90.Chunks(device) if sm90.suits(*given) else self._portable(*given)

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._singles = int((host_metadata.query_lens == 1).sum())
        if self._singles < len(host_metadata.query_lens):
            self._chunks.plan(host_metadata, self._singles)

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        out, singles = torch.empty_like(q), self._singles
        if singles:
            gqa_decode(q[:singles], cache, metadata, 1, out[:singles])
        if singles < len(q):
            self._chunks(q, cache, metadata, out)
        return out
