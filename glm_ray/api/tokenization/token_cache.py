"""The token ids of the pieces of text that earlier requests held."""

import sys

from glm_ray.api.lru_cache import LruCache

TokenIds = tuple[int, ...]  # All tuples share their int objects, so an id takes only its place in the tuple.
_Key = tuple[bytes, str]  # a salt and a piece

_MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 300  # the key's tuple, the table's slots when it is emptiest, and the links that order it


def _size_bytes(key: _Key, token_ids: TokenIds) -> int:
    salt, piece = key
    return _ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(piece) + sys.getsizeof(token_ids)


class TokenCache:
    """Salts keep clients apart, since a quick answer would tell one of them what another has sent."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries = LruCache[_Key, TokenIds](max_bytes, _size_bytes)

    def find(self, salt: bytes, pieces: list[str]) -> dict[str, TokenIds]:
        return {piece: token_ids for piece in pieces if (token_ids := self._entries.get((salt, piece))) is not None}

    def keep(self, salt: bytes, pieces: dict[str, TokenIds]) -> None:
        """The pieces of one text may take a quarter of the room, so that they can't push out all others."""
        allowance_bytes = self._entries.max_bytes // 4
        for piece, token_ids in pieces.items():
            size_bytes = _size_bytes((salt, piece), token_ids)
            if size_bytes <= allowance_bytes:
                self._entries.add((salt, piece), token_ids)
                allowance_bytes -= size_bytes
