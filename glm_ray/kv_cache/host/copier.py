"""One rank's copies between its GPU and the host cache. Each direction has a thread and a CUDA stream of its own.

A host page has each shard of each region of a page once. Every rank loads all that it holds, and ranks that hold the
same take turns to store it. A state checkpoint takes an equal number of host pages for each rank.
"""

import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.kv_cache.host.shared_memory import SharedPages
from glm_ray.kv_cache.tensors import KVCacheTensors

# Queued between two waits. A step's own small copies share the GPU's copy engines, and would queue behind a whole load.
_BATCH_BYTES = 2**24


class _Direction:
    def __init__(self, name: str, device: torch.device, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, f"host cache {name}")
        self._running: deque[Future[None]] = deque()
        self._num_done, self._advanced_at_s = 0, 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, targets_and_sources: Iterable[tuple[Tensor, Tensor]]) -> None:
        if not self._running:
            self._advanced_at_s = time.monotonic()
        self._running.append(self._thread.submit(self._copy, targets_and_sources))

    def count_done(self) -> int:
        """Raises if a copy has failed or hangs. It might still write at any time, so the replica must end."""
        while self._running and self._running[0].done():
            self._running.popleft().result()
            self._num_done, self._advanced_at_s = self._num_done + 1, time.monotonic()
        if self._running and time.monotonic() - self._advanced_at_s > self._timeout_s:
            raise TimeoutError(
                f"a {self._name} of the host cache has not ended in step_timeout_s ({self._timeout_s:g})"
            )
        return self._num_done

    def _copy(self, targets_and_sources: Iterable[tuple[Tensor, Tensor]]) -> None:
        if self._stream is None:
            for target, source in targets_and_sources:
                target.copy_(source)
            return
        torch.cuda.set_device(self._stream.device)
        torch.cuda.set_stream(self._stream)
        batch_bytes, earlier_batch = 0, self._stream.record_event()
        for target, source in targets_and_sources:
            target.copy_(source, non_blocking=True)
            batch_bytes += source.nbytes
            if batch_bytes >= _BATCH_BYTES:
                this_batch = self._stream.record_event()
                earlier_batch.synchronize()
                batch_bytes, earlier_batch = 0, this_batch
        self._stream.synchronize()


class HostCopier:
    """For one thread, which it never blocks."""

    def __init__(self, cache: KVCacheTensors, path: str, num_host_pages: int, rank: int, timeout_s: float) -> None:
        """`path` is from `new_shared_file`."""
        self._cache, self._rank, device = cache, rank, cache.states.device
        widths = [placement.num_shards * memory.shape[1] for memory, placement in cache.regions]
        self._shared = SharedPages(path, num_host_pages, sum(widths), device.index if device.type == "cuda" else None)
        weakref.finalize(self, self._shared.close)
        self._host_pages = torch.from_numpy(self._shared.pages)
        self._own_shards = [
            part.chunk(placement.num_shards, 1)[placement.shard]
            for part, (_, placement) in zip(self._host_pages.split(widths, 1), cache.regions, strict=True)
        ]
        self._loads, self._stores = _Direction("load", device, timeout_s), _Direction("store", device, timeout_s)

    @property
    def is_busy(self) -> bool:
        return self._loads.is_busy or self._stores.is_busy

    def start(self, order: HostLoad | HostStore) -> None:
        if isinstance(order, HostLoad):
            self._loads.start(self._pieces_of_load(order))
        else:
            self._stores.start(self._pieces_of_store(order))

    def progress(self) -> HostProgress:
        return HostProgress(self._loads.count_done(), self._stores.count_done(), self._shared.num_pinned)

    def _pieces_of_load(self, order: HostLoad) -> Iterator[tuple[Tensor, Tensor]]:
        for (memory, _), on_host in zip(self._cache.regions, self._own_shards, strict=True):
            for page, host_page in zip(order.pages, order.host_pages, strict=True):
                yield memory[page], on_host[host_page]
        if order.state_host_pages:
            yield from self._pieces_of_state(order.slot, order.state_host_pages)

    def _pieces_of_store(self, order: HostStore) -> Iterator[tuple[Tensor, Tensor]]:
        for (memory, placement), on_host in zip(self._cache.regions, self._own_shards, strict=True):
            for page, host_page in zip(order.pages, order.host_pages, strict=True):
                if host_page % placement.num_copies == placement.copy:
                    yield on_host[host_page], memory[page]
        if order.checkpoint is not None:
            block = self._cache.first_checkpoint + order.checkpoint
            for on_gpu, on_host in self._pieces_of_state(block, order.state_host_pages):
                yield on_host, on_gpu

    def _pieces_of_state(self, block: int, host_pages: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece on the GPU, and on the host."""
        state, page_bytes = self._cache.states[block], self._host_pages.shape[1]
        first = self._rank * cdiv(len(state), page_bytes)
        for index, piece in enumerate(state.split(page_bytes), first):
            yield piece, self._host_pages[host_pages[index], : len(piece)]
