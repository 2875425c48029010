"""Copies parts of mapped files to a device, on several threads, and to a GPU through a few pinned buffers."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_BUFFER_BYTES = 4 * 2**20
_THREADS = 4


class _Load(NamedTuple):
    """As many neighbours in the target as fit one buffer."""

    arrays: list[np.ndarray]
    start: int
    stop: int


class _Buffer(NamedTuple):
    pinned: Tensor
    sent: torch.cuda.Event


class Staging:
    """Its threads end when it is dropped."""

    def __init__(self, device: torch.device) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "staging")
        self._buffers = SimpleQueue[_Buffer]()
        if device.type == "cuda":
            # Two for each thread, which fills one while the other is on the link.
            for pinned in torch.empty((2 * _THREADS, _BUFFER_BYTES), dtype=torch.uint8, pin_memory=True):
                self._buffers.put(_Buffer(pinned, torch.cuda.Event()))

    def copy(self, arrays: Sequence[np.ndarray], target: Tensor) -> None:
        """Fills a contiguous tensor with the arrays' bytes, in order. On a GPU, later work on this stream sees them."""
        target_bytes = target.view(-1).view(torch.uint8)
        if target.is_cuda:
            copy_load = partial(self._send, target_bytes, torch.cuda.current_stream(target.device))
        else:
            copy_load = partial(_write, target_bytes.numpy())
        loads = list(_loads(arrays))
        if len(loads) == 1:
            copy_load(loads[0])
        else:
            list(self._threads.map(copy_load, loads))

    def _send(self, target: Tensor, stream: torch.cuda.Stream, load: _Load) -> None:
        torch.cuda.set_stream(stream)  # which also selects its GPU for this thread
        buffer = self._buffers.get()
        try:
            buffer.sent.synchronize()
            staged = buffer.pinned[: load.stop - load.start]
            _gather(load.arrays, staged.numpy())
            with torch.inference_mode():  # the caller may be in it
                target[load.start : load.stop].copy_(staged, non_blocking=True)
            buffer.sent.record(stream)
        finally:
            self._buffers.put(buffer)


def _write(target: np.ndarray, load: _Load) -> None:
    _gather(load.arrays, target[load.start : load.stop])


def _gather(arrays: Iterable[np.ndarray], target: np.ndarray) -> None:
    offset = 0
    for array in arrays:
        np.copyto(np.ndarray(array.shape, array.dtype, target, offset), array)
        offset += array.nbytes


def _loads(arrays: Iterable[np.ndarray]) -> Iterator[_Load]:
    pieces: list[np.ndarray] = []
    start = stop = 0
    for array in arrays:
        for piece in _cut(array):
            if stop + piece.nbytes - start > _BUFFER_BYTES:
                yield _Load(pieces, start, stop)
                pieces, start = [], stop
            pieces.append(piece)
            stop += piece.nbytes
    yield _Load(pieces, start, stop)


def _cut(array: np.ndarray) -> Iterator[np.ndarray]:
    """Into pieces that each fit a buffer."""
    if array.nbytes <= _BUFFER_BYTES:
        yield array
    elif num_rows := _BUFFER_BYTES // array[0].nbytes:
        yield from (array[row : row + num_rows] for row in range(0, len(array), num_rows))
    else:
        for row in array:
            yield from _cut(row)
