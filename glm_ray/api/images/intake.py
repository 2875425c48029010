"""Fetches and decodes images, on threads that do nothing else. Their number bounds the memory that this takes."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from yarl import URL

from glm_ray.api.images import fetching
from glm_ray.api.images.cache import Flaw
from glm_ray.api.images.files import ImageFile, RequestImages
from glm_ray.api.images.prompt import UnseenImagesError

_LARGE_PIXELS = 2**23  # just above a 4K screen's

Result = TypeVar("Result")


class _Lane:
    def __init__(self, name: str, num_threads: int) -> None:
        self._executor = ThreadPoolExecutor(num_threads, name)
        self._turns = asyncio.Semaphore(num_threads)

    async def run(self, work: Callable[[], Result]) -> Result:
        async with self._turns:
            return await self.run_next(work)

    async def run_next(self, work: Callable[[], Result]) -> Result:
        """Ahead of all that waits in `run`."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)


class ImageIntake:
    """A request has one job in a lane at a time, so requests take turns, however many images each has."""

    def __init__(self) -> None:
        self._usual_lane, self._large_lane = _Lane("image", 2), _Lane("large-image", 1)

    async def prepare(
        self, images: RequestImages, attempt: Callable[[], Awaitable[Result]], reserve: Callable[[int], None]
    ) -> Result:
        """Calls `attempt` again after it has met new images. `reserve` is told of all bytes that are fetched."""
        while True:
            try:
                return await attempt()
            except UnseenImagesError as unseen:
                shown, room_tokens = unseen.shown, unseen.room_tokens  # The error's traceback holds the parsed body.
            await self.examine(images, shown, room_tokens, reserve)

    async def examine(
        self, images: RequestImages, shown: list[int], room_tokens: int, reserve: Callable[[int], None]
    ) -> None:
        """It decodes nothing if the files' headers show that the prompt is too long."""
        if urls := {index: entry for index in shown if isinstance(entry := images.entries[index], URL)}:
            await self._fetch(images, urls, reserve)
        entries = [images.entries[index] for index in shown]
        files = dict.fromkeys(entry for entry in entries if isinstance(entry, ImageFile))
        for file in files:
            if file.verdict is None:
                await self._usual_lane.run(partial(images.measure, file))
        if sum(map(images.min_tokens, entries)) > room_tokens:
            return
        for file in files:
            if file.verdict is None:
                await self._lane_for(file).run(partial(images.decode, file))

    async def canvas(self, images: RequestImages, digest: bytes) -> bytes:
        """A replica holds memory while it waits for this, so it goes ahead of requests that are not admitted yet."""
        if pixels := images.cached_canvas(digest):
            return pixels
        file = images.files[digest]
        if file.stored_size is None:
            await self._usual_lane.run_next(partial(images.measure, file))
        return await self._lane_for(file).run_next(partial(images.canvas, digest))

    def _lane_for(self, file: ImageFile) -> _Lane:
        assert file.stored_size
        return self._large_lane if file.stored_size.area > _LARGE_PIXELS else self._usual_lane

    async def _fetch(self, images: RequestImages, urls: dict[int, URL], reserve: Callable[[int], None]) -> None:
        try:
            async with fetching.new_session() as session, asyncio.TaskGroup() as group:
                fetches = {url: group.create_task(fetching.fetch(session, url, reserve)) for url in set(urls.values())}
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        entries: dict[URL, ImageFile | Flaw] = {}
        for url, fetch in fetches.items():
            if isinstance(fetched := fetch.result(), Flaw):
                entries[url] = fetched
            else:
                entries[url] = await self._usual_lane.run(partial(images.add_file, fetched))
        images.entries |= {index: entries[url] for index, url in urls.items()}
