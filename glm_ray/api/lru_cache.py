"""A cache that is bounded by its size in bytes, and that threads may share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Evicts the least recently used entries. `size_bytes` must always give the same size for one entry."""

    def __init__(self, max_bytes: int, size_bytes: Callable[[Key, Value], int]) -> None:
        self.max_bytes = max_bytes
        self._size_bytes = size_bytes
        self._held_bytes = 0
        self._entries: OrderedDict[Key, Value] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def add(self, key: Key, value: Value) -> None:
        """A key that is already there keeps its value: two threads may have computed it at the same time."""
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = value
            self._held_bytes += self._size_bytes(key, value)
            while self._held_bytes > self.max_bytes:
                self._held_bytes -= self._size_bytes(*self._entries.popitem(last=False))
