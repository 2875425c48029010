"""The order in which waiting requests are admitted. Memory that comes free is kept for the first."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from glm_ray.admission.line import Line
from glm_ray.admission.overdue import OverdueShare
from glm_ray.admission.ranking import Ranking
from glm_ray.admission.waiting import Waiting


class Queue:
    """Replays go first. The rest stand in a line for each API key, and the lines get equal numbers of tokens.

    This is self-clocked fair queueing: the turn goes to the line that will have been served least after it. Lines with
    overdue requests have their turns beside that, unless they have had more than the others.
    """

    def __init__(self) -> None:
        self.replays: OrderedDict[str, Waiting] = OrderedDict()
        self.arrivals: OrderedDict[str, Waiting] = OrderedDict()
        self._not_overdue: OrderedDict[str, Waiting] = OrderedDict()  # of the arrivals
        self._lines: dict[bytes, Line] = {}  # by key. None is empty
        self._by_turn: Ranking[Line] = Ranking()
        self._by_overdue_turn: Ranking[Line] = Ranking()
        self._longest_first: Ranking[Line] = Ranking()
        self._share_tokens = 0  # what each line is due by now. A new one starts from here, so idle keys save nothing up
        self._last_turn_tokens = 0  # by which that last moved on, at most
        self._overdue_share = OverdueShare()
        self._passed_over: list[bytes] = []
        self._priority_between_keys = False

    def __len__(self) -> int:
        return len(self.replays) + len(self.arrivals)

    def __iter__(self) -> Iterator[Waiting]:
        return itertools.chain(self.replays.values(), self.arrivals.values())

    def set_priority_between_keys(self, counts: bool) -> None:
        self._priority_between_keys = counts
        for line in self._lines.values():
            self._rank(line)

    def add(self, waiting: Waiting) -> None:
        request = waiting.request
        if request.is_replay:
            self.replays[request.request_id] = waiting
            return
        self.arrivals[request.request_id] = self._not_overdue[request.request_id] = waiting
        if request.key not in self._lines:
            self._lines[request.key] = Line(request.key, self._share_tokens)
        self._lines[request.key].add(waiting)
        self._rank(self._lines[request.key])

    def mark_overdue(self, arrived_before_s: float) -> None:
        while (oldest := next(iter(self._not_overdue.values()), None)) and oldest.since_s < arrived_before_s:
            del self._not_overdue[oldest.request.request_id]
            line = self._lines[oldest.request.key]
            line.overdue.add(oldest)
            self._rank(line)

    def first(self) -> Waiting | None:
        if self.replays:
            return next(iter(self.replays.values()))
        if not self._by_turn:
            return None
        line = self._by_overdue_turn.first if self._is_turn_of_overdue() else self._by_turn.first
        return line.first

    def serve(self, first: Waiting, work_tokens: int) -> None:
        """The first has been admitted. Its key pays for `work_tokens`, as guessed for the replica that it got."""
        if not first.request.is_replay:
            line, tokens = self._lines[first.request.key], first._replace(work_tokens=work_tokens).cost_tokens
            if self._is_turn_of_overdue():
                self._overdue_share.count_overdue_turn(tokens)
            else:
                self._overdue_share.count_other_turn(tokens)
                self._share_tokens = max(self._share_tokens, line.served_tokens + first.cost_tokens)
                self._last_turn_tokens = first.cost_tokens
            line.charge_first(tokens)
            # A line that was passed over for its priority must not then shut out the others. It keeps one turn's worth.
            max_owed_tokens = max(self._last_turn_tokens, line.oldest.cost_tokens)
            line.served_tokens = max(line.served_tokens, self._share_tokens - max_owed_tokens)
        self.remove(first.request.request_id)

    def remove(self, request_id: str) -> None:
        self.replays.pop(request_id, None)
        if waiting := self.arrivals.pop(request_id, None):
            self._not_overdue.pop(request_id, None)
            line = self._lines[waiting.request.key]
            line.remove(request_id)
            if line:
                self._rank(line)
            else:
                del self._lines[line.key]
                for ranking in (self._by_turn, self._by_overdue_turn, self._longest_first):
                    ranking.discard(line)

    def forfeit(self, request_id: str) -> None:
        """It leaves without being admitted. If it had the turn, its key pays as if it had been."""
        if (first := self.first()) and first.request.request_id == request_id:
            self.serve(first, first.work_tokens)

    def pass_over(self, key: bytes) -> None:
        """Its line has no turn until `end_passing`."""
        self._passed_over.append(key)
        self._by_turn.discard(self._lines[key])
        self._by_overdue_turn.discard(self._lines[key])

    def end_passing(self) -> None:
        while self._passed_over:
            self._rank(self._lines[self._passed_over.pop()])

    def one_too_many(self, newcomer: Waiting) -> Waiting:
        """The newest of the longest line. That is the newcomer, unless another key's line is longer than its own."""
        longest = self._longest_first.first
        return longest.newest if len(longest) > len(self._lines[newcomer.request.key]) else newcomer

    def longest_lines(self) -> Iterator[Line]:
        """Those in which a newcomer would be the one too many."""
        return itertools.takewhile(lambda line: len(line) + 1 >= len(self._longest_first.first), self._longest_first)

    def _is_turn_of_overdue(self) -> bool:
        if not (self._overdue_share.is_due and self._by_overdue_turn):
            return False
        return self._by_overdue_turn.first.served_tokens <= self._share_tokens

    def _rank(self, line: Line) -> None:
        priority = line.best_priority if self._priority_between_keys else 0
        self._by_turn.put(line, priority, line.served_tokens + line.first.cost_tokens)
        self._longest_first.put(line, -len(line))
        if line.overdue:
            self._by_overdue_turn.put(line, line.served_tokens)
        else:
            self._by_overdue_turn.discard(line)
