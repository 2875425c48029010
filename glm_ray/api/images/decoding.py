"""From an image's file to its canvas, with Pillow. Nothing here may run on the event loop."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from glm_ray.api.images.sizing import Grid, Size, canvas_size, content_size, grid_for
from glm_ray.api.limits import (
    MAX_IMAGE_PIXELS,
    MAX_IMAGE_SIDE_PIXELS,
    MAX_JPEG_SCANS,
    MAX_PNG_METADATA_BYTES,
    MAX_WEBP_PIXELS,
)
from glm_ray.config.vision import VisionConfig

PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA_BYTES  # Editors write more than the 1 MiB that Pillow allows.

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_START_OF_SCAN = b"\xff\xda"
_TOO_MANY_PIXELS = f"it has more than {MAX_IMAGE_PIXELS:,} pixels, or more than {MAX_IMAGE_SIDE_PIXELS:,} on a side"
_STRIP_PIXELS = 2**20
# By EXIF's orientation. Pillow's `exif_transpose` also rewrites the other tags, and fails on some that cameras write.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """Its message may be shown to the model, and holds nothing of the file."""


class Canvas(NamedTuple):
    grid: Grid
    pixels: bytes  # uint8 [height, width, 3]


def stored_size(data: bytes) -> Size:
    """Reads only the header, so it is the size before any rotation."""
    with _opened(data) as image:
        return Size(*image.size)


def decode(data: bytes, config: VisionConfig) -> Canvas:
    """Of an animation, it takes the first frame."""
    with _opened(data) as image:
        upright = _upright_rgb(image)
    del image  # A WebP's decoder holds two more copies.
    grid, canvas = _on_canvas(upright, config)
    return Canvas(grid, canvas.tobytes())


def canvas_file(image: Image.Image, config: VisionConfig) -> bytes:
    """A PNG file that has the same canvas as this image, and is within the limit on bytes whatever that shows."""
    with _blaming_the_image():
        _check_size(Size(*image.size))
        upright = _upright_rgb(image)
    file = BytesIO()
    _on_canvas(upright, config)[1].save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    with _blaming_the_image():
        image = Image.open(BytesIO(data), formats=_FORMATS)
        _check_size(Size(*image.size))
        if image.format in ("JPEG", "MPO") and data.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
            raise BadImageError(f"it is a JPEG of more than {MAX_JPEG_SCANS:,} scans")
        if image.format == "WEBP" and image.width * image.height > MAX_WEBP_PIXELS:
            raise BadImageError(f"it is a WebP of more than {MAX_WEBP_PIXELS:,} pixels: send it as a PNG or JPEG")
        yield image


@contextmanager
def _blaming_the_image() -> Iterator[None]:
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImageError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise BadImageError("it is no PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except Exception:  # Pillow's readers raise many classes.
        raise BadImageError("it is cut short or damaged") from None


def _check_size(size: Size) -> None:
    if size.area > MAX_IMAGE_PIXELS or max(size) > MAX_IMAGE_SIDE_PIXELS:
        raise BadImageError(_TOO_MANY_PIXELS)
    if not size.area:
        raise BadImageError("it has no pixels")


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn = None
    with suppress(Exception):  # Viewers show an image whose EXIF is damaged, too.
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode != "RGB" or image.has_transparency_data:
        image = _flattened(image)
    return image if turn is None else image.transpose(turn)


def _flattened(image: Image.Image) -> Image.Image:
    """In RGB, on white. It goes strip by strip, since each of the steps makes a copy."""
    flat = Image.new("RGB", image.size)
    strip_height = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if strip.mode.startswith("I;16"):
            strip = _as_8_bit_grey(strip)
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        flat.paste(strip.convert("RGB"), (0, top))
    return flat


def _as_8_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which would make nearly all of it white."""
    levels = np.asarray(image)
    grey = (levels >> 8).astype(np.uint8)
    grey[levels == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _on_canvas(image: Image.Image, config: VisionConfig) -> tuple[Grid, Image.Image]:
    """At the top left, with black to its right and below."""
    size = Size(*image.size)
    grid = grid_for(size, config)
    canvas = Image.new("RGB", canvas_size(grid, config))
    canvas.paste(image.resize(content_size(size, Size(*canvas.size), config), Image.Resampling.BICUBIC))
    return grid, canvas
