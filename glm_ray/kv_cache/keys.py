"""The keys that name full pages. No torch.

A key depends on the one before it, so a chain of them costs a call for each page. But an agent's prompt repeats its
last one. So the keys of each run of pages are remembered, and found again by one hash of the whole run.
"""

from array import array
from collections import OrderedDict
from hashlib import sha256

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.images import fingerprint
from glm_ray.kv_cache.sequence_cache import SequenceCache

RUN_PAGES = 64


def page_key(previous_key: bytes, token_ids: "array[int]") -> bytes:
    """Names tokens by themselves and all that came before. A collision would leak another prompt's KV."""
    return sha256(previous_key + token_ids).digest()


class PageKeys:
    def __init__(self, limits: Limits) -> None:
        # What a draft layer caches at a position also depends on the token after it, so a page's key includes that.
        self.lookahead_tokens = 1 if limits.has_draft_layer else 0
        self._page_size = limits.page_size
        self._runs: OrderedDict[bytes, tuple[bytes, ...]] = OrderedDict()  # the least recently used comes first
        # Twice what the caches hold, since some are of prompts that were never stored, or were evicted early.
        self._max_runs = 2 * (limits.num_pages + limits.num_host_pages) // RUN_PAGES

    def extend(self, cache: SequenceCache, num_pages: int) -> None:
        """Sees to it that the sequence has the keys of its first `num_pages`."""
        keys = cache.keys
        for stop in range((len(keys) // RUN_PAGES + 1) * RUN_PAGES, num_pages + 1, RUN_PAGES):
            first = stop - RUN_PAGES
            run_key = self._key(cache, first, stop)
            if run := self._runs.get(run_key):
                self._runs.move_to_end(run_key)
                keys[first:] = run
            else:
                self._extend_by_page(cache, stop)
                self._runs[run_key] = tuple(keys[first:])
                if len(self._runs) > self._max_runs:
                    self._runs.popitem(last=False)
        self._extend_by_page(cache, num_pages)

    def _extend_by_page(self, cache: SequenceCache, num_pages: int) -> None:
        for index in range(len(cache.keys), num_pages):
            cache.keys.append(self._key(cache, index, index + 1))

    def _key(self, cache: SequenceCache, first_page: int, stop_page: int) -> bytes:
        start, stop = first_page * self._page_size, stop_page * self._page_size + self.lookahead_tokens
        previous_key = cache.keys[first_page - 1] if first_page else cache.salt
        if cache.images and (images := fingerprint(cache.images, start, stop)):
            previous_key = sha256(previous_key + images).digest()
        return page_key(previous_key, cache.tokens[start:stop])
