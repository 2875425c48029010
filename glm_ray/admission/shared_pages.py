"""The pages that one replica's requests have in common, as far as the fingerprints of their prompts show."""

from bisect import bisect_left
from collections import Counter

from glm_ray.ipc.admission import Prefixes


class SharedPages:
    """If the replica shares fewer after all, its own report shows that, and a request waits there for the rest."""

    def __init__(self, page_size: int) -> None:
        self.users: Counter[tuple[int, int]] = Counter()  # how many requests begin with each prefix
        self._page_size = page_size
        self._prefixes: dict[str, Prefixes] = {}  # by request

    def count(self, prefixes: Prefixes) -> int:
        """How many pages a request with these would find in use."""
        num_in_use = bisect_left(prefixes, True, key=lambda prefix: prefix not in self.users)
        return self._pages_of(prefixes, num_in_use)

    def add(self, request_id: str, prefixes: Prefixes) -> int:
        """Returns how many of its pages were in use already."""
        num_pages = self._pages_in_use(prefixes)
        self._prefixes[request_id] = prefixes
        self.users.update(prefixes)
        return num_pages

    def remove(self, request_id: str) -> int:
        """Returns how many of its pages stay in use."""
        prefixes = self._prefixes.pop(request_id, [])
        for prefix in prefixes:
            self.users[prefix] -= 1
            if not self.users[prefix]:
                del self.users[prefix]
        return self._pages_in_use(prefixes)

    def _pages_in_use(self, prefixes: Prefixes) -> int:
        """As `count`, but prefix by prefix, so that the books balance even if two fingerprints collide."""
        in_use = (index for index, prefix in enumerate(prefixes) if prefix in self.users)
        return sum(self._pages_of(prefixes, index + 1) - self._pages_of(prefixes, index) for index in in_use)

    def _pages_of(self, prefixes: Prefixes, num_prefixes: int) -> int:
        """Less the last token: it may end the prompt, which is always computed, or a draft layer may need the next."""
        return (prefixes[num_prefixes - 1][0] - 1) // self._page_size if num_prefixes else 0
