"""Lets sequences pass one that has found no memory, without ever starving it. No torch."""

from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits
from glm_ray.scheduler.sequence import Sequence


class OwedRoom:
    """The first sequence that finds no room is tried first from then on.

    Others may start meanwhile only so far that it would fit beside them. So at worst it waits for the ends of the
    sequences that were running before.
    """

    def __init__(self, limits: Limits) -> None:
        self.sequence: Sequence | None = None
        self._limits = limits
        self._passers: set[Sequence] = set()

    def allows(self, sequence: Sequence) -> bool:
        if self.sequence is None or self.sequence is sequence:
            return True
        together = [self.sequence, sequence, *self._passers]
        num_pages = sum(cdiv(len(other.tokens) + 1, self._limits.page_size) for other in together)
        return num_pages <= self._limits.num_pages and len(together) <= self._limits.max_num_seqs

    def note_start(self, sequence: Sequence) -> None:
        if self.sequence is sequence:
            self.forget(sequence)
        elif self.sequence:
            self._passers.add(sequence)

    def note_no_room(self, sequence: Sequence) -> None:
        self.sequence = self.sequence or sequence

    def forget(self, sequence: Sequence) -> None:
        self._passers.discard(sequence)
        if self.sequence is sequence:
            self.sequence, self._passers = None, set()
