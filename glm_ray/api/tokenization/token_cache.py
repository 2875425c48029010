"""The ids of the pieces of text that earlier requests held."""

import sys
import threading
from collections import OrderedDict

TokenIds = tuple[int, ...]  # of int objects that all share, so each takes only its place in the tuple
_MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 300  # the key's tuple, the table's slots when it is emptiest, and the links that order it


def _size_bytes(salt: bytes, piece: str, token_ids: TokenIds) -> int:
    return _ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(piece) + sys.getsizeof(token_ids)


class TokenCache:
    """Forgets the least recently used. Salts keep it apart, as a quick answer would tell what another has sent."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes, self._held_bytes = max_bytes, 0
        self._entries: OrderedDict[tuple[bytes, str], TokenIds] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, salt: bytes, pieces: list[str]) -> dict[str, TokenIds]:
        found = {}
        with self._lock:
            for piece in pieces:
                if (token_ids := self._entries.get((salt, piece))) is not None:
                    self._entries.move_to_end((salt, piece))
                    found[piece] = token_ids
        return found

    def keep(self, salt: bytes, pieces: dict[str, TokenIds]) -> None:
        """One text may take a quarter of the room, so that it can't push out all others."""
        allowance_bytes = self._max_bytes // 4
        with self._lock:
            for piece, token_ids in pieces.items():
                size_bytes = _size_bytes(salt, piece, token_ids)
                if size_bytes <= allowance_bytes and (salt, piece) not in self._entries:
                    self._entries[salt, piece] = token_ids
                    self._held_bytes += size_bytes
                    allowance_bytes -= size_bytes
            while self._held_bytes > self._max_bytes:
                key, token_ids = self._entries.popitem(last=False)
                self._held_bytes -= _size_bytes(*key, token_ids)
