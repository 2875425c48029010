"""Reads requests' bodies, and keeps the work on large ones off the event loop, so that other streams go on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from glm_ray.api.limits import MOST_BODY_BYTES
from glm_ray.errors import RequestError

_INLINE_BYTES = 8192
_FLAT_BYTES, _FLAT_PARTS = 32768, 64
_HUGE_BYTES = 2**20

Result = TypeVar("Result")


def _is_flat(body: bytes) -> bool:
    """A few long strings or lists are read within the interpreter's 5 ms turn, so a thread would only add delay."""
    return len(body) <= _FLAT_BYTES and sum(map(body.count, b"{[:")) <= _FLAT_PARTS


class Bodies:
    """Each kind of work has its own threads, so that quick requests don't queue behind slow ones."""

    def __init__(self) -> None:
        self._huge = ThreadPoolExecutor(2, "huge")  # tokenising takes 100 times a text's size
        self._with_schemas = ThreadPoolExecutor(8, "schemas")

    async def read(self, request: Request) -> bytes:
        body, stated = bytearray(), request.headers.get("content-length", "")
        size = int(stated) if stated.isdecimal() else 0
        async for part in request.stream():
            body += part
            if max(size, len(body)) > MOST_BODY_BYTES:
                raise RequestError(f"The request's body is larger than {MOST_BODY_BYTES // 2**20} MiB.", 413)
        return bytes(body)

    async def work_on(
        self, body: bytes, work: Callable[[], Result], has_schemas: bool = False, is_light: bool = False
    ) -> Result:
        """Light work takes about as long as parsing the body."""
        if not has_schemas and (len(body) <= _INLINE_BYTES or (is_light and _is_flat(body))):
            return work()
        threads = self._huge if len(body) >= _HUGE_BYTES else self._with_schemas if has_schemas else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
