"""The order in which waiting requests are admitted. Nothing overtakes the first in line, however little it needs."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from glm_ray.ipc.admission import Reserve


class Waiting(NamedTuple):
    request: Reserve
    ingress: str
    since_s: float


class _HeapEntry(NamedTuple):
    priority: int
    arrival_number: int
    request_id: str


class Queue:
    """Replays go first, and the rest by priority and arrival. The overdue get every other turn, so none starves."""

    def __init__(self) -> None:
        self.replays: OrderedDict[str, Waiting] = OrderedDict()
        self.arrivals: OrderedDict[str, Waiting] = OrderedDict()
        self._by_priority: list[_HeapEntry] = []  # a heap, which may still hold requests that have left
        self._numbers = itertools.count()
        self._is_turn_of_overdue = True

    def __iter__(self) -> Iterator[Waiting]:
        return itertools.chain(self.replays.values(), self.arrivals.values())

    def add(self, waiting: Waiting) -> None:
        request = waiting.request
        if request.is_replay:
            self.replays[request.request_id] = waiting
        else:
            self.arrivals[request.request_id] = waiting
            heapq.heappush(self._by_priority, _HeapEntry(request.priority, next(self._numbers), request.request_id))

    def serve(self, waiting: Waiting, overdue_before_s: float) -> None:
        if not waiting.request.is_replay:
            used_overdue_turn = self._is_turn_of_overdue and waiting.since_s < overdue_before_s
            self._is_turn_of_overdue = not used_overdue_turn
        self.remove(waiting.request.request_id)

    def remove(self, request_id: str) -> None:
        self.replays.pop(request_id, None)
        if self.arrivals.pop(request_id, None) and len(self._by_priority) > 2 * len(self.arrivals):
            # Most of the heap has left. A sorted list is a heap too.
            self._by_priority = sorted(entry for entry in self._by_priority if entry.request_id in self.arrivals)

    def first(self, overdue_before_s: float) -> Waiting | None:
        oldest = next(iter(self), None)
        if (
            oldest is None
            or oldest.request.is_replay
            or (self._is_turn_of_overdue and oldest.since_s < overdue_before_s)
        ):
            return oldest
        while self._by_priority[0].request_id not in self.arrivals:
            heapq.heappop(self._by_priority)
        return self.arrivals[self._by_priority[0].request_id]
