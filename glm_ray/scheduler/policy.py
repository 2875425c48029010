"""Whose prompt goes first, and who gives way. No torch.

A policy only chooses: the scheduler keeps the limits on time, tokens and memory whatever it says. A sequence that is
decoding is in every step, so the choices concern prompts.

It sees only requests that Admission has reserved memory for. The others wait in `admission/queue.py`.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import NamedTuple, Protocol

from glm_ray.ipc.requests import SHORT_TURN_TOKENS
from glm_ray.scheduler.batch import Chunk
from glm_ray.scheduler.sequence import Sequence

OLDEST_SHARE = 0.25  # of every step
_MAX_AHEAD_TOKENS = 4 * SHORT_TURN_TOKENS  # so that a key owes little to one that could not use its turns


class Turn(NamedTuple):
    sequence: Sequence
    share: float = 1.0  # of the step, which its chunk and those before it may fill


class SchedulingPolicy(Protocol):
    def turns(self, prompts: Iterable[Sequence]) -> Iterable[Turn]:
        """The order in which these are offered a chunk of the next step, until it is full. One may have several turns.

        First come those that are catching up, in the order in which they started. Then come those that have no memory
        yet, in order of arrival, behind any that were preempted. Once two have found no room, no later one starts.
        """

    def served(self, chunks: list[Chunk]) -> None:
        """These are the next step's chunks. Some calls of `turns` lead to no step."""

    def choose_victim(self, running: list[Sequence]) -> Sequence:
        """The one to preempt when a decoding sequence finds no page. They come in the order in which they started."""


class FirstComeFirstServed:
    """For a batch, in which nobody waits for any one request."""

    def turns(self, prompts: Iterable[Sequence]) -> Iterable[Turn]:
        return map(Turn, prompts)

    def served(self, chunks: list[Chunk]) -> None:
        pass

    def choose_victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]


class FairShares:
    """API keys get equal numbers of prompt tokens. A key's own prompts go by priority, and then shortest first.

    So that none starves, `OLDEST_SHARE` of each step is for a key's oldest prompt. The keys take turns at that.
    """

    def __init__(self, work_tokens: Callable[[Sequence], int]) -> None:
        """`work_tokens` says how many tokens a sequence has left to compute."""
        self.priority_between_keys = False
        self._work_tokens = work_tokens
        self._tokens_ahead: Counter[bytes] = Counter()  # by key: served beyond the key that has had the fewest
        self._rotation: list[bytes] = []  # the keys that have prompts. The first gets the oldest's share

    def turns(self, prompts: Iterable[Sequence]) -> Iterator[Turn]:
        lines: dict[bytes, list[Sequence]] = defaultdict(list)
        for sequence in prompts:
            lines[_paying_key(sequence)].append(sequence)
        self._rotation = [key for key in dict.fromkeys([*self._rotation, *lines]) if key in lines]
        if lines:
            self._level(lines)
            yield Turn(min(lines[self._rotation[0]], key=lambda sequence: sequence.number), OLDEST_SHARE)
            yield from (Turn(sequence) for _, sequence in heapq.merge(*starmap(self._ranked, lines.items())))

    def served(self, chunks: list[Chunk]) -> None:
        for sequence, num_tokens in chunks:
            key = sequence.request.key
            self._tokens_ahead[key] = min(self._tokens_ahead[key] + num_tokens, _MAX_AHEAD_TOKENS)
        self._rotation = self._rotation[1:] + self._rotation[:1]

    def choose_victim(self, running: list[Sequence]) -> Sequence:
        """Of the key with the most running requests, the youngest of those with the worst priority."""
        counts = Counter(sequence.request.key for sequence in running)
        return max(
            reversed(running),
            key=lambda sequence: (self._class_of(sequence), counts[sequence.request.key], sequence.request.priority),
        )

    def _class_of(self, sequence: Sequence) -> int:
        return sequence.request.priority if self.priority_between_keys else 0

    def _level(self, lines: dict[bytes, list[Sequence]]) -> None:
        """Counts from the contender that has had the fewest tokens, so that a key saves up nothing while it is idle."""
        classes = {key: min(map(self._class_of, line)) for key, line in lines.items()}
        _, fewest = min((classes[key], self._tokens_ahead[key]) for key in lines)
        self._tokens_ahead -= Counter(dict.fromkeys(self._tokens_ahead, fewest))

    def _ranked(self, key: bytes, line: list[Sequence]) -> Iterator[tuple[tuple[int, int, int], Sequence]]:
        """One key's prompts in order, each with its rank among all keys': how far ahead it would take its key."""
        tokens_ahead = self._tokens_ahead[key]
        works = {sequence: self._work_tokens(sequence) for sequence in line}
        for sequence in sorted(line, key=lambda other: (other.request.priority, works[other], other.number)):
            tokens_ahead += min(works[sequence], SHORT_TURN_TOKENS)
            yield (self._class_of(sequence), tokens_ahead, sequence.number), sequence


def _paying_key(sequence: Sequence) -> bytes:
    """One that awaits a prefix passes its turns to the leader, which is another key's if keys share their caches."""
    return (sequence.awaited_prefix.leader if sequence.awaited_prefix else sequence).request.key
