"""CUDA graphs, for steps that are so small that launching their kernels takes longer than running them."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")


def graph_sizes(most: int) -> list[int]:
    """..., 96, 64, 48, 32, 24, 16, 8, 4, 2, 1: from 16 up, padding adds less than half."""
    powers = [2**exponent for exponent in range(most.bit_length())]
    between = [power * 3 // 2 for power in powers if power >= 16]
    return sorted({size for size in powers + between if size < most} | {most}, reverse=True)


class Graphs(Generic[Output]):
    """One function, captured for several row counts. Capture the largest first: the rest fit into its memory."""

    def __init__(self) -> None:
        self._captured: dict[int, tuple[list[Callable[[], object]], Output]] = {}
        self._sizes: list[int] = []
        self._pieces: list[Callable[[], object]] = []  # of the capture under way
        self._open: torch.cuda.CUDAGraph | None = None
        self._buffers: dict[object, Tensor] = {}
        self._live_rows = 0

    def capture(self, size: int, live_rows: int, run: Callable[[], Output]) -> None:
        if not self._captured:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._live_rows, self._pieces = live_rows, []
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # whatever compiles, or sets itself up on first use, must do so outside the capture
            torch.cuda.synchronize()
            self._begin()
            output = run()
            self._end()
        torch.cuda.synchronize()  # what was cut out has really been launched, and reads inputs that are about to change
        self._captured[size] = self._pieces, output
        self._sizes = sorted(self._captured)

    def cut(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Leave `function` out of the capture: replays call it between two graphs, on the live rows only.

        Its inputs and its result pass through buffers with fixed addresses, which all layers share. So the result
        lasts until the next cut whose own is of the same width and dtype.
        """
        size = len(inputs[0])
        given = [self._buffer(index, x, size).copy_(x) for index, x in enumerate(inputs)]

        def call() -> Tensor:
            live = function(*(x[: self._live_rows] for x in given))
            result = self._buffer(None, live, size)
            result[: self._live_rows] = live
            return result

        if self._open is None:
            return call()
        self._end()
        self._pieces.append(call)
        result = call()
        self._begin()
        return result

    def _buffer(self, place: int | None, like: Tensor, size: int) -> Tensor:
        kind = (place, like.shape[1:], like.dtype)
        if kind not in self._buffers:
            self._buffers[kind] = like.new_zeros((size, *like.shape[1:]))
        return self._buffers[kind][:size]

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int, live_rows: int) -> Output:
        pieces, output = self._captured[size]
        self._live_rows = live_rows
        for piece in pieces:
            piece()
        return output

    def _begin(self) -> None:
        self._open = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on making CUDA calls.
        self._open.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        assert self._open is not None
        self._open.capture_end()
        self._pieces.append(self._open.replay)
        self._open = None
