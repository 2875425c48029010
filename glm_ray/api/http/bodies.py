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

_TRUSTED_TIMES = 64  # a stated length counts up to so many times what has come

Result = TypeVar("Result")


@dataclass
class Upload:
    """Queued work refers to this and not to the bytes, so that they are freed as soon as their client has gone."""

    content: bytes = b""
    bytes_in_flight: int = 0


class Bodies:
    """Serve's proxy reads a body whether or not the ingress does, until it is answered. So no body waits for room."""

    def __init__(self) -> None:
        self._bytes_in_flight = 0

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            self._free(upload)

    async def read(self, request: Request, upload: Upload) -> None:
        """Headers alone take no room. A body under way takes all of its own, so that others are refused early."""
        stated = request.headers.get("content-length", "")
        stated_bytes = int(stated) if stated.isdecimal() else 0
        self._check_room(upload, stated_bytes)
        parts, size_bytes, clock = list[bytes](), 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout_at(due_s := clock() + limits.MAX_BODY_LAG_S) as deadline:
                async for part in request.stream():
                    size_bytes += len(part)
                    if upload.bytes_in_flight < max(stated_bytes, size_bytes):
                        self._check_room(upload, max(stated_bytes, size_bytes))
                    parts.append(part)
                    taken_bytes = max(size_bytes, min(stated_bytes, _TRUSTED_TIMES * size_bytes))
                    self._bytes_in_flight += taken_bytes - upload.bytes_in_flight
                    upload.bytes_in_flight = taken_bytes
                    # A quick start earns no right to stall later.
                    due_s = min(due_s + len(part) / limits.SLOWEST_BODY_BYTES_PER_S, clock() + limits.MAX_BODY_LAG_S)
                    deadline.reschedule(due_s)
            upload.content = b"".join(parts)
        except TimeoutError:
            pace = f"{limits.MAX_BODY_LAG_S:g} s behind a pace of {limits.SLOWEST_BODY_BYTES_PER_S // 2**10} KiB/s"
            message = f"The request's body came too slowly: after {size_bytes} bytes, it was {pace}."
            raise RequestError(message, 408, cause="body_timeout") from None
        finally:
            parts.clear()  # an error's traceback keeps this frame until it has been answered

    def finish_with(self, upload: Upload) -> None:
        """A huge body goes on counting, since its reply may keep all that was parsed from it."""
        upload.content = b""
        if upload.bytes_in_flight < limits.HUGE_BODY_BYTES:
            self._free(upload)

    def _free(self, upload: Upload) -> None:
        self._bytes_in_flight -= upload.bytes_in_flight
        upload.content, upload.bytes_in_flight = b"", 0

    def _check_room(self, upload: Upload, size_bytes: int) -> None:
        if size_bytes > limits.MAX_BODY_BYTES:
            raise RequestError(f"The request's body is larger than {limits.MAX_BODY_BYTES // 2**20} MiB.", 413)
        others_bytes = self._bytes_in_flight - upload.bytes_in_flight
        if others_bytes + limits.ROOM_PER_BODY_BYTE * size_bytes > limits.MAX_BYTES_IN_FLIGHT:
            held = f"This ingress holds {others_bytes // 2**20} MiB of other requests' bodies"
            raise RequestError(f"{held}, and has no room for one of this size now.", 429, cause="ingress_full")


async def while_connected(receive: Receive, answer: Coroutine[Any, Any, Result]) -> Result:
    """Once the body has been read. If the client leaves, `answer` is cancelled, and with it any work that it queued."""
    answering = asyncio.ensure_future(answer)
    disconnect = asyncio.ensure_future(receive())  # all that can come after the body
    try:
        await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        disconnect.cancel()
        del answering  # its error refers to this frame, and the cycle would keep all that the request had built
