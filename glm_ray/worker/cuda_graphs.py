"""CUDA graphs, for steps that are so small that launching their kernels takes longer than running them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Output = TypeVar("Output")


def graph_sizes(most: int) -> list[int]:
    """..., 96, 64, 48, 32, 24, 16, 8, 4, 2, 1: from 16 up, padding adds less than half."""
    powers = [2**exponent for exponent in range(most.bit_length())]
    between = [power * 3 // 2 for power in powers if power >= 16]
    return sorted({size for size in powers + between if size < most} | {most}, reverse=True)


def aligned_tokens(rows: int) -> int:
    """Keeps every int32 input 16-byte aligned; Triton would compile again for one that is not."""
    return -(-rows // 4) * 4


def _size_for(sizes: Iterable[int], rows: int) -> int | None:
    return min((size for size in sizes if size >= rows), default=None)


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, go on making CUDA calls.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    return graph


class Graphs(Generic[Output]):
    """One function, captured for several row counts. Capture the largest first: the rest fit into its memory."""

    def __init__(self) -> None:
        self._captured: dict[int, tuple[list[Callable[[], object]], Output]] = {}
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
            self._open = _begin(self._pool)
            output = run()
            self._end()
        torch.cuda.synchronize()  # what was cut out has really been launched, and reads inputs that are about to change
        self._captured[size] = self._pieces, output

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
        self._open = _begin(self._pool)
        return result

    def _buffer(self, place: int | None, like: Tensor, size: int) -> Tensor:
        kind = (place, like.shape[1:], like.dtype)
        if kind not in self._buffers:
            self._buffers[kind] = like.new_zeros((size, *like.shape[1:]))
        return self._buffers[kind][:size]

    def size_for(self, rows: int) -> int | None:
        return _size_for(self._captured, rows)

    def replay(self, size: int, live_rows: int) -> Output:
        pieces, output = self._captured[size]
        self._live_rows = live_rows
        for piece in pieces:
            piece()
        return output

    def _end(self) -> None:
        assert self._open is not None
        self._open.capture_end()
        self._pieces.append(self._open.replay)
        self._open = None


class Stages:
    """A generator that ends on a yield, captured for several sizes with one graph up to each yield.

    What one stage leaves for the next lies in the pool, so no other size may run until a replay is through.
    """

    def __init__(self) -> None:
        self._captured: dict[int, list[tuple[torch.cuda.CUDAGraph, Any]]] = {}

    def capture(self, size: int, run: Callable[[], Iterator[Any]], pool: Any, stream: torch.cuda.Stream) -> None:
        captured = self._captured[size] = []
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            count, stages = len(list(run())), run()  # the first run compiles
            torch.cuda.synchronize()
            for _ in range(count):
                graph = _begin(pool)
                captured.append((graph, next(stages)))
                graph.capture_end()

    def size_for(self, rows: int) -> int | None:
        return _size_for(self._captured, rows)

    def replay(self, size: int) -> Iterator[Any]:
        for graph, output in self._captured[size]:
            graph.replay()
            yield output
