"""The one owner of a replica's cache memory: pages, slots, state checkpoints, and the keys that name them. No torch.

It runs on rank 0 and only keeps the books. What the ranks must do about its decisions leaves with the next step, as
`CacheUpdates`. The scheduler decides who gets memory, and never sees where it comes from.

There is one tier, the GPU's memory, and what is evicted from it is lost. A second tier, such as host memory, belongs
in this class, behind the same methods:

- `_evict_pages` and `_evict_checkpoint` are the only places where a cached prefix is dropped to make room, so that is
  where it would be stored.
- `_find_prefix` is the only place where one is looked up, so that is where it would be found again.
- `CacheUpdates` would carry the copies to the ranks, whose memory is in `tensors.py`.

Steps run in order, but a KV transfer writes to its pages outside any step (`kv_transfer/receiver.py`). So a page that
is still being stored must not be given to a transfer.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import NewPages, StateRestore, StateSave
from glm_ray.kv_cache.checkpoints import Checkpoints
from glm_ray.kv_cache.pages import PagePool, page_key


@dataclass(eq=False, slots=True)
class SequenceCache:
    """One sequence's part of the cache. Anyone may read it, and only the manager changes it."""

    tokens: list[int]  # the sequence's own list, which grows as it samples
    salt: bytes  # starts the chain of its keys, so that it shares pages only with sequences of the same salt
    slot: int | None = None  # on every rank, the index of its page table, sampling parameters and recurrent state
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as they have been needed
    unsaved_edges: list[int] = field(default_factory=list)  # page counts after which its state is yet to be saved


class CacheUpdates(NamedTuple):
    new_pages: list[NewPages]
    restores: list[StateRestore]
    saves: list[StateSave]


class _Prefix(NamedTuple):
    pages: list[int]  # that the sequence can start from
    num_known_pages: int  # that are cached, with or without recurrent state to go on from


class KVCacheManager:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.pool = PagePool(limits.num_pages)  # others only read its counts
        self._limits, self._page_size, self._prefix_cache = limits, limits.page_size, prefix_cache
        # What a draft layer caches at a position also depends on the token after it, so a page's key includes that.
        self._lookahead_tokens = 1 if limits.speculative_tokens else 0
        self._checkpoints = Checkpoints(limits.num_checkpoints)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._new_pages: list[NewPages] = []
        self._restores: dict[int, StateRestore] = {}  # by slot
        self._saves: dict[int, StateSave] = {}  # by checkpoint: if two sequences claim one, the later gets it

    @property
    def slots_in_use(self) -> int:
        return self._limits.max_num_seqs - len(self._free_slots)

    @property
    def state_blocks_in_use(self) -> int:
        return self.slots_in_use + len(self._checkpoints) if self._limits.has_state else 0

    def allocate(self, cache: SequenceCache, reusable_tokens: int, is_received: bool) -> int | None:
        """Gives a sequence a slot, and pages for all its known tokens. Returns how many of those are cached already.

        No more than `reusable_tokens` come from the prefix cache. `is_received` says that another replica sends the
        rest, and the recurrent state. If there is no room it returns None, and has changed nothing.
        """
        if not self._free_slots:
            return None
        restores_state = self._limits.has_state and not is_received
        prefix = self._find_prefix(cache, reusable_tokens, restores_state)
        # The first sampled token comes with a received prompt, and needs its place too.
        num_tokens = len(cache.tokens) + 1 if is_received else len(cache.tokens)
        new_pages = self._take_pages(cdiv(num_tokens, self._page_size) - len(prefix.pages), prefix.pages)
        if new_pages is None:
            return None
        cache.slot, cache.pages = self._free_slots.pop(), prefix.pages + new_pages
        self._new_pages.append(NewPages(cache.slot, 0, list(cache.pages)))
        if restores_state:
            self._restore_state(cache, cache.slot, prefix)
        return len(prefix.pages) * self._page_size

    def add_page(self, cache: SequenceCache) -> bool:
        """False if there is none to be had."""
        assert cache.slot is not None
        pages = self._take_pages(1, cached=[])
        if pages is None:
            return False
        self._new_pages.append(NewPages(cache.slot, len(cache.pages), pages))
        cache.pages += pages
        return True

    def save_state(self, cache: SequenceCache, length: int) -> None:
        """The next step takes this sequence to `length` tokens. It is to save the state at the edges that it passes."""
        assert cache.slot is not None
        edges = cache.unsaved_edges
        while edges and edges[0] * self._page_size <= length:
            edge = edges.pop(0)
            key, is_tip = self._keys(cache, edge)[-1], not edges
            if key in self._checkpoints:
                if is_tip:
                    self._checkpoints.prove(key)
            elif not self._checkpoints.is_full or self._evict_checkpoint(is_tip):
                checkpoint = self._checkpoints.add(key, is_tip)
                self._saves[checkpoint] = StateSave(cache.slot, edge * self._page_size, checkpoint)

    def take_updates(self) -> CacheUpdates:
        """All that the ranks have not been told yet."""
        updates = CacheUpdates(self._new_pages, list(self._restores.values()), list(self._saves.values()))
        self._new_pages, self._restores, self._saves = [], {}, {}
        return updates

    def publish(self, cache: SequenceCache, old_length: int, new_length: int) -> None:
        """Offers the prefix cache those pages that filled up between the two lengths, which every rank has computed."""
        # A step that was launched before its sequence ended may have computed a token that was never kept.
        keyed_length = min(new_length, len(cache.tokens) - self._lookahead_tokens)
        first, stop = old_length // self._page_size, keyed_length // self._page_size
        if self._prefix_cache and first < stop:
            keys = self._keys(cache, stop)
            for index in range(first, stop):
                self.pool.publish(cache.pages[index], keys[index])

    def free(self, cache: SequenceCache) -> None:
        """Takes back the slot and the pages. Those that were published stay cached until they are evicted."""
        if cache.slot is not None:
            self._free_slots.append(cache.slot)
            # A restore that is still to be sent would wipe out the state that a KV transfer next brings to this slot.
            self._restores.pop(cache.slot, None)
        self.pool.release(cache.pages)
        cache.slot, cache.pages = None, []

    def taint(self, cache: SequenceCache) -> None:
        """Any of the sequence's pages and checkpoints may hold a NaN, even those of a shared prefix."""
        self.pool.taint(cache.pages)
        self._checkpoints.forget(cache.keys)

    def taint_from(self, cache: SequenceCache, position: int) -> None:
        """The sequence's pages may hold anything from this position on."""
        self.pool.taint(cache.pages[position // self._page_size :])

    def take_pages_to_scrub(self) -> list[int]:
        """Tainted pages that nothing uses any more. They are free again after `return_scrubbed`."""
        return self.pool.take_tainted()

    def return_scrubbed(self, pages: list[int]) -> None:
        self.pool.return_scrubbed(pages)

    def _find_prefix(self, cache: SequenceCache, reusable_tokens: int, needs_state: bool) -> _Prefix:
        if not self._prefix_cache:
            return _Prefix([], 0)
        keyed_length = min(reusable_tokens, len(cache.tokens) - self._lookahead_tokens)
        known = self.pool.match(self._keys(cache, keyed_length // self._page_size))
        if needs_state:
            return _Prefix(known[: self._checkpoints.resumable_pages(cache.keys[: len(known)])], len(known))
        return _Prefix(known, len(known))

    def _take_pages(self, count: int, cached: list[int]) -> list[int] | None:
        """Returns `count` empty pages, and marks `cached` as used. If they don't all fit, it does neither."""
        if not self.pool.has_room(cached, count):
            return None
        self.pool.use(cached)
        if count > self.pool.num_free:
            self._evict_pages(count - self.pool.num_free)
        return self.pool.take_free(count)

    def _evict_pages(self, count: int) -> None:
        """Drops the least recently used pages from the prefix cache."""
        for _ in range(count):
            self.pool.evict_oldest()

    def _evict_checkpoint(self, for_tip: bool) -> bool:
        """Drops the stalest checkpoint, unless even that is worth more than the new one."""
        key = self._checkpoints.eviction_candidate(for_tip)
        if key is not None:
            self._checkpoints.forget([key])
        return key is not None

    def _restore_state(self, cache: SequenceCache, slot: int, prefix: _Prefix) -> None:
        """Starts the slot's state from the end of the prefix, and chooses where the rest of the prompt will save it."""
        num_pages, keyed_length = len(prefix.pages), len(cache.tokens) - self._lookahead_tokens
        cache.unsaved_edges = self._checkpoints.edges(keyed_length, self._page_size, num_pages, prefix.num_known_pages)
        key = cache.keys[num_pages - 1] if num_pages else None
        self._restores[slot] = StateRestore(slot, self._checkpoints.resume(key, saves_later=bool(cache.unsaved_edges)))

    def _keys(self, cache: SequenceCache, num_pages: int) -> list[bytes]:
        keys, page_size = cache.keys, self._page_size
        for index in range(len(keys), num_pages):
            token_ids = cache.tokens[index * page_size : (index + 1) * page_size + self._lookahead_tokens]
            keys.append(page_key(keys[-1] if keys else cache.salt, token_ids))
        return keys[:num_pages]
