"""Decides the copies between the GPU and the host cache, and holds both ends of each until it is done. No torch.

A page is stored as soon as it is computed, so evicting it from the GPU never has to wait. Copies run beside steps, and
are safe for the reason that KV transfers are (`kv_transfer/protocol.py`): what a completed step wrote can be read on
every rank, and what it freed can be overwritten. A copy is done when every rank says so.

Most first turns become sessions, so they are stored like any other. A long one would flush many sessions, and may be
a one-off. It therefore gets only spare room, until another prompt goes on from it.
"""

from collections import Counter, deque
from itertools import compress, count
from typing import NamedTuple

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.kv_cache.bulk import leading_values
from glm_ray.kv_cache.checkpoints import Checkpoints
from glm_ray.kv_cache.host.pool import Entry, HostPool, Kind
from glm_ray.kv_cache.pages import PagePool
from glm_ray.kv_cache.sequence_cache import SequenceCache
from glm_ray.memory.sessions import TIP_SPACING

_LONG_PROMPT_FRACTION = 1 / 8  # of the host cache, in pages that are new
_REMEMBERED_ONE_OFFS = 256


class _Load(NamedTuple):
    cache: SequenceCache
    order: HostLoad
    entries: list[Entry]  # of its pages, and then of any state


class _Store(NamedTuple):
    order: HostStore
    entries: list[Entry]


class HostTier:
    """Until the ranks have pinned some memory, and for ever if there is to be none, it finds and stores nothing."""

    def __init__(self, limits: Limits, gpu_pages: PagePool, checkpoints: Checkpoints) -> None:
        self.pool = HostPool()  # others only read its counts
        self._gpu_pages, self._checkpoints = gpu_pages, checkpoints
        self._state_size = limits.host_pages_per_checkpoint
        self._unsent: list[HostLoad | HostStore] = []
        self._loads: deque[_Load] = deque()
        self._stores: deque[_Store] = deque()
        self._progress = HostProgress()
        # By the key of the page in the middle of each: its length in tokens.
        self._one_offs: dict[bytes, int] = {}

    @property
    def is_copying(self) -> bool:
        return bool(self._loads or self._stores)

    def count_pages_only_being_stored(self) -> int:
        """GPU pages that no sequence uses, and that will be available as soon as their stores are done."""
        num_stores = Counter(page for store in self._stores for page in store.order.pages)
        return sum(self._gpu_pages.num_users(page) == stores for page, stores in num_stores.items())

    def has_page(self, key: bytes) -> bool:
        return key in self.pool.pages and self.pool.pages[key].is_stored

    def has_state(self, key: bytes) -> bool:
        return key in self.pool.states and self.pool.states[key].is_stored

    def take_orders(self) -> list[HostLoad | HostStore]:
        orders, self._unsent = self._unsent, []
        return orders

    def admit(self, cache: SequenceCache, num_known_pages: int) -> None:
        """A sequence has got its pages, of which so many were cached."""
        if self.pool.capacity and not cache.is_one_off:  # one that was preempted stays one
            cache.is_one_off = self._is_one_off(cache, num_known_pages)
        self.keep_pages(cache, num_known_pages)

    def load(self, cache: SequenceCache, page_indices: list[int], state_key: bytes | None) -> None:
        """Fills these pages of the sequence, and with a key its slot's state. All of that must be in the host cache."""
        assert cache.slot is not None
        entries = [self.pool.pages[cache.keys[index]] for index in page_indices]
        pages, host_pages = [cache.pages[index] for index in page_indices], [entry.host_pages[0] for entry in entries]
        order = HostLoad(pages, host_pages, cache.slot, state_host_pages=[])
        if state_key:
            entries.append(self.pool.states[state_key])
            order.state_host_pages = list(entries[-1].host_pages)
        self.pool.use(entries)
        cache.is_loading = True
        self._loads.append(_Load(cache, order, entries))
        self._unsent.append(order)

    def keep_pages(self, cache: SequenceCache, num_pages: int) -> None:
        """Holds the sequence's first pages in the host cache, and stores those that are only on the GPU.

        It stops at the first that it can't, since the ones after that would be of no use, and goes on there next time.
        """
        if not self.pool.capacity:
            return
        keys, pages, new_entries = cache.keys[len(cache.host_pages) : num_pages], [], []
        if known := leading_values(self.pool.pages, keys):
            self.pool.use(known, promotes=not cache.is_one_off)
            cache.host_pages += known
        for key in keys[len(known) :]:
            if entry := self.pool.pages.get(key):
                self.pool.use([entry], promotes=not cache.is_one_off)
            elif (page := self._gpu_pages.find(key)) is None:
                break
            elif entry := self.pool.add(key, Kind.PAGE, 1, cache.is_one_off):
                pages.append(page)
                new_entries.append(entry)
            else:
                break
            cache.host_pages.append(entry)
        if pages:
            self._gpu_pages.use(pages)
            self._store(HostStore(pages, [entry.host_pages[0] for entry in new_entries], None, []), new_entries)

    def keep_state(self, cache: SequenceCache, key: bytes, kind: Kind) -> None:
        """The same for a checkpoint, which no step may still be writing."""
        if entry := self.pool.states.get(key):
            self._hold_state(cache, entry)
            return
        is_of_use = key in self._checkpoints and key in self.pool.pages
        if is_of_use and (entry := self.pool.add(key, kind, self._state_size, cache.is_one_off)):
            cache.host_states.append(entry)
            self._store(HostStore([], [], self._checkpoints.lock(key), list(entry.host_pages)), [entry])

    def resume(self, cache: SequenceCache, num_pages: int) -> None:
        """The sequence goes on from the checkpoint after so many pages, and thins out the tips before that.

        A later prompt may still go back to an earlier turn, so enough stay to bound what it would compute again.
        """
        last_kept, states = 0, self.pool.states
        for edge in compress(count(1), map(states.__contains__, cache.keys[:num_pages] if states else ())):
            entry = states[cache.keys[edge - 1]]
            if entry.kind is Kind.FORK or edge == num_pages or edge - last_kept >= TIP_SPACING * self._state_size:
                self._hold_state(cache, entry)
                last_kept = edge
            else:
                self.pool.make_spare(entry)

    def let_go(self, cache: SequenceCache) -> None:
        for entry in cache.host_states:  # it may hold one twice
            self.pool.release([entry])
        if cache.host_pages:
            self.pool.release(cache.host_pages[::-1])  # so that a tail is evicted before its prefix
        cache.host_pages, cache.host_states = [], []

    def forget(self, keys: list[bytes]) -> None:
        for table in (self.pool.pages, self.pool.states):
            for entry in filter(None, map(table.get, keys)):
                self.pool.forget(entry)

    def advance(self, progress: HostProgress) -> None:
        """Takes in how far the slowest rank is."""
        earlier, self._progress = self._progress, progress
        self.pool.grow(progress.pinned_pages)
        for _ in range(earlier.stores, progress.stores):
            self._finish_store(self._stores.popleft())
        for _ in range(earlier.loads, progress.loads):
            self._finish_load(self._loads.popleft())

    def _is_one_off(self, cache: SequenceCache, num_known_pages: int) -> bool:
        if earlier := self._one_offs.keys() & cache.keys:
            if len(cache.tokens) <= min(map(self._one_offs.__getitem__, earlier)):  # it is only sent again
                return True
            for key in earlier:
                del self._one_offs[key]
            return False
        num_new_pages = len(cache.keys) - num_known_pages
        if num_new_pages <= max(self.pool.capacity * _LONG_PROMPT_FRACTION, num_known_pages):
            return False
        self._one_offs[cache.keys[len(cache.keys) // 2]] = len(cache.tokens)
        if len(self._one_offs) > _REMEMBERED_ONE_OFFS:
            del self._one_offs[next(iter(self._one_offs))]
        return True

    def _hold_state(self, cache: SequenceCache, entry: Entry) -> None:
        self.pool.use([entry], promotes=not cache.is_one_off)
        cache.host_states.append(entry)

    def _store(self, order: HostStore, entries: list[Entry]) -> None:
        self.pool.use(entries)
        self._stores.append(_Store(order, entries))
        self._unsent.append(order)

    def _finish_store(self, store: _Store) -> None:
        self._gpu_pages.release(store.order.pages)
        if store.order.checkpoint is not None:
            self._checkpoints.unlock(store.order.checkpoint)
        for entry in store.entries:
            entry.is_stored = True
        self.pool.release(store.entries[::-1])

    def _finish_load(self, load: _Load) -> None:
        load.cache.is_loading = False
        for page, entry in zip(load.order.pages, load.entries, strict=False):
            if self.pool.pages.get(entry.key) is entry:
                self._gpu_pages.publish(page, entry.key)
            else:  # it was forgotten meanwhile, because it may hold a NaN
                self._gpu_pages.taint([page])
        self.pool.release(load.entries[::-1])
