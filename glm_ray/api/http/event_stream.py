"""A response of server-sent events."""

import asyncio

from starlette.types import Send

from glm_ray.api.protocols.reply import Reply

KEEP_ALIVE_S = 5.0
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    """Its headers wait for admission or for the first keep-alive, so that an early refusal still has its status."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._lock = asyncio.Lock()  # Several choices and the keep-alive write to one stream.
        self._is_quiet = True  # since the last check for a keep-alive

    async def begin(self) -> None:
        await self.write(b"")

    async def write(self, events: bytes, is_last: bool = False) -> None:
        if events:
            self._is_quiet = False
        async with self._lock:
            if not self.has_begun:
                self.has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
            if events or is_last:
                await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})

    async def keep_alive(self, reply: Reply) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_quiet:
                await self.write(reply.keep_alive_event())
            self._is_quiet = True
