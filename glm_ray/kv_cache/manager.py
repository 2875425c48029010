"""The one owner of a replica's cache memory: pages, slots, state checkpoints, and the keys that name them. No torch.

It runs on rank 0 and only keeps the books. What the ranks must do about its decisions leaves with the next step, as
`CacheUpdates`. The scheduler decides who gets memory, and never sees where it comes from.

A prefix is looked for on the GPU, and then in the host cache. Copies between the two leave apart from the steps, as the
orders of `host`.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

from glm_ray.integers import cdiv, round_up
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import NewPages, StateRestore, StateSave
from glm_ray.kv_cache.checkpoints import MAX_EDGES, Checkpoints, Edge, Purpose
from glm_ray.kv_cache.host.pool import Kind
from glm_ray.kv_cache.host.tier import HostTier
from glm_ray.kv_cache.keys import RUN_PAGES, PageKeys
from glm_ray.kv_cache.pages import PagePool
from glm_ray.kv_cache.sequence_cache import PendingSave, SequenceCache


class CacheUpdates(NamedTuple):
    new_pages: list[NewPages]
    restores: list[StateRestore]
    saves: list[StateSave]


class _Prefix(NamedTuple):
    """The sequence can start from the pages of the two lists together."""

    on_gpu: list[int]  # the pages themselves
    on_host: list[int]  # the indices, within the sequence, of those that are only there
    num_known_pages: int  # that are cached, with or without recurrent state to go on from

    @property
    def num_pages(self) -> int:
        return len(self.on_gpu) + len(self.on_host)


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.num_pages)  # others only read its counts
        self.gpu_hit_pages = self.host_hit_pages = 0  # that saved computing, since the start
        self._limits, self._page_size, self._prefix_cache = limits, limits.page_size, limits.has_prefix_cache
        self._keys = PageKeys(limits)
        self._lookahead_tokens = self._keys.lookahead_tokens
        self._checkpoints = Checkpoints(limits.num_checkpoints)
        self.host = HostTier(limits, self.pool, self._checkpoints)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._new_pages: list[NewPages] = []
        self._restores: dict[int, StateRestore] = {}  # by slot
        self._saves: dict[int, StateSave] = {}  # by checkpoint: if two sequences claim one, the later gets it

    @property
    def pages_in_use(self) -> int:
        """By sequences."""
        return self.pool.in_use - self.host.count_pages_only_being_stored()

    @property
    def slots_in_use(self) -> int:
        return self._limits.max_num_seqs - len(self._free_slots)

    @property
    def state_blocks_in_use(self) -> int:
        return self.slots_in_use + len(self._checkpoints) if self._limits.has_state else 0

    def key(self, cache: SequenceCache, page_index: int) -> bytes:
        if page_index >= len(cache.keys):
            self._keys.extend(cache, page_index + 1)
        return cache.keys[page_index]

    def reusable_pages(self, cache: SequenceCache, reusable_tokens: int) -> int:
        keyed_length = min(reusable_tokens, len(cache.tokens) - self._lookahead_tokens)
        return keyed_length // self._page_size if self._prefix_cache else 0

    def cached_tokens(self, cache: SequenceCache, reusable_tokens: int) -> int:
        """About how many tokens a waiting sequence would find cached now. It goes on from its last look."""
        num_pages, max_pages = cache.known_pages, self.reusable_pages(cache, reusable_tokens)
        while num_pages and not self._has_page(self.key(cache, num_pages - 1)):
            num_pages -= 1
        while num_pages < max_pages:
            if num_pages >= len(cache.keys):  # by the run, so that a new prompt is not hashed to its end
                self._keys.extend(cache, min(max_pages, round_up(num_pages + 1, RUN_PAGES)))
            if not self._has_page(cache.keys[num_pages]):
                break
            run = cache.keys[num_pages : min(max_pages, num_pages + RUN_PAGES)]
            num_pages += max(1, len(self.pool.find_leading(run)))
        if num_pages != cache.known_pages:
            cache.known_pages = num_pages
            cache.usable_pages = self._pages_with_state(cache, num_pages) if self._limits.has_state else num_pages
        return cache.usable_pages * self._page_size

    def has_prefix(self, cache: SequenceCache, reusable_tokens: int, num_tokens: int) -> bool:
        """Whether a sequence that was allocated now, to be computed here, would start from at least so many tokens."""
        prefix = self._find_prefix(cache, reusable_tokens, self._limits.has_state)
        return prefix.num_pages * self._page_size >= num_tokens

    def plan_fork(self, cache: SequenceCache, scheduled_tokens: int, length: int) -> bool:
        """Sees to it that another sequence can go on from this one's first `length` tokens. False if it can't."""
        num_pages, edges = length // self._page_size, cache.unsaved_edges
        if not self._limits.has_state or any(edge.num_pages == num_pages for edge in edges):
            return True
        if length <= scheduled_tokens:
            return self._has_state(self.key(cache, num_pages - 1))
        if not 0 < len(edges) < MAX_EDGES:
            return False
        insort(edges, Edge(num_pages, Purpose.FORK), key=lambda edge: edge.num_pages)
        return True

    def allocate(self, cache: SequenceCache, reusable_tokens: int, is_received: bool) -> int | None:
        """Gives a sequence a slot, and pages for all its known tokens. Returns how many of those are cached already.

        No more than `reusable_tokens` come from the prefix cache. `is_received` says that another replica sends the
        rest, and the recurrent state. If there is no room it returns None, and has changed nothing. If some of the
        prefix is on the host, the sequence then `is_loading`, and must neither be computed nor freed until that ends.
        """
        if not self._free_slots:
            return None
        restores_state = self._limits.has_state and not is_received
        prefix = self._find_prefix(cache, reusable_tokens, restores_state)
        # The first sampled token comes with a received prompt, and needs its place too.
        num_tokens = len(cache.tokens) + 1 if is_received else len(cache.tokens)
        on_gpu, on_host = prefix.on_gpu, prefix.on_host
        new_pages = self._take_pages(cdiv(num_tokens, self._page_size) - len(on_gpu), on_gpu)
        if new_pages is None:
            return None
        cache.pages = list(on_gpu)
        for index, page in zip(on_host, new_pages, strict=False):
            cache.pages.insert(index, page)
        cache.pages += new_pages[len(on_host) :]
        cache.slot = self._free_slots.pop()
        self._new_pages.append(NewPages(cache.slot, 0, list(cache.pages)))

        state_key = self._restore_state(cache, cache.slot, prefix) if restores_state else None
        if on_host or state_key:
            self.host.load(cache, on_host, state_key)
        self.host.admit(cache, prefix.num_known_pages)
        if not is_received:
            self.gpu_hit_pages += len(on_gpu)
            self.host_hit_pages += len(on_host)
        return prefix.num_pages * self._page_size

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
        while edges and edges[0].num_pages * self._page_size <= length:
            edge = edges.pop(0)
            key, is_tip = self.key(cache, edge.num_pages - 1), not edges
            if key in self._checkpoints:
                if is_tip:
                    self._checkpoints.prove(key)
            elif self._make_room_for_checkpoint(spares_proven=not is_tip, spares_replies=not is_tip):
                checkpoint = self._checkpoints.add(key, is_tip)
                self._saves[checkpoint] = StateSave(cache.slot, edge.num_pages * self._page_size, checkpoint)
            if self._limits.num_host_pages and edge.purpose is not Purpose.QUARTER and key in self._checkpoints:
                cache.pending_saves.append(PendingSave(edge, self._checkpoints.lock(key)))

    def take_snapshot_checkpoint(self) -> int | None:
        """For the state of a decoding sequence that may be at an edge. `settle_snapshot` must follow."""
        # With a host cache, even the tip of a live session loses nothing by leaving the GPU.
        has_room = self._make_room_for_checkpoint(spares_proven=not self.host.pool.capacity, spares_replies=True)
        return self._checkpoints.take_unnamed() if has_room else None

    def settle_snapshot(self, cache: SequenceCache, checkpoint: int, length: int) -> None:
        """The checkpoint now has the sequence's state after `length` tokens. It replaces the reply's earlier one."""
        num_pages, remainder = divmod(length, self._page_size)
        is_keyed = not remainder and length <= len(cache.tokens) - self._lookahead_tokens
        key = self.key(cache, num_pages - 1) if is_keyed else None
        if key is None or key in self._checkpoints or self.pool.is_tainted(cache.pages[num_pages - 1]):
            self._checkpoints.give_back(checkpoint)
            return
        if cache.reply_key:
            self._checkpoints.drop_reply(cache.reply_key)
        self._checkpoints.name_reply(key, checkpoint)
        cache.reply_key = key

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
            self._keys.extend(cache, stop)
            for index in range(first, stop):
                self.pool.publish(cache.pages[index], cache.keys[index])
            self.host.keep_pages(cache, stop)
        while cache.pending_saves and cache.pending_saves[0].edge.num_pages <= stop:
            edge, checkpoint = cache.pending_saves.pop(0)
            if self._checkpoints.unlock(checkpoint):
                kind = Kind.FORK if edge.purpose is Purpose.FORK else Kind.TIP
                self.host.keep_state(cache, cache.keys[edge.num_pages - 1], kind)

    def free(self, cache: SequenceCache) -> None:
        """Takes back the slot and the pages. Those that were published stay cached until they are evicted."""
        if cache.slot is not None:
            self._free_slots.append(cache.slot)
            # A restore that is still to be sent would wipe out the state that a transfer or a load next brings here.
            self._restores.pop(cache.slot, None)
            self.host.keep_pages(cache, len(cache.keys))  # if there was no room for some before
            if cache.reply_key and self._checkpoints.end_reply(cache.reply_key):
                self.host.keep_state(cache, cache.reply_key, Kind.TIP)
            self.host.let_go(cache)
        self.pool.release(cache.pages)
        cache.slot, cache.pages, cache.reply_key = None, [], None

    def taint(self, cache: SequenceCache) -> None:
        """Any of the sequence's pages and checkpoints may hold a NaN, even those of a shared prefix."""
        self.pool.taint(cache.pages)
        self._checkpoints.forget(cache.keys)
        self.host.forget(cache.keys)

    def taint_from(self, cache: SequenceCache, position: int) -> None:
        """The sequence's pages may hold anything from this position on."""
        self.pool.taint(cache.pages[position // self._page_size :])

    def take_pages_to_scrub(self) -> list[int]:
        """Tainted pages that nothing uses any more. They are free again after `return_scrubbed`."""
        return self.pool.take_tainted()

    def return_scrubbed(self, pages: list[int]) -> None:
        self.pool.return_scrubbed(pages)

    def _find_prefix(self, cache: SequenceCache, reusable_tokens: int, needs_state: bool) -> _Prefix:
        max_pages = self.reusable_pages(cache, reusable_tokens)
        self._keys.extend(cache, max_pages)
        on_gpu, on_host = self.pool.find_leading(cache.keys[:max_pages]), []
        for index in range(len(on_gpu), max_pages):
            if (page := self.pool.find(cache.keys[index])) is not None:
                on_gpu.append(page)
            elif self.host.has_page(cache.keys[index]):
                on_host.append(index)
            else:
                break
        num_known_pages = len(on_gpu) + len(on_host)
        num_pages = self._pages_with_state(cache, num_known_pages) if needs_state else num_known_pages
        num_on_host = bisect_left(on_host, num_pages)
        return _Prefix(on_gpu[: num_pages - num_on_host], on_host[:num_on_host], num_known_pages)

    def _pages_with_state(self, cache: SequenceCache, num_pages: int) -> int:
        """The most of the first `num_pages` that end at a checkpoint."""
        while num_pages and not self._has_state(cache.keys[num_pages - 1]):
            num_pages -= 1
        return num_pages

    def _has_page(self, key: bytes) -> bool:
        return self.pool.find(key) is not None or self.host.has_page(key)

    def _has_state(self, key: bytes) -> bool:
        return key in self._checkpoints or self.host.has_state(key)

    def _take_pages(self, count: int, cached: list[int]) -> list[int] | None:
        """Returns `count` empty pages, and marks `cached` as used. If they don't all fit, it does neither."""
        if not self.pool.has_room(cached, count):
            return None
        if cached:
            self.pool.use(cached)
        for _ in range(count - self.pool.num_free):
            self.pool.evict_oldest()
        return self.pool.take_free(count)

    def _make_room_for_checkpoint(self, spares_proven: bool, spares_replies: bool) -> bool:
        if not self._checkpoints.is_full:
            return True
        key = self._checkpoints.eviction_candidate(spares_proven, spares_replies)
        if key is not None:
            self._checkpoints.forget([key])
        return key is not None

    def _restore_state(self, cache: SequenceCache, slot: int, prefix: _Prefix) -> bytes | None:
        """Starts the slot's state from the end of the prefix, and chooses where the rest of the prompt will save it.

        If that state must come from the host instead, it returns the key.
        """
        num_pages, keyed_length = prefix.num_pages, len(cache.tokens) - self._lookahead_tokens
        cache.unsaved_edges = self._checkpoints.edges(keyed_length, self._page_size, num_pages, prefix.num_known_pages)
        checkpoint = self._checkpoints.resume(cache.keys[:num_pages], saves_later=bool(cache.unsaved_edges))
        if num_pages:
            self.host.resume(cache, num_pages)
            if checkpoint is None:
                return cache.keys[num_pages - 1]
        self._restores[slot] = StateRestore(slot, checkpoint)
        return None
