"""Carries a rank's share of each step's activations to the same rank of the next stage."""

from collections import deque

from glm_ray.ipc.pipeline import ActivationPiece
from glm_ray.ipc.transport import Endpoint

# One piece is encrypted while the one before travels, and the one before that is decrypted.
_PIECE_BYTES = 2**20


def send_share(endpoint: Endpoint, peer: str, share: bytes) -> None:
    view = memoryview(share)
    for start in range(0, max(len(share), 1), _PIECE_BYTES):
        stop = start + _PIECE_BYTES
        endpoint.send(peer, ActivationPiece(view[start:stop], is_last=stop >= len(share)))
        endpoint.flush()


class Inbox:
    def __init__(self) -> None:
        self.shares: deque[bytearray] = deque()  # those that are whole, in the order of their steps
        self._arriving = bytearray()

    def add(self, piece: ActivationPiece) -> None:
        self._arriving += piece.data
        if piece.is_last:
            self.shares.append(self._arriving)
            self._arriving = bytearray()
