"""CUDA graphs, for steps that are so small that launching their kernels takes longer than running them.

No garbage is collected during a capture: destroying the graphs of an engine that was dropped would spoil it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from glm_ray.garbage import without_gc

Output = TypeVar("Output")


def graph_sizes(max_size: int) -> list[int]:
    """..., 96, 64, 48, 32, 24, 16, 8, 4, 2, 1: from 16 up, padding adds less than half."""
    powers = [2**exponent for exponent in range(max_size.bit_length())]
    between = [power * 3 // 2 for power in powers if power >= 16]
    return sorted({size for size in powers + between if size < max_size} | {max_size}, reverse=True)


def _smallest_that_holds(sizes: Iterable[int], needed: int) -> int | None:
    return min((size for size in sizes if size >= needed), default=None)


def _begin_capture(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, go on making CUDA calls.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    return graph


class _Capture(NamedTuple, Generic[Output]):
    pieces: list[Callable[[], object]]  # graphs' replays, and the eager calls between them
    output: Output  # each replay overwrites it


class Graphs(Generic[Output]):
    """One function, captured for several token counts, whole or in pieces around its calls of `run_outside`.

    Capture the largest size first, so that the others fit into its memory.
    """

    def __init__(self) -> None:
        self._captured: dict[int, _Capture[Output]] = {}
        self._pieces: list[Callable[[], object]] = []  # of the capture under way
        self._open_graph: torch.cuda.CUDAGraph | None = None
        self._buffers: dict[object, Tensor] = {}
        self._live_tokens = 0  # those that are not padding

    @without_gc()
    def capture(self, size: int, live_tokens: int, run: Callable[[], Output]) -> None:
        if not self._captured:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._live_tokens, self._pieces = live_tokens, []
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # whatever compiles, or sets itself up on first use, must do so outside the capture
            torch.cuda.synchronize()
            self._open_graph = _begin_capture(self._pool)
            output = run()
            self._end_piece()
        # The calls outside the graphs have really been launched, and read inputs that the caller is about to change.
        torch.cuda.synchronize()
        self._captured[size] = _Capture(self._pieces, output)

    def run_outside(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Leave `function` out of the capture: replays call it between two graphs, on the live tokens only.

        Its inputs and its result pass through buffers with fixed addresses, which all layers share. So the result
        lasts only until the next call whose result has the same width and dtype.
        """
        size = len(inputs[0])
        fixed_inputs = [self._buffer(index, tensor, size).copy_(tensor) for index, tensor in enumerate(inputs)]

        def call() -> Tensor:
            live_result = function(*(tensor[: self._live_tokens] for tensor in fixed_inputs))
            result = self._buffer(None, live_result, size)
            result[: self._live_tokens] = live_result
            return result

        if self._open_graph is None:  # the run before the capture
            return call()
        self._end_piece()
        self._pieces.append(call)
        result = call()
        self._open_graph = _begin_capture(self._pool)
        return result

    def size_for(self, num_tokens: int) -> int | None:
        return _smallest_that_holds(self._captured, num_tokens)

    def replay(self, size: int, live_tokens: int) -> Output:
        pieces, output = self._captured[size]
        self._live_tokens = live_tokens
        for piece in pieces:
            piece()
        return output

    def _buffer(self, input_index: int | None, like: Tensor, size: int) -> Tensor:
        """For an input, or with None for a result. The largest capture comes first, and so allocates it."""
        key = (input_index, like.shape[1:], like.dtype)
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros((size, *like.shape[1:]))
        return self._buffers[key][:size]

    def _end_piece(self) -> None:
        assert self._open_graph is not None
        self._open_graph.capture_end()
        self._pieces.append(self._open_graph.replay)
        self._open_graph = None


class StagedGraphs:
    """A generator that ends on a yield, captured for several sizes with one graph up to each yield.

    What one stage leaves for the next lies in the shared pool, so no other size may run until a replay is through.
    """

    def __init__(self) -> None:
        self._captured: dict[int, list[tuple[torch.cuda.CUDAGraph, Any]]] = {}  # each graph, and what it yields

    @without_gc()
    def capture(self, size: int, run: Callable[[], Iterator[Any]], pool: Any, stream: torch.cuda.Stream) -> None:
        captured = self._captured[size] = []
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            num_stages = len(list(run()))  # this run also compiles, which a capture can't
            stages = run()
            torch.cuda.synchronize()
            for _ in range(num_stages):
                graph = _begin_capture(pool)
                captured.append((graph, next(stages)))
                graph.capture_end()

    def size_for(self, num_seqs: int) -> int | None:
        return _smallest_that_holds(self._captured, num_seqs)

    def replay(self, size: int) -> Iterator[Any]:
        for graph, output in self._captured[size]:
            graph.replay()
            yield output
