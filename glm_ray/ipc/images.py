"""A prompt's images. A request only names them, and a replica asks its ingress for those that it must encode."""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from glm_ray.ipc.records import Tagged


class PromptImage(NamedTuple):
    """A run of placeholder tokens: one for each square of the image's canvas, row by row."""

    start: int  # in the prompt
    rows: int
    columns: int
    digest: bytes  # SHA-256 of its file

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def stop(self) -> int:
        return self.start + self.num_tokens


def fingerprint(images: list[PromptImage], start: int, stop: int) -> bytes:
    """Tells apart stretches of equal tokens, by the images that begin in them. Empty if none does."""
    first, last = (bisect_left(images, position, key=attrgetter("start")) for position in (start, stop))
    return b"".join(image.start.to_bytes(8) + image.digest for image in images[first:last])


class WantPixels(Tagged):
    request_id: str
    digest: bytes


class Pixels(Tagged):
    """The answer to WantPixels."""

    request_id: str
    digest: bytes
    canvas: bytes  # uint8 [height, width, 3], resized and padded
