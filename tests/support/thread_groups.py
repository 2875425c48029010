"""Process groups whose ranks are threads."""

import threading

import torch

from glm_ray.distributed.group import Group


class ThreadGroup(Group):
    def __init__(self, rank, size, barrier, board):
        super().__init__(rank, size, joined=size > 1)
        self._barrier, self._board = barrier, board

    def _exchange(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        parts = list(self._board)
        self._barrier.wait()
        return parts

    def all_reduce(self, x):
        return sum(self._exchange(x))

    def gather_columns(self, x, out):
        out.copy_(torch.cat(self._exchange(x), 1))

    def gather_rows(self, x):
        x.copy_(torch.cat(self._exchange(x.chunk(self.size)[self.rank].clone())))

    def all_gather(self, x, out=None):
        gathered = torch.stack(self._exchange(x.clone()))
        return gathered if out is None else out.copy_(gathered)

    def all_to_all(self, x, out=None):
        received = torch.stack([parts[self.rank] for parts in self._exchange(x.clone())])
        return received if out is None else out.copy_(received)

    def broadcast(self, x):
        return x.copy_(self._exchange(x.clone())[0])


def thread_groups(ranks, size):
    """For each rank, its group of `size` neighbours."""
    meetings = [(threading.Barrier(size, timeout=60), [None] * size) for _ in range(ranks // size)]
    return [ThreadGroup(rank % size, size, *meetings[rank // size]) for rank in range(ranks)]
