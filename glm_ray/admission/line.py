"""The order of one API key's waiting requests."""

from collections import OrderedDict
from typing import NamedTuple

from glm_ray.admission.ranking import Ranking
from glm_ray.ipc.admission import Reserve

CREDIT_TOKENS_PER_S = 10_000  # of waiting, which count against a request's work


class Waiting(NamedTuple):
    request: Reserve
    since_s: float
    work_tokens: int  # of its prompt, that no replica seemed to have cached when it arrived


class _Kind(NamedTuple):
    priority: int
    work_bits: int


def _kind_of(waiting: Waiting) -> _Kind:
    return _Kind(waiting.request.priority, waiting.work_tokens.bit_length())


class Line:
    """It goes by priority, and then by work less credit. Overdue requests get every other turn.

    Those turns go round the kinds of request. If they went to the oldest, then under a flood each request would get its
    turn just before its deadline, too late for memory to come free for a long one.
    """

    def __init__(self, key: bytes, served_tokens: int) -> None:
        self.key, self.served_tokens = key, served_tokens
        self._requests: OrderedDict[str, Waiting] = OrderedDict()
        self._order: Ranking[str] = Ranking()
        self._overdue: OrderedDict[_Kind, OrderedDict[str, Waiting]] = OrderedDict()  # the first has the next turn
        self._is_turn_of_overdue = True

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def has_overdue(self) -> bool:
        return bool(self._overdue)

    @property
    def first(self) -> Waiting:
        if self._is_turn_of_overdue and self._overdue:
            of_first_kind = next(iter(self._overdue.values()))
            return next(iter(of_first_kind.values()))
        return self._requests[self._order.first]

    @property
    def oldest(self) -> Waiting:
        return next(iter(self._requests.values()))

    @property
    def newest(self) -> Waiting:
        return next(reversed(self._requests.values()))

    @property
    def best_priority(self) -> int:
        return self._requests[self._order.first].request.priority

    def add(self, waiting: Waiting) -> None:
        request = waiting.request
        self._requests[request.request_id] = waiting
        # All earn credit at the same rate, so their order never changes: a later arrival counts as more work.
        rank_tokens = waiting.work_tokens + CREDIT_TOKENS_PER_S * waiting.since_s
        self._order.put(request.request_id, request.priority, rank_tokens)

    def mark_overdue(self, waiting: Waiting) -> None:
        self._overdue.setdefault(_kind_of(waiting), OrderedDict())[waiting.request.request_id] = waiting

    def end_turn(self) -> None:
        """The first has been admitted, and is about to be removed."""
        was_turn_of_overdue = self._is_turn_of_overdue and self.has_overdue
        if was_turn_of_overdue:
            self._overdue.move_to_end(_kind_of(self.first))
        self._is_turn_of_overdue = not was_turn_of_overdue

    def remove(self, request_id: str) -> None:
        kind = _kind_of(self._requests.pop(request_id))
        self._order.discard(request_id)
        if kind in self._overdue:
            self._overdue[kind].pop(request_id, None)
            if not self._overdue[kind]:
                del self._overdue[kind]
