"""Copies of recurrent state at page edges: without one, a model that has such state can't use a cached prefix.

No torch. A checkpoint needs no lock. Every rank runs the steps in order, and a step restores before it saves, so
whatever one step was told to read is still there when it does.
"""

from collections import OrderedDict

_SHORTEST_STRETCH_PAGES = 16


class Checkpoints:
    """Numbered from 0, named by the key of the page that they end, and evicted least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._by_key: OrderedDict[bytes, int] = OrderedDict()

    def latest(self, keys: list[bytes]) -> tuple[int, int] | None:
        """The most of these pages that a checkpoint ends, and that checkpoint."""
        for num_pages in range(len(keys), 0, -1):
            if (key := keys[num_pages - 1]) in self._by_key:
                self._by_key.move_to_end(key)
                return num_pages, self._by_key[key]
        return None

    def claim(self, key: bytes) -> int | None:
        """Where to save the state at the end of this page; None if it is saved already."""
        if key in self._by_key:
            self._by_key.move_to_end(key)
            return None
        is_full = len(self._by_key) == self.capacity
        self._by_key[key] = self._by_key.popitem(last=False)[1] if is_full else len(self._by_key)
        return self._by_key[key]

    def edges(self, num_tokens: int, page_size: int, resumed_pages: int, known_pages: int) -> list[int]:
        """After how many pages a prompt saves its state, in order. It gets six checkpoints at most, however long."""
        last = num_tokens // page_size
        stretch = (last - resumed_pages) // 4
        by_worth = [
            last,  # for the next turn
            (num_tokens - 1) // page_size,  # for the same prompt again, whose last token must be computed
            known_pages,  # where it left an earlier prompt, as others may: the end of a system prompt
            *(last - quarter * stretch for quarter in (1, 2, 3) if stretch >= _SHORTEST_STRETCH_PAGES),
        ]
        new = [edge for edge in dict.fromkeys(by_worth) if edge > resumed_pages]
        return sorted(new[: max(2, self.capacity // 4)])
