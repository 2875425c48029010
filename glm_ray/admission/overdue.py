"""The turns of requests that have waited long, whatever their priority or length."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from glm_ray.admission.ranking import Ranking
from glm_ray.admission.waiting import Waiting


class OverdueShare:
    """Overdue requests get every other turn, in tokens: one long prompt is as much as many short ones."""

    def __init__(self) -> None:
        self._lead_tokens = 0

    @property
    def is_due(self) -> bool:
        return self._lead_tokens <= 0

    def count_overdue_turn(self, tokens: int) -> None:
        self._lead_tokens += tokens

    def count_other_turn(self, tokens: int) -> None:
        """A share that was due, and that no request took, lapses."""
        self._lead_tokens = 0 if self.is_due else self._lead_tokens - tokens


class _Kind(NamedTuple):
    priority: int
    work_bits: int


@dataclass
class _Group:
    served_tokens: int
    requests: OrderedDict[str, Waiting] = field(default_factory=OrderedDict)


def _kind_of(waiting: Waiting) -> _Kind:
    return _Kind(waiting.request.priority, waiting.work_tokens.bit_length())


class OverdueRequests:
    """The kind of request, by priority and size, that has been served least goes first.

    If the oldest always went first, then under a flood each request would get its turn just before its deadline, too
    late for memory to come free for a long one.
    """

    def __init__(self) -> None:
        self._groups: dict[_Kind, _Group] = {}  # none is empty
        self._least_served: Ranking[_Kind] = Ranking()

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def first(self) -> Waiting:
        return next(iter(self._groups[self._least_served.first].requests.values()))

    def add(self, waiting: Waiting) -> None:
        if (kind := _kind_of(waiting)) not in self._groups:
            served_tokens = self._groups[self._least_served.first].served_tokens if self else 0
            self._groups[kind] = _Group(served_tokens)
            self._least_served.put(kind, served_tokens)
        self._groups[kind].requests[waiting.request.request_id] = waiting

    def charge(self, served: Waiting, tokens: int) -> None:
        """For any turn, so that a kind that has the others leaves these to the rest."""
        if group := self._groups.get(kind := _kind_of(served)):
            group.served_tokens += tokens
            self._least_served.put(kind, group.served_tokens)

    def discard(self, waiting: Waiting) -> None:
        if group := self._groups.get(kind := _kind_of(waiting)):
            group.requests.pop(waiting.request.request_id, None)
            if not group.requests:
                del self._groups[kind]
                self._least_served.discard(kind)
