"""Which pages are free, in use, or kept for their prefix. No torch."""

import hashlib
from array import array
from collections import OrderedDict


def page_key(previous_key: bytes, token_ids: list[int]) -> bytes:
    """Names a full page by its tokens and all that came before. A collision would leak another prompt's KV."""
    return hashlib.sha256(previous_key + array("i", token_ids).tobytes()).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._free = list(reversed(range(num_pages)))  # a stack, so that neighbours leave together
        self._idle: OrderedDict[int, None] = OrderedDict()  # held only by the prefix cache, oldest first
        self._users: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._tainted: set[int] = set()  # may hold a NaN
        self._to_scrub: list[int] = []  # those of them that nothing uses any more

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, keys: list[bytes]) -> list[int]:
        """The cached pages of the longest known prefix."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def take(self, cached: list[int], num_new: int) -> list[int] | None:
        """`cached` followed by `num_new` empty pages; or None, with nothing changed, if they don't fit."""
        if num_new > self.available - sum(page in self._idle for page in cached):
            return None
        for page in cached:
            self._idle.pop(page, None)
        pages = cached + sorted(self._free.pop() if self._free else self._evict() for _ in range(num_new))
        for page in pages:
            self._users[page] = self._users.get(page, 0) + 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full, computed page to later requests. It replaces an idle equal, which would be evicted sooner."""
        if page in self._tainted:
            return
        if key in self._page_of and (equal := self._page_of[key]) in self._idle:
            del self._idle[equal], self._key_of[equal], self._page_of[key]
            self._free.append(equal)
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a tail is evicted before the prefix that it depends on
            self._users[page] -= 1
            if self._users[page] == 0:
                del self._users[page]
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

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
