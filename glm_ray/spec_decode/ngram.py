"""Finds where a sequence's latest tokens have occurred in it before, and how often such a match goes on. No torch."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

SLICE_TOKENS = 2048  # of a prompt, which are indexed at once
_ORDERS = (12, 5, 2)  # the lengths of the n-grams that are indexed
_WEIGHTS: list[int] = np.random.default_rng(0).integers(2**30, 2**31, max(_ORDERS)).tolist()  # the last token's first
_BUCKETS_PER_TOKEN = 2 * len(_ORDERS)
_PLANNED_OUTPUT_TOKENS = 8192  # a longer output only makes the table forget more of the oldest n-grams
_MAX_NEW_TOKENS = 32  # that are indexed at once. Output from a time without drafts is left out
_LONG_MATCH_TOKENS = 32  # longer ones all count as equally good
# That a match goes on for one more token, before any has been seen to: for 2 tokens, 4, 8, 16 and 32.
_FIRST_CHANCES = (0.3, 0.6, 0.8, 0.9, 0.95)
_FIRST_WEIGHT, _MAX_WEIGHT = 8, 256  # in observations


class MatchOdds:
    """Learns from every token that follows a match, whether or not it was drafted."""

    def __init__(self) -> None:
        self._chances, self._weights = list(_FIRST_CHANCES), [_FIRST_WEIGHT] * len(_FIRST_CHANCES)

    def note(self, match_tokens: int, went_on: bool) -> None:
        grade = _grade(match_tokens)
        self._weights[grade] = min(self._weights[grade] + 1, _MAX_WEIGHT)
        self._chances[grade] += (went_on - self._chances[grade]) / self._weights[grade]

    def chances(self, match_tokens: int, num_tokens: int) -> list[float]:
        """That the match goes on for at least one token, at least two, and so on."""
        lengths = range(match_tokens, match_tokens + num_tokens)
        return list(accumulate((self._chances[_grade(length)] for length in lengths), mul))


def _grade(match_tokens: int) -> int:
    return min(match_tokens, _LONG_MATCH_TOKENS).bit_length() - 2


class NgramIndex:
    """Of one sequence: a hash table from each n-gram to the position after its latest occurrence.

    An entry may be another n-gram's, so the tokens are compared before it counts as a match. No call takes longer
    in a long context: the output is indexed a token at a time, and the prompt in slices, from its end backwards.
    """

    def __init__(self, tokens: Sequence[int], max_output_tokens: int) -> None:
        """`tokens` are the sequence's own, which grow."""
        self.match_tokens = 0  # at the end of the tokens, up to `_LONG_MATCH_TOKENS`
        self._tokens = tokens
        self._source = 0  # the position after the match's earlier occurrence
        self._first_indexed, self._last_indexed = len(tokens), len(tokens) - 1  # as positions after an n-gram
        num_buckets = _BUCKETS_PER_TOKEN * (len(tokens) + min(max_output_tokens, _PLANNED_OUTPUT_TOKENS)) + 1
        self._table = np.zeros(num_buckets, np.int32)
        self._entries = self._table.data  # the same memory, and faster for a single entry

    @property
    def is_complete(self) -> bool:
        return self._first_indexed <= min(_ORDERS)

    def index_earlier_slice(self) -> None:
        stop, start = self._first_indexed, max(min(_ORDERS), self._first_indexed - SLICE_TOKENS)
        window = np.zeros(len(_WEIGHTS) + stop - start, np.int64)
        window[max(0, len(_WEIGHTS) - start) :] = self._tokens[max(0, start - len(_WEIGHTS)) : stop]
        positions, hashes = np.arange(start, stop, dtype=np.int32), np.zeros(stop - start, np.int64)
        for order, weight in enumerate(_WEIGHTS, 1):
            hashes += weight * window[len(_WEIGHTS) - order : -order]
            if order in _ORDERS:
                buckets = hashes % len(self._table)
                self._table[buckets] = np.maximum(self._table[buckets], positions)
        self._first_indexed = start

    def catch_up(self, odds: MatchOdds) -> None:
        """Takes in the new tokens. A match is followed while it lasts, unless a longer n-gram has occurred too."""
        tokens, entries = self._tokens, self._entries
        if len(tokens) - self._last_indexed > _MAX_NEW_TOKENS:
            self.match_tokens, self._last_indexed = 0, len(tokens) - _MAX_NEW_TOKENS
        for position in range(self._last_indexed + 1, len(tokens) + 1):
            if self.match_tokens:
                went_on = tokens[self._source] == tokens[position - 1]
                odds.note(self.match_tokens, went_on)
                self.match_tokens = min(self.match_tokens + 1, _LONG_MATCH_TOKENS) if went_on else 0
                self._source += 1
            latest = tokens[max(0, position - len(_WEIGHTS)) : position]
            hashes = list(accumulate(map(mul, _WEIGHTS, reversed(latest))))
            for order in _ORDERS:
                if order <= position:
                    bucket = hashes[order - 1] % len(entries)
                    source, entries[bucket] = entries[bucket], position
                    if order > self.match_tokens and 0 < source < position:
                        self._try_match(source, position)
        self._last_indexed = len(tokens)

    def continuation(self, num_tokens: int) -> list[int]:
        """What followed the match before. If that reaches the end of the tokens, it repeats."""
        following = list(self._tokens[self._source : self._source + num_tokens])
        return (following * (num_tokens // len(following) + 1))[:num_tokens]

    def _try_match(self, source: int, position: int) -> None:
        tokens, length, max_length = self._tokens, 0, min(source, _LONG_MATCH_TOKENS)
        while length < max_length and tokens[source - 1 - length] == tokens[position - 1 - length]:
            length += 1
        if length > self.match_tokens and length >= min(_ORDERS):
            self.match_tokens, self._source = length, source
