"""Has sequences that begin alike compute or fetch that beginning once: the later ones wait until it is on the GPU."""

from bisect import bisect_left

from glm_ray.ipc.requests import SHORT_TURN_TOKENS
from glm_ray.kv_cache.manager import KVCacheManager
from glm_ray.scheduler.sequence import AwaitedPrefix, Sequence, Status

MIN_SHARED_PAGES = 4  # fewer are not worth the wait for a step
_MAX_WAITED_SHARE = 0.25  # of a received prefix: a leader may have so many more tokens, which are waited for too


class SharedPrefixes:
    def __init__(self, kv_cache: KVCacheManager, page_size: int) -> None:
        self._kv_cache, self._page_size = kv_cache, page_size
        self._leaders: dict[bytes, Sequence] = {}  # by page key: the latest sequence that started without that page
        self._led_keys: dict[Sequence, list[bytes]] = {}  # the pages that each started without

    def add(self, sequence: Sequence) -> None:
        """It has just got its memory."""
        kv_cache, cache = self._kv_cache, sequence.cache
        first_page = 0 if cache.is_loading else sequence.computed // self._page_size
        indices = range(first_page, kv_cache.reusable_pages(cache, len(sequence.tokens)))
        keys = self._led_keys[sequence] = [kv_cache.key(cache, index) for index in indices]
        self._leaders.update(dict.fromkeys(keys, sequence))

    def remove(self, sequence: Sequence) -> None:
        for key in self._led_keys.pop(sequence, ()):
            if self._leaders.get(key) is sequence:
                del self._leaders[key]

    def leader_of(self, sequence: Sequence) -> Sequence | None:
        """The sequence that a waiting one should wait for, if any."""
        awaited = sequence.awaited_prefix
        if awaited and _is_bringing(awaited.leader, awaited.num_tokens):
            return awaited.leader
        cached_pages = self._kv_cache.cached_tokens(sequence.cache, sequence.reusable_tokens) // self._page_size
        awaited = sequence.awaited_prefix = self._loading(sequence, cached_pages) or self._coming(
            sequence, cached_pages
        )
        return awaited.leader if awaited else None

    def _loading(self, sequence: Sequence, cached_pages: int) -> AwaitedPrefix | None:
        """Pages that are in the host cache, and on their way from there."""
        keys, find = sequence.cache.keys, self._kv_cache.pool.find
        num_pages = bisect_left(keys, True, hi=cached_pages, key=lambda key: find(key) is None) + MIN_SHARED_PAGES
        leader = self._leaders.get(keys[num_pages - 1]) if num_pages <= cached_pages else None
        return AwaitedPrefix(leader, num_pages * self._page_size) if leader and leader.cache.is_loading else None

    def _coming(self, sequence: Sequence, cached_pages: int) -> AwaitedPrefix | None:
        """Pages that are being computed, here or on a prefill replica."""
        kv_cache, cache, fewest_pages = self._kv_cache, sequence.cache, cached_pages + MIN_SHARED_PAGES
        most_pages = kv_cache.reusable_pages(cache, sequence.reusable_tokens)
        if fewest_pages > most_pages or not (leader := self._leaders.get(kv_cache.key(cache, fewest_pages - 1))):
            return None

        def differs(index: int) -> bool:
            return kv_cache.key(cache, index) != kv_cache.key(leader.cache, index)

        most_pages = min(most_pages, kv_cache.reusable_pages(leader.cache, len(leader.tokens)))
        num_tokens = bisect_left(range(most_pages), True, fewest_pages, key=differs) * self._page_size
        if not _is_bringing(leader, num_tokens):
            return None
        if leader.status is Status.RECEIVING:  # a received prompt is cached only once all of it has come
            gained_tokens = num_tokens - cached_pages * self._page_size
            if len(leader.tokens) - num_tokens > max(SHORT_TURN_TOKENS, _MAX_WAITED_SHARE * gained_tokens):
                return None
        needs_state = sequence.status is not Status.WAITING_TO_RECEIVE
        if needs_state and not kv_cache.plan_fork(leader.cache, leader.scheduled, num_tokens):
            return None
        return AwaitedPrefix(leader, num_tokens)


def _is_bringing(leader: Sequence, num_tokens: int) -> bool:
    """Whether it is on its way to having so many of its prompt's tokens on the GPU."""
    if leader.cache.slot is None or leader.has_ended:
        return False
    is_computing = not leader.paused and leader.computed < min(num_tokens, len(leader.request.prompt))
    return is_computing or leader.cache.is_loading
