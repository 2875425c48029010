"""One request's image files. They are kept until it ends, since any of its replays may need their pixels."""

import base64
import hashlib
import re
from dataclasses import dataclass

from yarl import URL

from glm_ray.api.images import decoding
from glm_ray.api.images.cache import FileKey, Flaw
from glm_ray.api.images.decoding import BadImageError
from glm_ray.api.images.fetching import TOO_MANY_BYTES, allowed_url
from glm_ray.api.images.sizing import Grid, Size, grid_for
from glm_ray.api.limits import MAX_IMAGE_BYTES
from glm_ray.api.served_model import ServedModel

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{0,32}:", re.IGNORECASE)
_PATH = re.compile(r"[^.]{0,4096}\.")  # base64 has no full stop
_NO_FILES = "it is a path, and this server reads no files: send it in base64"
_NO_SOURCE = "its part has no data and no URL, and this server stores no files: send it in base64"
_NOT_BASE64 = "its data is not valid base64"


@dataclass(eq=False)
class ImageFile:
    data: bytes
    key: FileKey
    verdict: Grid | Flaw | None  # None until it has been decoded
    stored_size: Size | None = None  # None until its header has been read


Entry = ImageFile | Flaw | URL  # A URL has yet to be fetched.


class RequestImages:
    """It outlives each try to prepare its request. `measure`, `decode` and `canvas` run Pillow."""

    def __init__(self, model: ServedModel) -> None:
        self.salt = b""
        self.entries: dict[int, Entry] = {}  # by the attachment's index
        self.files: dict[bytes, ImageFile] = {}  # by digest
        self._model = model

    def read(self, index: int, source: str) -> Entry:
        if index not in self.entries:
            self.entries[index] = self._entry_for(source.lstrip())
        return self.entries[index]

    def add_file(self, data: bytes) -> ImageFile:
        key = FileKey(self.salt, hashlib.sha256(data).digest())
        return self.files.setdefault(key.digest, ImageFile(data, key, self._model.image_cache.verdicts.get(key)))

    def min_tokens(self, entry: Entry) -> int:
        """As far as is known. A header doesn't tell whether the image is to be turned on its side."""
        if not isinstance(entry, ImageFile) or isinstance(entry.verdict, Flaw):
            return 0
        if entry.verdict:
            return entry.verdict.num_tokens
        if (size := entry.stored_size) is None:
            return 0
        assert self._model.vision
        return min(grid_for(way, self._model.vision).num_tokens for way in (size, Size(size.height, size.width)))

    def measure(self, file: ImageFile) -> None:
        try:
            file.stored_size = decoding.stored_size(file.data)
        except BadImageError as error:
            self._note_verdict(file, Flaw(str(error)))

    def decode(self, file: ImageFile) -> None:
        """All of it, since only that shows a file to be whole."""
        if verdict := self._model.image_cache.verdicts.get(file.key):  # from a request that was ahead in the lane
            file.verdict = verdict
            return
        try:
            self._note_verdict(file, self._decode_canvas(file).grid)
        except BadImageError as error:
            self._note_verdict(file, Flaw(str(error)))

    def cached_canvas(self, digest: bytes) -> bytes | None:
        return self._model.image_cache.canvases.get(self.files[digest].key)

    def canvas(self, digest: bytes) -> bytes:
        return self.cached_canvas(digest) or self._decode_canvas(self.files[digest]).pixels

    def _decode_canvas(self, file: ImageFile) -> decoding.Canvas:
        assert self._model.vision
        canvas = decoding.decode(file.data, self._model.vision)
        self._model.image_cache.canvases.add(file.key, canvas.pixels)
        return canvas

    def _note_verdict(self, file: ImageFile, verdict: Grid | Flaw) -> None:
        file.verdict = verdict
        self._model.image_cache.verdicts.add(file.key, verdict)

    def _entry_for(self, source: str) -> Entry:
        """The media type that a client states is passed over: the file's own first bytes tell its format."""
        if not source:
            return Flaw(_NO_SOURCE, is_out_of_reach=True)
        if header := _DATA_URL.match(source):
            source = source[header.end() :]
        elif source.startswith("data:"):
            return Flaw(_NOT_BASE64)
        elif _SCHEME.match(source):
            return allowed_url(source, self._model.allowed_media_domains)
        elif _PATH.match(source):
            return Flaw(_NO_FILES, is_out_of_reach=True)
        try:
            # Some clients leave the padding out, and some use the alphabet for URLs.
            data = base64.b64decode(source.replace("-", "+").replace("_", "/") + "==")
        except ValueError:
            return Flaw(_NOT_BASE64)
        return Flaw(TOO_MANY_BYTES) if len(data) > MAX_IMAGE_BYTES else self.add_file(data)
