"""Which copies of recurrent state are kept. Only this package changes that. No torch.

A model with such state can use a cached prefix only as far as a page edge at which the state was saved.

A step needs no lock on a checkpoint. Every rank runs the steps in order, and a step restores before it saves, so
whatever a step was told to read is still there when it does. A copy to the host runs beside the steps, and takes one.
"""

from collections import Counter, OrderedDict
from enum import Enum, auto
from typing import NamedTuple

MAX_EDGES = 6  # at which one prompt is yet to save its state
_SHORTEST_QUARTER_PAGES = 16  # a prompt also saves its state after each quarter, if a quarter is at least this long


class Purpose(Enum):
    END = auto()  # for the next turn, or the same prompt again
    FORK = auto()  # where it parts from an earlier prompt, as others may: the end of a system prompt
    QUARTER = auto()  # for another question about the same long document


class Edge(NamedTuple):
    num_pages: int  # before it
    purpose: Purpose


class _Checkpoint(NamedTuple):
    number: int
    stale_after: int  # the count of prompts up to which it is worth more than a new guess
    is_tip: bool  # it ends a prompt or a reply that no other has gone on from


class Checkpoints:
    """Each has a number, from 0, and is named by the key of the page that it ends.

    A proven checkpoint is the tip of a conversation, or a place where prompts were seen to fork. The others are
    guesses, which are evicted first unless a proven one has long lain unused. That of a running reply is evicted last,
    since it goes to the host only when the reply ends. It is then a guess: a template may leave the reasoning out of
    the next prompt. Each table has its stalest first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._num_prompts = capacity, 0
        self._unused = list(reversed(range(capacity)))
        self._proven: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._guesses: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._replies: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._locks: Counter[int] = Counter()  # by number
        self._forgotten: set[int] = set()  # but still locked

    def __len__(self) -> int:
        return len(self._proven) + len(self._guesses) + len(self._replies)

    def __contains__(self, key: bytes) -> bool:
        return key in self._proven or key in self._guesses or key in self._replies

    @property
    def is_full(self) -> bool:
        return not self._unused

    def resume(self, keys: list[bytes], saves_later: bool) -> int | None:
        """Notes that a prompt goes on from the last of these pages, and returns its checkpoint, if that is here."""
        self._num_prompts += 1
        # The next turn of a conversation brings a new tip, and the old ones are then no better than guesses.
        for key in filter(self._proven.__contains__, keys[:-1] if saves_later else ()):
            if self._proven[key].is_tip:
                self._put(key, self._pop(key).number, is_proven=False, is_tip=False)
        if not keys or keys[-1] not in self:
            return None
        checkpoint = self._pop(keys[-1])
        is_superseded, is_tip = checkpoint.is_tip and saves_later, checkpoint.is_tip and not saves_later
        self._put(keys[-1], checkpoint.number, is_proven=not is_superseded, is_tip=is_tip)
        return checkpoint.number

    def prove(self, key: bytes) -> None:
        """Another prompt ends at this checkpoint. If it is a known fork, it stays one."""
        was_guess = key not in self._proven
        checkpoint = self._pop(key)
        self._put(key, checkpoint.number, is_proven=True, is_tip=checkpoint.is_tip or was_guess)

    def add(self, key: bytes, is_tip: bool) -> int:
        number = self._unused.pop()
        self._put(key, number, is_proven=is_tip, is_tip=is_tip)
        return number

    def take_unnamed(self) -> int:
        """For a state whose place in its sequence is not known yet. `name_reply` or `give_back` must follow."""
        return self._unused.pop()

    def name_reply(self, key: bytes, number: int) -> None:
        self._replies[key] = _Checkpoint(number, self._num_prompts, is_tip=True)

    def give_back(self, number: int) -> None:
        if number in self._locks:
            self._forgotten.add(number)
        else:
            self._unused.append(number)

    def drop_reply(self, key: bytes) -> None:
        """Its reply has gone on. It stays if a prompt has made use of it."""
        if key in self._replies:
            self.forget([key])

    def end_reply(self, key: bytes) -> bool:
        """False if it is not as `name_reply` left it. One that a prompt saves under that key may not be written yet."""
        if key not in self._replies:
            return False
        self._put(key, self._pop(key).number, is_proven=False, is_tip=True)
        return True

    def eviction_candidate(self, spares_proven: bool, spares_replies: bool) -> bytes | None:
        """The stalest checkpoint's key, unless it is one to spare. A proven one is spared only until it is stale."""
        candidates = [key for table in (self._guesses, self._proven) if (key := self._first_unlocked(table))]
        if not candidates:
            return None if spares_replies else self._first_unlocked(self._replies)
        key = min(candidates, key=lambda key: self._table_of(key)[key].stale_after)
        return None if spares_proven and self._table_of(key)[key].stale_after > self._num_prompts else key

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            if key in self:
                self.give_back(self._pop(key).number)

    def lock(self, key: bytes) -> int:
        """Returns its number, which nothing else is written to until `unlock`."""
        number = self._table_of(key)[key].number
        self._locks[number] += 1
        return number

    def unlock(self, number: int) -> bool:
        """False if it has been forgotten meanwhile."""
        is_kept = number not in self._forgotten
        self._locks[number] -= 1
        if not self._locks[number]:
            del self._locks[number]
            if not is_kept:
                self._forgotten.remove(number)
                self._unused.append(number)
        return is_kept

    def edges(self, num_tokens: int, page_size: int, resumed_pages: int, known_pages: int) -> list[Edge]:
        """Where a prompt saves its state, in order. The last is its tip."""
        if not self._capacity:
            return []
        full_pages, purposes = num_tokens // page_size, {}
        quarter_pages = (full_pages - resumed_pages) // 4
        if quarter_pages >= _SHORTEST_QUARTER_PAGES:
            purposes = {full_pages - quarters * quarter_pages: Purpose.QUARTER for quarters in (1, 2, 3)}
        # The same prompt again must compute its last token, and so may need the edge before.
        purposes |= {full_pages: Purpose.END, (num_tokens - 1) // page_size: Purpose.END}
        purposes[known_pages] = Purpose.FORK
        return [Edge(edge, purposes[edge]) for edge in sorted(purposes) if edge > resumed_pages]

    def _first_unlocked(self, table: OrderedDict[bytes, _Checkpoint]) -> bytes | None:
        return next((key for key, checkpoint in table.items() if checkpoint.number not in self._locks), None)

    def _table_of(self, key: bytes) -> OrderedDict[bytes, _Checkpoint]:
        return next(table for table in (self._proven, self._guesses, self._replies) if key in table)

    def _pop(self, key: bytes) -> _Checkpoint:
        return self._table_of(key).pop(key)

    def _put(self, key: bytes, number: int, is_proven: bool, is_tip: bool) -> None:
        if is_proven:
            self._proven[key] = _Checkpoint(number, self._num_prompts + self._capacity * 3 // 4, is_tip)
        else:
            self._guesses[key] = _Checkpoint(number, self._num_prompts, is_tip)
