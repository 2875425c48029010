"""Reads requests' bodies, within a deadline and a cap on the bytes that all of them hold."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from glm_ray.api import limits
from glm_ray.errors import RequestError

# A body reserves its Content-Length, but at most this many bytes for each that has arrived. So headers alone take no
# room, and a body that is under way soon has all that it needs, which lets others be refused early.
_MAX_RESERVED_PER_RECEIVED_BYTE = 64

Result = TypeVar("Result")


@dataclass
class Upload:
    """Queued work refers to this and not to the bytes, so that they are freed as soon as their client has gone."""

    content: bytes = b""
    reserved_bytes: int = 0


class Bodies:
    """The bodies in flight at one ingress.

    One for which there is no room is refused, and never waits: Serve's proxy would go on reading it meanwhile.
    """

    def __init__(self) -> None:
        self._reserved_bytes = 0

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            upload.content = b""
            self._reserve(upload, 0)

    async def read(self, request: Request, upload: Upload) -> None:
        content_length = request.headers.get("content-length", "")
        stated_bytes = int(content_length) if content_length.isdecimal() else 0
        self._check_room(upload, stated_bytes)
        parts: list[bytes] = []
        received_bytes = 0
        clock = asyncio.get_running_loop().time
        deadline_s = clock() + limits.MAX_BODY_LAG_S
        try:
            async with asyncio.timeout_at(deadline_s) as timeout:
                async for part in request.stream():
                    received_bytes += len(part)
                    self._reserve_for_received(upload, received_bytes, stated_bytes)
                    parts.append(part)
                    # Each part buys time at the slowest pace, but a quick start earns no right to stall later.
                    deadline_s += len(part) / limits.SLOWEST_BODY_BYTES_PER_S
                    deadline_s = min(deadline_s, clock() + limits.MAX_BODY_LAG_S)
                    timeout.reschedule(deadline_s)
            upload.content = b"".join(parts)
        except TimeoutError:
            pace = f"{limits.MAX_BODY_LAG_S:g} s behind a pace of {limits.SLOWEST_BODY_BYTES_PER_S // 2**10} KiB/s"
            message = f"The request's body came too slowly: after {received_bytes} bytes, it was {pace}."
            raise RequestError(message, 408, cause="body_timeout") from None
        finally:
            parts.clear()  # An error's traceback keeps this frame until the error has been answered.

    def reserve_more(self, upload: Upload, size_bytes: int) -> None:
        """What is fetched for a request counts as part of its body."""
        self._check_room(upload, upload.reserved_bytes + size_bytes)
        self._reserve(upload, upload.reserved_bytes + size_bytes)

    def drop_content(self, upload: Upload, has_images: bool) -> None:
        """Once it is parsed. It keeps its room for its images' files, or if it is huge: its reply may hold it all."""
        upload.content = b""
        if upload.reserved_bytes < limits.HUGE_BODY_BYTES and not has_images:
            self._reserve(upload, 0)

    def _reserve_for_received(self, upload: Upload, received_bytes: int, stated_bytes: int) -> None:
        expected_bytes = max(stated_bytes, received_bytes)
        if upload.reserved_bytes < expected_bytes:
            self._check_room(upload, expected_bytes)
        self._reserve(upload, min(expected_bytes, _MAX_RESERVED_PER_RECEIVED_BYTE * received_bytes))

    def _reserve(self, upload: Upload, size_bytes: int) -> None:
        """In place of what the upload had."""
        self._reserved_bytes += size_bytes - upload.reserved_bytes
        upload.reserved_bytes = size_bytes

    def _check_room(self, upload: Upload, size_bytes: int) -> None:
        if size_bytes > limits.MAX_BODY_BYTES:
            advice = "If it has images, which count whether inline or fetched, leave older ones out"
            raise RequestError(
                f"The request's body is larger than {limits.MAX_BODY_BYTES // 2**20} MiB. {advice}.", 413
            )
        others_bytes = self._reserved_bytes - upload.reserved_bytes
        if others_bytes + limits.ROOM_PER_BODY_BYTE * size_bytes > limits.MAX_BYTES_IN_FLIGHT:
            held = f"This ingress holds {others_bytes // 2**20} MiB of other requests' bodies"
            raise RequestError(f"{held}, and has no room for one of this size now.", 429, cause="ingress_full")


async def while_connected(receive: Receive, answer: Coroutine[Any, Any, Result]) -> Result:
    """Awaits `answer`. If the client leaves first, it is cancelled, and with it any work that it queued.

    The body must have been read, so that a disconnect is all that `receive` can still return.
    """
    answering = asyncio.ensure_future(answer)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        disconnect.cancel()
        del answering  # Its error refers to this frame, and that cycle would keep all that the request had built.
