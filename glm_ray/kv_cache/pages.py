"""Which pages are free, in use, or kept for their prefix. Only this package changes that. No torch."""

import hashlib
from array import array
from collections import OrderedDict


def page_key(previous_key: bytes, token_ids: list[int]) -> bytes:
    """Names a full page by its tokens and all that came before. A collision would leak another prompt's KV."""
    return hashlib.sha256(previous_key + array("i", token_ids).tobytes()).digest()


class PagePool:
    """A page is free, in use by sequences or stores, idle (kept only by the prefix cache), or due to be scrubbed."""

    def __init__(self, num_pages: int) -> None:
        self.num_evicted = 0
        self._free = list(reversed(range(num_pages)))  # a stack, so that neighbours are taken together
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        self._num_users: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._tainted: set[int] = set()  # may hold a NaN
        self._to_scrub: list[int] = []  # tainted pages that nothing uses any more

    @property
    def in_use(self) -> int:
        return len(self._num_users)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """Pages that are free, or could be evicted."""
        return len(self._free) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def num_users(self, page: int) -> int:
        return self._num_users.get(page, 0)

    def is_tainted(self, page: int) -> bool:
        return page in self._tainted

    def has_room(self, cached: list[int], num_new: int) -> bool:
        """Whether `num_new` pages are available without evicting any of `cached`."""
        return num_new <= self.available - sum(page in self._idle for page in cached)

    def use(self, pages: list[int]) -> None:
        """Gives these pages one more user. A page in use is never evicted."""
        for page in pages:
            self._idle.pop(page, None)
            self._num_users[page] = self._num_users.get(page, 0) + 1

    def take_free(self, count: int) -> list[int]:
        """They come in ascending order, so that a KV transfer can merge neighbours into one read."""
        pages = sorted(self._free.pop() for _ in range(count))
        self.use(pages)
        return pages

    def evict_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        self._free.append(page)
        self.num_evicted += 1

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full, computed page to later requests.

        If an idle page has the same key, this one replaces it, because the idle one would be evicted sooner.
        """
        if page in self._tainted:
            return
        if key in self._page_of and (duplicate := self._page_of[key]) in self._idle:
            del self._idle[duplicate], self._key_of[duplicate], self._page_of[key]
            self._free.append(duplicate)
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a tail is evicted before the prefix that it depends on
            self._num_users[page] -= 1
            if self._num_users[page] == 0:
                del self._num_users[page]
                if page in self._key_of:
                    self._idle[page] = None
                elif page in self._tainted:
                    self._to_scrub.append(page)
                else:
                    self._free.append(page)

    def taint(self, pages: list[int]) -> None:
        """These pages, which are in use, leave the prefix cache, and get no new owner before they are scrubbed."""
        self._tainted.update(pages)
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]

    def take_tainted(self) -> list[int]:
        pages, self._to_scrub = self._to_scrub, []
        return pages

    def return_scrubbed(self, pages: list[int]) -> None:
        self._tainted.difference_update(pages)
        self._free += pages
