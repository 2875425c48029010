"""Copies of recurrent state at page edges: without one, a model that has such state can't use a cached prefix.

No torch. A checkpoint needs no lock. Every rank runs the steps in order, and a step restores before it saves, so
whatever one step was told to read is still there when it does.
"""

from collections import OrderedDict
from typing import NamedTuple

_SHORTEST_STRETCH_PAGES = 16


class _Saved(NamedTuple):
    number: int
    worth: int  # the count of prompts when it was last used, and for a proven one some more
    is_tip: bool  # the end of a prompt that no other has gone on from


class Checkpoints:
    """Numbered from 0, and named by the key of the page that they end.

    Proven ones are a conversation's tip, or a place where prompts were seen to fork. The rest are guesses, which go
    first unless a proven one has long lain unused. Both kinds are kept in order of worth.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._prompts = capacity, 0
        self._unused = list(reversed(range(capacity)))
        self._proven: OrderedDict[bytes, _Saved] = OrderedDict()
        self._guesses: OrderedDict[bytes, _Saved] = OrderedDict()

    def __len__(self) -> int:
        return len(self._proven) + len(self._guesses)

    def latest(self, keys: list[bytes]) -> int:
        """The most of these pages that a checkpoint ends."""
        ends = (count for count in range(len(keys), 0, -1) if self._table_of(keys[count - 1]))
        return next(ends, 0)

    def resume(self, key: bytes | None, goes_further: bool) -> int | None:
        """A prompt starts from this page's checkpoint, or from nothing. A tip is superseded by that prompt's own."""
        self._prompts += 1
        if key is None or not (table := self._table_of(key)):
            return None
        number, _, is_tip = table.pop(key)
        self._put(key, number, proven=not (is_tip and goes_further), is_tip=is_tip and not goes_further)
        return number

    def claim(self, key: bytes, is_tip: bool) -> int | None:
        """Where to save the state at the end of this page; None if it is saved already, or not worth an eviction."""
        if table := self._table_of(key):
            if is_tip:
                saved = table.pop(key)
                self._put(key, saved.number, proven=True, is_tip=saved.is_tip or table is self._guesses)
            return None
        if self._unused:
            number = self._unused.pop()
        else:
            heads = [(next(iter(each.values())).worth, each) for each in (self._guesses, self._proven) if each]
            worth, table = min(heads, key=lambda head: head[0])
            if worth > self._prompts and not is_tip:
                return None
            number = table.popitem(last=False)[1].number
        self._put(key, number, proven=is_tip, is_tip=is_tip)
        return number

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            if table := self._table_of(key):
                self._unused.append(table.pop(key).number)

    def edges(self, num_tokens: int, page_size: int, resumed_pages: int, known_pages: int) -> list[int]:
        """After how many pages a prompt saves its state, in order: six at most, of which the last is its tip."""
        last = num_tokens // page_size
        stretch = (last - resumed_pages) // 4
        edges = {
            last,  # for the next turn
            (num_tokens - 1) // page_size,  # for the same prompt again, whose last token must be computed
            known_pages,  # where it left an earlier prompt, as others may: the end of a system prompt
            *(last - quarter * stretch for quarter in (1, 2, 3) if stretch >= _SHORTEST_STRETCH_PAGES),
        }
        return sorted(edge for edge in edges if edge > resumed_pages and self._capacity)

    def _table_of(self, key: bytes) -> OrderedDict[bytes, _Saved] | None:
        return self._proven if key in self._proven else self._guesses if key in self._guesses else None

    def _put(self, key: bytes, number: int, proven: bool, is_tip: bool) -> None:
        worth = self._prompts + proven * (self._capacity * 3 // 4)
        (self._proven if proven else self._guesses)[key] = _Saved(number, worth, is_tip)
