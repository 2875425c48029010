"""A prompt's images. A request only names them, and a replica asks its ingress for those that it must encode."""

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


class WantPixels(Tagged):
    request_id: str
    digest: bytes


class Pixels(Tagged):
    """The answer to WantPixels."""

    request_id: str
    digest: bytes
    canvas: bytes  # uint8 [height, width, 3], resized and padded
