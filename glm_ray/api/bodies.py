"""Reads requests' bodies, and keeps the work on large ones off the event loop, so that other streams go on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from glm_ray.api.limits import MOST_BODY_BYTES
from glm_ray.errors import RequestError

_INLINE_TEXT_BYTES = 8192
# Only the tokenizer lets go of the interpreter. Other work of this size takes under its 5 ms turn, so a thread would
# add two wake-ups and spare the loop nothing.
_INLINE_BYTES = 32768
_HUGE_BYTES = 2**20

Result = TypeVar("Result")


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
        self, body: bytes, work: Callable[[], Result], has_schemas: bool = False, tokenises: bool = True
    ) -> Result:
        if len(body) <= (_INLINE_TEXT_BYTES if tokenises else _INLINE_BYTES) and not has_schemas:
            return work()
        threads = self._huge if len(body) >= _HUGE_BYTES else self._with_schemas if has_schemas else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
