"""Items in the order of their ranks, which may change."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Ranking(Generic[Item]):
    """The lowest rank comes first, and of equal ones, that which was given first."""

    def __init__(self) -> None:
        self._sorted: list[tuple[tuple[float, ...], Item]] = []
        self._ranks: dict[Item, tuple[float, ...]] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def __iter__(self) -> Iterator[Item]:
        return (item for _, item in self._sorted)

    @property
    def first(self) -> Item:
        return self._sorted[0][1]

    def put(self, item: Item, *rank: float) -> None:
        self.discard(item)
        self._ranks[item] = (*rank, next(self._numbers))
        insort(self._sorted, (self._ranks[item], item))

    def discard(self, item: Item) -> None:
        if rank := self._ranks.pop(item, None):
            del self._sorted[bisect_left(self._sorted, (rank,))]
