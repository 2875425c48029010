"""From a file to its canvas, against transformers' processor."""

import random
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin
from transformers.models.glm5_next.image_processing_pil_glm5_next import smart_resize

from glm_ray.api.images import decoding
from glm_ray.api.images.decoding import BadImageError, canvas_file, decode, stored_size
from glm_ray.api.images.sizing import Size, canvas_size, grid_for
from glm_ray.config.vision import VisionConfig
from tests.support.images import image_processor, picture, saved

REAL, SMALL = VisionConfig(), VisionConfig(min_image_tokens=4, max_image_tokens=64)


def pixels_of(file, config=SMALL):
    grid, pixels = decode(file, config)
    width, height = canvas_size(grid, config)
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)


def oracle_pixels(image, config=SMALL):
    found = image_processor(config)([image], do_rescale=False, do_normalize=False, return_tensors="np")
    [(_, rows, columns)] = found["image_grid_thw"] // 2
    patches = found["pixel_values"].reshape(rows, columns, 2, 2, 3, 2, 14, 14)[..., 0, :, :]
    return patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(28 * rows, 28 * columns, 3)


@pytest.mark.parametrize(
    ("size", "canvas", "tokens"),
    [
        ((64, 64), (112, 112), 16),
        ((448, 448), (448, 448), 256),
        ((1024, 768), (1036, 784), 1036),
        ((1920, 1080), (1932, 1092), 2691),
        ((3840, 2160), (3332, 1876), 7973),
        ((2240, 2800), (2240, 2800), 8000),
    ],
)
def test_common_sizes(size, canvas, tokens):
    grid = grid_for(Size(*size), REAL)
    assert (canvas_size(grid, REAL), grid.num_tokens) == (canvas, tokens)


@pytest.mark.parametrize("config", [REAL, SMALL])
def test_canvases_have_transformers_sizes(config):
    choose = random.Random(0)
    sizes = [(width, height) for width in range(1, 120) for height in range(1, 120)]
    sizes += [tuple(int(2 ** choose.uniform(0, 16)) for _ in "wh") for _ in range(20_000)]
    limits = {"min_pixels": config.min_image_tokens, "max_pixels": config.max_image_tokens}
    for width, height in sizes:
        expected = smart_resize(2, height, width, **limits)[::-1]
        assert canvas_size(grid_for(Size(width, height), config), config) == expected, (width, height)


def test_canvases_have_transformers_bits():
    choose = random.Random(0)
    sizes = [(1, 1), (1, 5000), (5000, 1), (3, 3), (56, 56), (55, 57), (224, 224), (225, 224), (9000, 7), (2, 65535)]
    sizes += [tuple(int(2 ** choose.uniform(0, 9.5)) for _ in "wh") for _ in range(100)]
    for config, size in [*((SMALL, size) for size in sizes), *((REAL, size) for size in sizes[:30])]:
        image = picture(*size)
        assert np.array_equal(pixels_of(saved(image, compress_level=0), config), oracle_pixels(image, config)), size


def with_alpha(mode):
    image = picture(90, 70).convert("RGBA")
    image.putalpha(picture(90, 70, seed=1).getchannel(0).point(lambda level: level * 2 % 256))
    return image.convert(mode)


FRAMES = {"save_all": True, "append_images": [picture(90, 70, seed=2)]}


@pytest.mark.parametrize(
    ("image", "form", "options"),
    [
        *((picture(90, 70).convert(mode), "PNG", {}) for mode in ("1", "L", "P")),
        *((with_alpha(mode), "PNG", {}) for mode in ("RGBA", "LA", "P")),
        *((picture(90, 70).convert(mode), "JPEG", {}) for mode in ("RGB", "L", "CMYK")),
        (picture(90, 70), "PNG", {"transparency": picture(90, 70).getpixel((0, 0))}),
        (picture(90, 70).convert("L"), "PNG", {"transparency": picture(90, 70).convert("L").getpixel((0, 0))}),
        (picture(90, 70).quantize(4), "GIF", {"transparency": 1}),
        (picture(90, 70), "JPEG", {"progressive": True}),
        (with_alpha("RGBA"), "WEBP", {}),
        *((picture(90, 70), form, FRAMES) for form in ("PNG", "GIF", "WEBP", "MPO")),
    ],
)
def test_files_as_people_save_them(image, form, options, monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 1000)
    file = saved(image, form, **options)
    assert np.array_equal(pixels_of(file), oracle_pixels(Image.open(BytesIO(file))))


def test_a_png_may_have_megabytes_of_compressed_metadata():
    """As diagram editors and Photoshop write it."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("diagram", "x" * 3 * 2**20, zip=True)
    file = saved(picture(90, 70), pnginfo=metadata, icc_profile=bytes(2 * 2**20))
    assert np.array_equal(pixels_of(file), pixels_of(saved(picture(90, 70))))


def test_16_bit_grey_is_scaled_and_not_clipped():
    levels = np.asarray(picture(56, 56))[..., 0]
    image = Image.fromarray(levels.astype(np.uint16) * 257)
    assert np.array_equal(pixels_of(saved(image))[..., 1], levels)
    transparent = pixels_of(saved(image, transparency=int(levels[0, 0]) * 257))
    assert np.array_equal(transparent[..., 1], np.where(levels == levels[0, 0], 255, levels))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_upright(form):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        file = saved(picture(90, 50), form, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(BytesIO(file)))
        assert expected.size == ((50, 90) if 5 <= orientation <= 8 else (90, 50))
        assert np.array_equal(pixels_of(file), oracle_pixels(expected))


def test_damaged_exif_is_passed_over():
    image = picture(90, 50)
    assert np.array_equal(pixels_of(saved(image, exif=b"Exif\0\0nonsense")), oracle_pixels(image))


@pytest.mark.parametrize("size", [(1, 1), (90, 50), (700, 300), (3, 900)])
def test_the_file_for_a_pillow_image_has_its_canvas(size):
    image = picture(*size).convert("LA")
    assert np.array_equal(pixels_of(canvas_file(image, SMALL)), oracle_pixels(image))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(form):
    file = saved(picture(90, 70), form)
    for length in (0, 3, 20, len(file) // 2, len(file) - 50):
        with pytest.raises(BadImageError, match="damaged"):
            decode(file[:length], SMALL)


@pytest.mark.parametrize("form", ["BMP", "TIFF", "EPS", "ICO"])
def test_other_formats_are_refused(form):
    with pytest.raises(BadImageError, match="no PNG, JPEG, WebP or GIF"):
        stored_size(saved(picture(32, 32), form))


def png_that_claims(width, height):
    file = saved(picture(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (png_that_claims(7212, 7212), "52,000,000 pixels"),
        (png_that_claims(60_000, 60_000), "52,000,000 pixels"),
        (png_that_claims(1, 65_536), "65,535 on a side"),
        (saved(picture(8, 8), "JPEG") + b"\xff\xda" * 1024, "1,024 scans"),
        (saved(Image.new("RGB", (4124, 4124)), "WEBP", lossless=True, method=0), "WebP of more than 17,000,000"),
    ],
    ids=["pixels", "beyond Pillow's own limit", "side", "scans", "WebP"],
)
def test_limits_are_checked_before_decoding(file, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadImageError, match=cause):
        decode(file, REAL)
