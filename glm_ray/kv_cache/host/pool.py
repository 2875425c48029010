"""Which host pages hold what, and which give way first. Only `HostTier` changes that. No torch.

The least recently used entry gives way, but a spare one before any other. A spare entry is kept only while nothing
else wants its room, and gets no room but what is free or spare.
"""

from collections import OrderedDict
from enum import Enum, auto

import msgspec


class Kind(Enum):
    PAGE = auto()
    TIP = auto()  # a state checkpoint at the end of a prompt or a reply, which a later turn supersedes
    FORK = auto()  # one at which prompts part, as after a system prompt


class Entry(msgspec.Struct, eq=False, gc=False):
    """A page of KV in one host page, or a state checkpoint in several. It has the key of that page.

    There may be a million, so the garbage collector skips them.
    """

    key: bytes
    kind: Kind
    host_pages: tuple[int, ...]
    is_spare: bool
    is_stored: bool = False  # on every rank
    num_users: int = 0  # sequences and copies. While it has any, its host pages get no new owner


class HostPool:
    def __init__(self) -> None:
        self.pages: dict[bytes, Entry] = {}
        self.states: dict[bytes, Entry] = {}
        self.capacity = self.num_evicted = 0  # in host pages
        self._free: list[int] = []
        # Entries with no user, stalest first.
        self._idle: OrderedDict[Entry, None] = OrderedDict()
        self._idle_spares: OrderedDict[Entry, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return self.capacity - len(self._free)

    def grow(self, capacity: int) -> None:
        self._free += reversed(range(self.capacity, capacity))
        self.capacity = capacity

    def add(self, key: bytes, kind: Kind, size: int, is_spare: bool) -> Entry | None:
        """A new entry of `size` host pages, with one user. None if there is no room for it."""
        while len(self._free) < size:
            evictable = self._idle_spares if is_spare or self._idle_spares else self._idle
            if not evictable or size > self.capacity:
                return None
            stalest = next(iter(evictable))
            self.num_evicted += len(stalest.host_pages)
            self.forget(stalest)
        entry = Entry(key, kind, tuple(self._free.pop() for _ in range(size)), is_spare, num_users=1)
        self._table_of(entry)[key] = entry
        return entry

    def use(self, entry: Entry, promotes: bool = False) -> Entry:
        """If it `promotes`, a spare entry becomes an ordinary one."""
        self._idle_like(entry).pop(entry, None)
        entry.num_users += 1
        entry.is_spare &= not promotes
        return entry

    def release(self, entry: Entry) -> None:
        entry.num_users -= 1
        if entry.num_users:
            return
        if self._table_of(entry).get(entry.key) is entry:
            self._idle_like(entry)[entry] = None
        else:
            self._free += entry.host_pages

    def make_spare(self, entry: Entry) -> None:
        if not entry.is_spare:
            self.use(entry).is_spare = True
            self.release(entry)

    def forget(self, entry: Entry) -> None:
        """Its host pages are free once it has no user."""
        self.use(entry)
        del self._table_of(entry)[entry.key]
        self.release(entry)

    def _table_of(self, entry: Entry) -> dict[bytes, Entry]:
        return self.pages if entry.kind is Kind.PAGE else self.states

    def _idle_like(self, entry: Entry) -> OrderedDict[Entry, None]:
        return self._idle_spares if entry.is_spare else self._idle
