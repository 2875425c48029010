"""Which copies of recurrent state are kept. Only `KVCacheManager` changes that. No torch.

A model with such state can use a cached prefix only as far as a page edge at which the state was saved.

A checkpoint needs no lock. Every rank runs the steps in order, and a step restores before it saves, so whatever a step
was told to read is still there when it does.
"""

from collections import OrderedDict
from typing import NamedTuple

_SHORTEST_QUARTER_PAGES = 16  # a prompt also saves its state after each quarter, if a quarter is at least this long


class _Checkpoint(NamedTuple):
    number: int
    stale_after: int  # the count of prompts up to which it is worth more than a new guess
    is_tip: bool  # it ends a prompt that no other has gone on from


class Checkpoints:
    """Each has a number, from 0, and is named by the key of the page that it ends.

    A proven checkpoint is the tip of a conversation, or a place where prompts were seen to fork. The others are
    guesses, which are evicted first unless a proven one has long lain unused. Both tables have their stalest first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._num_prompts = capacity, 0
        self._unused = list(reversed(range(capacity)))
        self._proven: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._guesses: OrderedDict[bytes, _Checkpoint] = OrderedDict()

    def __len__(self) -> int:
        return len(self._proven) + len(self._guesses)

    def __contains__(self, key: bytes) -> bool:
        return key in self._proven or key in self._guesses

    @property
    def is_full(self) -> bool:
        return not self._unused

    def resumable_pages(self, keys: list[bytes]) -> int:
        """The length of the longest prefix of these pages that ends with a checkpoint."""
        for num_pages in range(len(keys), 0, -1):
            if keys[num_pages - 1] in self:
                return num_pages
        return 0

    def resume(self, key: bytes | None, saves_later: bool) -> int | None:
        """Notes that a prompt starts from this page's checkpoint, and returns its number. None starts from nothing."""
        self._num_prompts += 1
        if key is None:
            return None
        checkpoint = self._pop(key)
        # The next turn of a conversation brings a new tip, and the old one is then no better than a guess.
        is_superseded = checkpoint.is_tip and saves_later
        self._put(key, checkpoint.number, is_proven=not is_superseded, is_tip=checkpoint.is_tip and not saves_later)
        return checkpoint.number

    def prove(self, key: bytes) -> None:
        """Another prompt ends at this checkpoint. If it is a known fork, it stays one."""
        was_guess = key in self._guesses
        checkpoint = self._pop(key)
        self._put(key, checkpoint.number, is_proven=True, is_tip=checkpoint.is_tip or was_guess)

    def add(self, key: bytes, is_tip: bool) -> int:
        number = self._unused.pop()
        self._put(key, number, is_proven=is_tip, is_tip=is_tip)
        return number

    def eviction_candidate(self, for_tip: bool) -> bytes | None:
        """The stalest checkpoint's key. None if the room is wanted for a guess, and every checkpoint is worth more."""
        oldest = [next(iter(table.items())) for table in (self._guesses, self._proven) if table]
        key, checkpoint = min(oldest, key=lambda entry: entry[1].stale_after)
        return key if for_tip or checkpoint.stale_after <= self._num_prompts else None

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            if key in self:
                self._unused.append(self._pop(key).number)

    def edges(self, num_tokens: int, page_size: int, resumed_pages: int, known_pages: int) -> list[int]:
        """After how many pages a prompt saves its state, in order. There are six at most, and the last is its tip."""
        if not self._capacity:
            return []
        full_pages = num_tokens // page_size
        edges = {
            full_pages,  # for the next turn
            (num_tokens - 1) // page_size,  # for the same prompt again, whose last token must be computed
            known_pages,  # where it parts from an earlier prompt, as others may: the end of a system prompt
        }
        quarter_pages = (full_pages - resumed_pages) // 4
        if quarter_pages >= _SHORTEST_QUARTER_PAGES:  # for another question about the same long document
            edges |= {full_pages - quarters * quarter_pages for quarters in (1, 2, 3)}
        return sorted(edge for edge in edges if edge > resumed_pages)

    def _pop(self, key: bytes) -> _Checkpoint:
        return self._proven.pop(key) if key in self._proven else self._guesses.pop(key)

    def _put(self, key: bytes, number: int, is_proven: bool, is_tip: bool) -> None:
        if is_proven:
            self._proven[key] = _Checkpoint(number, self._num_prompts + self._capacity * 3 // 4, is_tip)
        else:
            self._guesses[key] = _Checkpoint(number, self._num_prompts, is_tip)
