"""Times GPU work in CUDA-graph replays, so that the host has no part in the figure."""

from collections.abc import Callable, Sequence

import torch

_REPLAYS = 20


def microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Per call, for each replay."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:  # the first replay is not counted
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [events[index].elapsed_time(events[index + 1]) * 1e3 / len(calls) for index in range(_REPLAYS)]
