"""The images that the vision tower is measured on."""

import base64
import io
import math

import numpy as np
from PIL import Image

from glm_ray.api.images.sizing import Grid, Size, canvas_size
from glm_ray.config.vision import VisionConfig

SCREENSHOT = Size(1920, 1080)
_SQUARE_PIXELS = 8


def largest(config: VisionConfig) -> Size:
    """A canvas of exactly `max_image_tokens`, as near to a square as that allows."""
    tokens = config.max_image_tokens
    rows = max(count for count in range(1, math.isqrt(tokens) + 1) if tokens % count == 0)
    return canvas_size(Grid(rows, tokens // rows), config)


def random_image(size: Size, seed: int) -> Image.Image:
    """Squares of flat colour, so that its file is about as small as a screenshot's."""
    shape = (size.height // _SQUARE_PIXELS, size.width // _SQUARE_PIXELS, 3)
    colours = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
