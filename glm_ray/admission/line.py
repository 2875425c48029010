"""The order of one API key's waiting requests."""

from collections import OrderedDict

from glm_ray.admission.overdue import OverdueRequests, OverdueShare
from glm_ray.admission.ranking import Ranking
from glm_ray.admission.waiting import Waiting

_CREDIT_TOKENS_PER_S = 10_000  # of waiting, which count against a request's work


class Line:
    """It goes by priority, and then by work less credit. Overdue requests have their share beside that."""

    def __init__(self, key: bytes, served_tokens: int) -> None:
        self.key, self.served_tokens = key, served_tokens
        self.overdue = OverdueRequests()
        self._requests: OrderedDict[str, Waiting] = OrderedDict()  # the overdue too
        self._order: Ranking[str] = Ranking()
        self._overdue_share = OverdueShare()

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def first(self) -> Waiting:
        return self.overdue.first if self._is_turn_of_overdue() else self._requests[self._order.first]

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
        rank_tokens = waiting.work_tokens + _CREDIT_TOKENS_PER_S * waiting.since_s
        self._order.put(request.request_id, request.priority, rank_tokens)

    def charge_first(self, tokens: int) -> None:
        self.served_tokens += tokens
        self.overdue.charge(self.first, tokens)
        if self._is_turn_of_overdue():
            self._overdue_share.count_overdue_turn(tokens)
        else:
            self._overdue_share.count_other_turn(tokens)

    def remove(self, request_id: str) -> None:
        self.overdue.discard(self._requests.pop(request_id))
        self._order.discard(request_id)

    def _is_turn_of_overdue(self) -> bool:
        return self._overdue_share.is_due and bool(self.overdue)
