"""What images cost an ingress, with no GPU and no Ray: python -m benchmarks.image_turns FOLDER

The folder has GLM-5.3-Flash's config and chat template. Requests go to the real application's `count_tokens`, in this
process, and take the same way as any other up to Admission.
"""

import argparse
import asyncio
import base64
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import httpx
import numpy as np
import psutil
from PIL import Image

from glm_ray.api.client import EngineClient
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings

_FLOOD_REQUESTS = 8
_LARGEST_SIZES = {"PNG": (8320, 6240), "JPEG": (8320, 6240), "WEBP": (4760, 3570)}


@dataclass
class Worst:
    gap_s: float = 0.0
    resident_bytes: int = 0

    async def keep_watching(self) -> None:
        process = psutil.Process()
        while True:
            started_s = time.monotonic()
            await asyncio.sleep(0.005)
            self.gap_s = max(self.gap_s, time.monotonic() - started_s)
            self.resident_bytes = max(self.resident_bytes, process.memory_info().rss)


def _saved(image: Image.Image, form: str, **options: Any) -> bytes:
    file = BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def _screenshot(seed: int) -> bytes:
    """1920 x 1080, with as much noise as makes it half a megabyte."""
    pixels = np.full((1080, 1920, 3), 240, np.uint8)
    pixels[:86] = np.random.default_rng(seed).integers(256, size=(86, 1920, 3))
    return _saved(Image.fromarray(pixels), "PNG")


def _largest(form: str) -> bytes:
    """With all that costs memory: transparency or four inks, and a rotation."""
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("CMYK" if form == "JPEG" else "RGBA", _LARGEST_SIZES[form], (1, 2, 3, 4))
    return _saved(image, form, exif=exif, progressive=True, lossless=True, method=0)


def _body(files: list[bytes], cache_salt: str = "session") -> bytes:
    sources = [{"type": "base64", "data": base64.b64encode(file).decode()} for file in files]
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]} for source in sources]
    return json.dumps({"messages": messages, "cache_salt": cache_salt}).encode()


async def measure(folder: Path, make_largest: Callable[[str], bytes]) -> None:
    model = ServedModel.read(Settings(model="stand-in", load_format="dummy"), folder)
    app = create_app(model, EngineClient(lambda *_: None), Mock())
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://ingress")

    async def post(body: bytes) -> None:
        (await http.post("/v1/messages/count_tokens", content=body)).raise_for_status()

    async def report(name: str, *bodies: bytes) -> None:
        worst, started_s = Worst(), time.monotonic()
        watching = asyncio.ensure_future(worst.keep_watching())
        await asyncio.gather(*map(post, bodies))
        watching.cancel()
        cost = f"{time.monotonic() - started_s:.2f} s | {worst.gap_s:.2f} s | {worst.resident_bytes / 2**20:,.0f} MiB"
        print(f"| {name} | {len(bodies[0]) / 2**20:.1f} MiB | {cost} |", flush=True)

    screenshots = list(map(_screenshot, range(42)))
    await post(_body(screenshots[-1:]))
    print("| Load | Each body | Time | Longest pause of the event loop | Peak memory |\n|---|---|---|---|---|")
    await report("a new 1920 x 1080 screenshot", _body(screenshots[:1]))
    await report("40 screenshots, 39 of them new", _body(screenshots[:40]))
    await report("the same again", _body(screenshots[:40]))
    await report("the same and a new one", _body(screenshots[:41]))
    for form, (width, height) in _LARGEST_SIZES.items():
        file = make_largest(form)
        bodies = [_body([file], cache_salt=str(index)) for index in range(_FLOOD_REQUESTS)]
        await report(f"{_FLOOD_REQUESTS} requests at once, each with a {width} x {height} {form}", *bodies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as painter:  # whose memory doesn't count
        asyncio.run(measure(parser.parse_args().folder, lambda form: painter.submit(_largest, form).result()))
