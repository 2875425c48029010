"""Which host pages hold what, and which give way first. Only `HostTier` changes that. No torch.

The least recently used entry gives way, but a spare one before any other. A spare entry is kept only while nothing
else wants its room, and gets no room but what is free or spare.
"""

from collections import OrderedDict
from enum import Enum, auto
from itertools import filterfalse

import msgspec

from glm_ray.kv_cache.bulk import ExtraUsers, append_all, take_out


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
    is_stored: bool = False  # on every rank


class HostPool:
    def __init__(self) -> None:
        self.pages: dict[bytes, Entry] = {}
        self.states: dict[bytes, Entry] = {}
        self.capacity = self.num_evicted = 0  # in host pages
        self._free: list[int] = []
        self._spares: set[Entry] = set()
        # An entry's users are sequences and copies. While it has any, its host pages get no new owner.
        self._extra_users: ExtraUsers[Entry] = ExtraUsers()
        self._forgotten: set[Entry] = set()  # but still in use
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
        entry = Entry(key, kind, tuple(self._free.pop() for _ in range(size)))
        self._table_of(entry)[key] = entry
        if is_spare:
            self._spares.add(entry)
        return entry

    def use(self, entries: list[Entry], promotes: bool = False) -> None:
        """If it `promotes`, spare entries become ordinary ones."""
        self._extra_users.update(take_out(self._idle_spares, take_out(self._idle, entries)))
        if promotes and self._spares:
            self._spares -= self._spares.intersection(entries)

    def release(self, entries: list[Entry]) -> None:
        """They all differ. Of those that have no user left, the first will be evicted first."""
        unused = self._extra_users.release(entries)
        if self._forgotten:
            forgotten = list(filter(self._forgotten.__contains__, unused))
            unused = list(filterfalse(self._forgotten.__contains__, unused))
            self._forgotten.difference_update(forgotten)
            self._free += [page for entry in forgotten for page in entry.host_pages]
        if self._spares and not self._spares.isdisjoint(unused):
            append_all(self._idle_spares, filter(self._spares.__contains__, unused))
            unused = list(filterfalse(self._spares.__contains__, unused))
        append_all(self._idle, unused)

    def make_spare(self, entry: Entry) -> None:
        if entry not in self._spares:
            self.use([entry])
            self._spares.add(entry)
            self.release([entry])

    def forget(self, entry: Entry) -> None:
        """Its host pages are free once it has no user."""
        del self._table_of(entry)[entry.key]
        idle = self._idle_spares if entry in self._spares else self._idle
        self._spares.discard(entry)
        if entry in idle:
            del idle[entry]
            self._free += entry.host_pages
        else:
            self._forgotten.add(entry)

    def _table_of(self, entry: Entry) -> dict[bytes, Entry]:
        return self.pages if entry.kind is Kind.PAGE else self.states
