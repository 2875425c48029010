"""Which pages are free, in use, or kept for their prefix. Only this package changes that. No torch."""

from collections import OrderedDict
from itertools import filterfalse

from glm_ray.kv_cache.bulk import ExtraUsers, append_all, leading_values, take_out


class PagePool:
    """A page is free, in use by sequences or stores, idle (kept only by the prefix cache), or due to be scrubbed."""

    def __init__(self, num_pages: int) -> None:
        self.in_use = self.num_evicted = 0
        self._free = list(reversed(range(num_pages)))  # a stack, so that neighbours are taken together
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        self._extra_users: ExtraUsers[int] = ExtraUsers()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._tainted: set[int] = set()  # may hold a NaN
        self._to_scrub: list[int] = []  # tainted pages that nothing uses any more

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """Pages that are free, or could be evicted."""
        return len(self._free) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def find_leading(self, keys: list[bytes]) -> list[int]:
        """Their pages, up to the first that is not here."""
        return leading_values(self._page_of, keys)

    def num_users(self, page: int) -> int:
        """Of a page that is in use."""
        return 1 + self._extra_users[page]

    def is_tainted(self, page: int) -> bool:
        return page in self._tainted

    def has_room(self, cached: list[int], num_new: int) -> bool:
        """Whether `num_new` pages are available without evicting any of `cached`."""
        spare = self.available - num_new
        return len(cached) <= spare or sum(map(self._idle.__contains__, cached)) <= spare

    def use(self, pages: list[int]) -> None:
        """Gives these pages, which are idle or in use, one more user. A page in use is never evicted."""
        shared = take_out(self._idle, pages)
        self._extra_users.update(shared)
        self.in_use += len(pages) - len(shared)

    def take_free(self, count: int) -> list[int]:
        """They come in ascending order, so that a KV transfer can merge neighbours into one read."""
        pages = sorted(self._free.pop() for _ in range(count))
        self.in_use += count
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
        unused = self._extra_users.release(pages[::-1])  # so that a tail is evicted before its prefix
        self.in_use -= len(unused)
        uncached = list(filterfalse(self._key_of.__contains__, unused))
        for page in uncached:
            (self._to_scrub if page in self._tainted else self._free).append(page)
        append_all(self._idle, filter(self._key_of.__contains__, unused) if uncached else unused)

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
