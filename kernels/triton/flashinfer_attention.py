"""The attention that is left to FlashInfer: over chunks that sm90/ does not take, with keys that are paged or not.

Its backend is named, because its automatic choice changes with the batch and would compile while serving.
It is imported only where it runs, so that memory can be planned without it. On meta tensors a stand-in allocates
what FlashInfer would, and has its modules compiled ahead.
"""

import functools
import os
import sysconfig
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.kernels.interface import (
    AttentionMetadata,
    AttentionPart,
    ExpandedKeys,
    Heads,
    HostAttentionMetadata,
    upload,
)
from glm_ray.kernels.runtime import ahead, devices
from glm_ray.kernels.sm90.expanded_attention import MAX_SPLIT_BYTES

_HEAD_WIDTHS = (64, 128, 256)
_LARGEST_QUERY_TILE = 128
_MAX_MULTIPROCESSORS = 188  # of any supported GPU
# Buffers that FlashInfer allocates for itself.
_PLAN_BYTES = 8 << 20
_DENSE_WORKSPACE_BYTES = 32 << 20


@functools.cache
def _flashinfer() -> Any:
    """It compiles with `ninja`, which pip puts where PATH finds it only in an activated environment."""
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    import flashinfer

    return flashinfer


def attend_to_expanded(q: Tensor, context: ExpandedKeys, causal: bool) -> AttentionPart:
    keys, rope_keys, values = context
    if rope_keys is not None:  # torch copies several times as fast in wider elements
        keys[..., -rope_keys.shape[1] :].view(torch.int64).copy_(rope_keys.view(torch.int64)[:, None])
    return _attend_on_meta(q, keys, values, causal) if q.is_meta else _attend(q, keys, values, causal)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> AttentionPart:
    return AttentionPart(
        *_flashinfer().single_prefill_with_kv_cache(q, k, v, causal=causal, backend="fa2", return_lse=True)
    )


def _attend_on_meta(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> AttentionPart:
    """The memory plan takes this path for every GPU, so it also leaves room for the CUDA kernel's splits."""

    def use_once(gpu: torch.device) -> None:
        query, keys, values = (torch.zeros((1, *x.shape[1:]), dtype=x.dtype, device=gpu) for x in (q, k, v))
        _attend(query, keys, values, causal)

    ahead.request(attend_to_expanded, use_once)
    part = AttentionPart(q.new_empty((*q.shape[:2], v.shape[2])), q.new_empty(q.shape[:2], dtype=torch.float32))
    q.new_empty(max(_DENSE_WORKSPACE_BYTES, MAX_SPLIT_BYTES), dtype=torch.uint8)
    return part


def _pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def _offsets(counts: np.ndarray) -> Tensor:
    return _pinned(np.concatenate([[0], counts.cumsum()]))


def _resident_programs(multiprocessors: int) -> int:
    return 2 * multiprocessors


def _workspace_bytes(heads: Heads, multiprocessors: int) -> int:
    """Contexts are split only until the GPU is full, which bounds the partial results."""
    if heads.width not in _HEAD_WIDTHS:
        raise DeploymentError(
            f"head_dim is {heads.width}, but attention on a GPU needs one of {_HEAD_WIDTHS}: set device: cpu."
        )
    partial_results = _resident_programs(multiprocessors) * _LARGEST_QUERY_TILE * heads.query // heads.key_value
    return 4 * partial_results * (heads.width + 2)


def planned_workspace_bytes(heads: Heads) -> int:
    """What the memory plan allows attention over chunks, on any GPU."""
    return _workspace_bytes(heads, _MAX_MULTIPROCESSORS) + _PLAN_BYTES


class FlashInferChunks:
    """Attends for the step's sequences after the first `num_decodes`, which have one token each."""

    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._heads, self._dtype, self._kv_dtype, self._device = heads, dtype, kv_dtype, device
        multiprocessors = devices.multiprocessors(device)
        self._resident_programs, self._num_decodes = _resident_programs(multiprocessors), 0
        workspace = torch.zeros(_workspace_bytes(heads, multiprocessors), dtype=torch.uint8, device=device)
        self._wrapper = _flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")

    def plan(self, host_metadata: HostAttentionMetadata, num_decodes: int) -> None:
        self._num_decodes = num_decodes
        query_lens = host_metadata.query_lens[num_decodes:]
        lengths = host_metadata.lengths[num_decodes:]
        pages = host_metadata.pages[num_decodes:]
        page_counts = (lengths + host_metadata.page_size - 1) // host_metadata.page_size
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
        self._wrapper.run(q[self._num_decodes :], cache.unbind(2), out=out[self._num_decodes :])


class FlashInferChunksOnMeta:
    """Holds as much memory as `FlashInferChunks` would on any GPU. A step allocates nothing more."""

    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._workspace = torch.empty(planned_workspace_bytes(heads), dtype=torch.uint8, device=device)
        two = np.array([2])
        chunk = HostAttentionMetadata(two, two, np.zeros((1, 1), np.int32), 16, two)
        ahead.request(FlashInferChunks, lambda gpu: FlashInferChunks(heads, dtype, kv_dtype, gpu).plan(chunk, 0))

    def plan(self, host_metadata: HostAttentionMetadata, num_decodes: int) -> None:
        pass

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
        pass
