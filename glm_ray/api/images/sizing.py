"""How large an image is on its canvas, and that canvas in tokens. It rounds exactly as transformers' processor does."""

import math
from bisect import bisect_right
from typing import NamedTuple

from glm_ray.config.vision import VisionConfig


class Size(NamedTuple):
    """In pixels."""

    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


class Grid(NamedTuple):
    """A canvas, in tokens."""

    rows: int
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


def grid_for(image: Size, config: VisionConfig) -> Grid:
    def covering(width: int, height: int) -> Grid:
        return Grid(math.ceil(height / config.token_side_pixels), math.ceil(width / config.token_side_pixels))

    def at_height(height: int) -> Grid:
        return covering(max(1, image.width * height // image.height), height)

    grid = covering(*image)
    if grid.num_tokens < config.min_image_tokens:
        scale = math.sqrt(_min_area(config) / image.area)
        grid = covering(math.ceil(image.width * scale), math.ceil(image.height * scale))
    if grid.num_tokens <= config.max_image_tokens:
        return grid
    heights = range(1, image.height + 1)
    tallest = bisect_right(heights, config.max_image_tokens, key=lambda height: at_height(height).num_tokens)
    return at_height(tallest) if tallest else Grid(1, 1)


def canvas_size(grid: Grid, config: VisionConfig) -> Size:
    return Size(grid.columns * config.token_side_pixels, grid.rows * config.token_side_pixels)


def content_size(image: Size, canvas: Size, config: VisionConfig) -> Size:
    """The image keeps its proportions, and only a tiny one is enlarged."""
    scale = min(canvas.width / image.width, canvas.height / image.height)
    if image.area >= _min_area(config):
        scale = min(scale, 1.0)
    return Size(max(1, math.floor(image.width * scale)), max(1, math.floor(image.height * scale)))


def _min_area(config: VisionConfig) -> int:
    return config.min_image_tokens * config.token_side_pixels**2
