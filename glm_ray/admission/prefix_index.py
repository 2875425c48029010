"""Admission's guess at what one replica has cached, from the fingerprints of the prompts that it sent there."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import pairwise

from glm_ray.ipc.admission import Prefixes


class PrefixIndex:
    """It forgets as the replica's cache does: the least recently used first, once it has more tokens than fit there."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens, self._num_tokens = capacity_tokens, 0
        self._added_tokens: OrderedDict[int, int] = OrderedDict()  # by fingerprint: beyond the next shorter prefix

    def longest_known(self, prefixes: Prefixes) -> tuple[int, int] | None:
        """Its length and fingerprint. All shorter ones are then known too, so it can bisect."""
        num_known = bisect_left(prefixes, True, key=lambda prefix: prefix[1] not in self._added_tokens)
        return prefixes[num_known - 1] if num_known else None

    def add(self, prefixes: Prefixes) -> None:
        # The longest goes in first, so that it is forgotten before those that it depends on.
        for (length, fingerprint), (shorter_length, _) in pairwise([*reversed(prefixes), (0, 0)]):
            if fingerprint in self._added_tokens:
                self._added_tokens.move_to_end(fingerprint)
            else:
                self._added_tokens[fingerprint] = length - shorter_length
                self._num_tokens += length - shorter_length
        while self._num_tokens > self._capacity_tokens:
            self._num_tokens -= self._added_tokens.popitem(last=False)[1]
