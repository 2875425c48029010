"""CUDA graphs for steps in which every sequence has one row."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Output = TypeVar("Output")


def graph_sizes(max_num_seqs: int) -> list[int]:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96...: from 16 up, padding adds less than half."""
    powers = [2**exponent for exponent in range(max_num_seqs.bit_length())]
    between = [power * 3 // 2 for power in powers if power >= 16]
    return sorted({size for size in powers + between if size < max_num_seqs} | {max_num_seqs})


class Graphs(Generic[Output]):
    """Capture the largest size first: the smaller ones then fit into its memory."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Output]] = {}
        self._sizes: list[int] = []

    def capture(self, size: int, run: Callable[[], Output]) -> None:
        run()  # whatever compiles, or sets itself up on first use, must do so outside the capture
        pool = self._graphs[self._sizes[-1]][0].pool() if self._sizes else None
        graph = torch.cuda.CUDAGraph()
        # Other threads (NCCL's watchdog, the page mover) go on making CUDA calls.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            self._graphs[size] = graph, run()
        self._sizes = sorted(self._graphs)

    def size_for(self, rows: int) -> int | None:
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def replay(self, size: int) -> Output:
        graph, output = self._graphs[size]
        graph.replay()
        return output
