"""Admission's guess at what one replica has cached, from the fingerprints of the prompts that it sent there."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from itertools import pairwise
from typing import NamedTuple

from glm_ray.ipc.admission import Prefixes


class KnownPrefix(NamedTuple):
    num_tokens: int
    is_shared: bool  # prompts have already gone on from it in several ways, as from a system prompt


class PrefixIndex:
    """It forgets as the replica's cache does: the least recently used first, once it has more tokens than fit there."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens, self._num_tokens = capacity_tokens, 0
        self._added_tokens: OrderedDict[int, int] = OrderedDict()  # by fingerprint: beyond the next shorter prefix
        self._num_branches: Counter[int] = Counter()  # by fingerprint: the next longer prefixes that it has had

    def longest_known(self, prefixes: Prefixes) -> KnownPrefix:
        """All shorter ones are then known too, so it can bisect."""
        num_known = bisect_left(prefixes, True, key=lambda prefix: prefix[1] not in self._added_tokens)
        if not num_known:
            return KnownPrefix(0, is_shared=False)
        length, fingerprint = prefixes[num_known - 1]
        return KnownPrefix(length, is_shared=self._num_branches[fingerprint] > 1)

    def add(self, prefixes: Prefixes) -> None:
        # The longest goes in first, so that it is forgotten before those that it depends on.
        for (length, fingerprint), (shorter_length, shorter) in pairwise([*reversed(prefixes), (0, 0)]):
            if fingerprint in self._added_tokens:
                self._added_tokens.move_to_end(fingerprint)
            else:
                self._added_tokens[fingerprint] = length - shorter_length
                self._num_tokens += length - shorter_length
                self._num_branches[shorter] += 1
        while self._num_tokens > self._capacity_tokens:
            fingerprint, added_tokens = self._added_tokens.popitem(last=False)
            self._num_tokens -= added_tokens
            del self._num_branches[fingerprint]
