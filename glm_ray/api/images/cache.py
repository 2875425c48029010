"""What an ingress remembers of the files that it has decoded."""

from typing import NamedTuple

from glm_ray.api.images.sizing import Grid
from glm_ray.api.lru_cache import LruCache

_MAX_VERDICTS_BYTES = 32 * 2**20
_MAX_CANVASES_BYTES = 256 * 2**20
_ENTRY_BYTES = 512  # the key, a verdict, and the entry's share of the table


class Flaw(NamedTuple):
    """Why the model can't be shown an image. The model may be told this, so it holds no text of the client's."""

    reason: str
    is_out_of_reach: bool = False  # The part names a file that this server does not get for anyone.


class FileKey(NamedTuple):
    salt: bytes  # It keeps clients apart, since a quick answer would tell one of them what another has sent.
    digest: bytes


class ImageCache:
    def __init__(self) -> None:
        # With these, a later turn decodes nothing.
        self.verdicts = LruCache[FileKey, Grid | Flaw](_MAX_VERDICTS_BYTES, lambda *_: _ENTRY_BYTES)
        # These wait for the replica that will ask for them.
        self.canvases = LruCache[FileKey, bytes](_MAX_CANVASES_BYTES, lambda _, pixels: _ENTRY_BYTES + len(pixels))
