"""Finds, counts and queues many pages at once, for the GPU's pool and the host's. No torch.

A turn takes and returns thousands of cached pages. So builtins loop over them, and not Python.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, filterfalse, repeat
from operator import sub
from typing import TypeVar

Item = TypeVar("Item")


class ExtraUsers(Counter[Item]):
    """Each item's users beyond its first. Most have none, and are not in it. `update` gives each of some one more."""

    def release(self, items: list[Item]) -> list[Item]:
        """Takes a user from each of these, which all differ. Returns those that had only one, in the same order."""
        if not self or self.keys().isdisjoint(items):
            return items
        unshared, shared = list(filterfalse(self.__contains__, items)), list(filter(self.__contains__, items))
        left = list(map(sub, map(self.pop, shared), repeat(1)))
        dict.update(self, compress(zip(shared, left, strict=True), left))
        return unshared


def leading_values(table: dict[bytes, Item], keys: list[bytes]) -> list[Item]:
    """Up to the first key that is missing."""
    values: list[Item] = []
    with suppress(KeyError):
        values += map(table.__getitem__, keys)
    return values


def append_all(queue: OrderedDict[Item, None], items: Iterable[Item]) -> None:
    deque(map(queue.setdefault, items), maxlen=0)


def take_out(queue: OrderedDict[Item, None], items: list[Item]) -> list[Item]:
    """Returns those that were not in it."""
    return list(compress(items, map(queue.pop, items, repeat(True)))) if queue else items
