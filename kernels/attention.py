"""Dense attention by FlashInfer: causal and grouped over the paged cache, or over one sequence's plain keys.

Paged: q [rows, heads, width] and cache [pages, page size, 2, key_value, width] to [rows, heads, width]. Single rows
go to the FA2 kernel, which stacks a group's heads into one tile and splits long contexts between
multiprocessors. Chunks go to FA3 on Hopper, and to FA2 elsewhere or when the cache is FP8. The back ends are
named because FlashInfer's automatic choice changes with the batch, and would compile while serving.

FlashInfer is imported where it is used, so that memory can be planned without it.
"""

import functools
import math
import os
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glm_ray.errors import DeploymentError
from glm_ray.kernels.operands import Heads, Spans, upload

_HEAD_WIDTHS = (64, 128, 256)
_LARGEST_QUERY_TILE = 128
PLAN_BYTES = 8 << 20

Wrapper = Any  # FlashInfer's, for prefill over a paged cache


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


def compile_ahead(use: Callable[[], object]) -> Thread:
    """A module compiles for a minute or more on first use: side by side with others, then, and while weights load.

    A failure is left for the real use to meet.
    """

    def run(card: int) -> None:
        with suppress(Exception), torch.inference_mode():
            torch.cuda.set_device(card)
            use()

    thread = Thread(target=run, args=[torch.cuda.current_device()], daemon=True)
    thread.start()
    return thread


def _wrapper(workspace: Tensor, **options: Any) -> Wrapper:
    return _flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace, **options)


def _resident_programs(multiprocessors: int) -> int:
    return 2 * multiprocessors


def workspace_bytes(heads: Heads, multiprocessors: int) -> int:
    """Contexts are split only until the card is full, which bounds the partial results."""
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


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._heads, self._dtype, self._kv_dtype, self._device = heads, dtype, kv_dtype, device
        card = torch.cuda.get_device_properties(device)
        self._resident_programs = _resident_programs(card.multi_processor_count)
        size = workspace_bytes(heads, card.multi_processor_count)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        self._single_rows = _wrapper(self._workspace, backend="fa2")
        has_fa3 = card.major == 9 and kv_dtype == dtype
        self._chunks = _wrapper(self._workspace, backend="fa3" if has_fa3 else "fa2")
        self._graphed: dict[int, Wrapper] = {}
        self._graph_buffers: tuple[Tensor, Tensor] | None = None
        self._planned: list[tuple[Wrapper, slice]] = []
        wrappers = [self._single_rows, self._chunks][: 1 + has_fa3]
        self._compiling = [compile_ahead(functools.partial(self._use_once, each)) for each in wrappers]

    def _use_once(self, wrapper: Wrapper) -> None:
        heads, one = self._heads, np.ones(1, np.int32)
        self._plan(wrapper, Spans(one, one, np.zeros((1, 1), np.int32), 16, one), slice(None))
        cache = torch.zeros((1, 16, 2, heads.key_value, heads.width), dtype=self._kv_dtype, device=self._device)
        wrapper.run(cache.new_zeros((1, heads.query, heads.width), dtype=self._dtype), cache.unbind(2))

    def plan(self, spans: Spans) -> None:
        while self._compiling:
            self._compiling.pop().join()
        singles = int((spans.row_counts == 1).sum())
        self._planned = []
        if singles:
            wrapper = self._for_graph(spans) if spans.graphed else self._single_rows
            self._plan(wrapper, spans, slice(0, singles))
        if singles < len(spans.row_counts):
            self._plan(self._chunks, spans, slice(singles, None))

    def __call__(self, q: Tensor, cache: Tensor) -> Tensor:
        out = torch.empty_like(q)
        for wrapper, rows in self._planned:
            wrapper.run(q[rows], cache.unbind(2), out=out[rows])
        return out

    def _for_graph(self, spans: Spans) -> Wrapper:
        """A graph keeps the addresses that it was captured with, so each size has its own wrapper.

        One runs at a time, so they share the large buffers. Those are sized by the first plan, which must
        have the most sequences and the widest page table.
        """
        size = len(spans.row_counts)
        if size not in self._graphed:
            if self._graph_buffers is None:
                self._graph_buffers = (self._integers(spans.pages.size), self._integers(PLAN_BYTES // 4))
            page_ids, plan = self._graph_buffers
            wrapper = self._graphed[size] = _wrapper(
                self._workspace,
                backend="fa2",
                use_cuda_graph=True,
                qo_indptr_buf=self._integers(size + 1),
                paged_kv_indptr_buf=self._integers(size + 1),
                paged_kv_indices_buf=page_ids,
                paged_kv_last_page_len_buf=self._integers(size),
            )
            wrapper.reset_workspace_buffer(self._workspace, plan.view(torch.uint8))
        return self._graphed[size]

    def _integers(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)

    def _plan(self, wrapper: Wrapper, spans: Spans, part: slice) -> None:
        """`part` selects sequences and rows alike, since every sequence before its start has one row."""
        lengths, pages = spans.lengths[part], spans.pages[part]
        page_counts = -(-lengths // spans.page_size)
        wrapper.plan(
            _offsets(spans.row_counts[part]),
            _offsets(page_counts),
            upload(pages[np.arange(pages.shape[1]) < page_counts[:, None]], self._device),
            _pinned((lengths - 1) % spans.page_size + 1),
            self._heads.query,
            self._heads.key_value,
            self._heads.width,
            spans.page_size,
            causal=wrapper is self._chunks,
            q_data_type=self._dtype,
            kv_data_type=self._kv_dtype,
            seq_lens=_pinned(lengths),
            uniform_q_len=1 if spans.graphed else None,
            disable_split_kv=len(lengths) * self._heads.key_value >= self._resident_programs,
        )
        self._planned.append((wrapper, part))
