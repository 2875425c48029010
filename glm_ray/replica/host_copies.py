"""Rank 0's view of the copies that all ranks make to and from the host cache. No torch."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import astuple

from glm_ray.ipc.counters import Counters
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.transport import Endpoint


class Copier(Protocol):
    def start(self, order: HostLoad | HostStore) -> None: ...

    def progress(self) -> HostProgress: ...


class RankCopier(Copier, Protocol):
    """As `HostCopier` is."""

    @property
    def is_busy(self) -> bool: ...


class ReplicaCopier:
    """The `Copier` of all ranks together."""

    def __init__(
        self, own: Copier, followers: list[str], endpoint: Endpoint, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self.num_loads, self.load_seconds = 0, 0.0  # of those that are done, since the start
        self._own, self._endpoint, self._counters, self._clock = own, endpoint, counters, clock
        self._reported = dict.fromkeys(followers, HostProgress())
        self._loads_started_at_s: deque[float] = deque()

    def start(self, order: HostLoad | HostStore) -> None:
        for follower in self._reported:
            self._endpoint.send(follower, order)
        self._endpoint.flush()  # the engine may be about to wait for a long step
        self._own.start(order)
        if isinstance(order, HostLoad):
            self._loads_started_at_s.append(self._clock())

    def note(self, follower: str, progress: HostProgress) -> None:
        if follower in self._reported:
            self._reported[follower] = progress

    def progress(self) -> HostProgress:
        """That of the slowest rank, in each respect."""
        by_rank = map(astuple, (self._own.progress(), *self._reported.values()))
        progress = HostProgress(*map(min, zip(*by_rank, strict=True)))
        while self.num_loads < progress.loads:
            seconds = self._clock() - self._loads_started_at_s.popleft()
            self._counters.observe("host_load", seconds)
            self.num_loads, self.load_seconds = self.num_loads + 1, self.load_seconds + seconds
        return progress
