"""The requests in flight of each key name that has a limit, at all ingresses together.

A client's next request may get here before the news that its last has ended, by another ingress or after a cancel. So
one that finds no seat waits a moment before it is refused.
"""

from collections import Counter
from typing import NamedTuple

from glm_ray.ipc.admission import Reserve, Seat

SEAT_WAIT_S = 0.25


class Unseated(NamedTuple):
    request: Reserve
    seat: Seat
    since_s: float


class Seats:
    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = {}  # by ingress, and then by the seat's id
        self._num_taken: Counter[str] = Counter()  # by name

    def is_available(self, seat: Seat, ingress: str) -> bool:
        """It is, too, if another choice or attempt of its request has taken it."""
        return seat.id in self._names.get(ingress, ()) or self._num_taken[seat.key_name] < seat.max_requests

    def take(self, seat: Seat, ingress: str) -> None:
        names = self._names.setdefault(ingress, {})
        if seat.id not in names:
            names[seat.id] = seat.key_name
            self._num_taken[seat.key_name] += 1

    def vacate(self, seat_id: str, ingress: str) -> None:
        if name := self._names.get(ingress, {}).pop(seat_id, None):
            self._num_taken[name] -= 1

    def vacate_all_of(self, ingress: str) -> None:
        self._num_taken.subtract(self._names.pop(ingress, {}).values())
