"""Divides a cell's requests between processes, since one can't read as many events as a fast server sends.

Each child runs this module, with a line of JSON for each request on its input and for each reply on its output. They
all time by the host's one monotonic clock.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from subprocess import PIPE
from typing import Any, Protocol

import msgspec

from glm_ray.errors import CommandError
from glm_ray.integers import cdiv
from glm_ray.tools.bench.server import Server, Streamed
from glm_ray.tools.children import start_module

_STREAMS_PER_PROCESS = 256
_MARK = b"reply: "
_LONGEST_LINE_BYTES = 2**30


class Sender(Protocol):
    @property
    def busy_s(self) -> float:
        """Its processor time, at least up to its last reply."""

    async def stream(
        self, model: str, prompt: list[int], output_tokens: int, with_token_ids: bool = False
    ) -> Streamed: ...


class _Job(msgspec.Struct):
    number: int
    model: str
    prompt: list[int]
    output_tokens: int
    with_token_ids: bool


class _Reply(msgspec.Struct):
    number: int  # of its job
    busy_s: float
    streamed: Streamed


class _InProcess:
    def __init__(self, server: Server) -> None:
        self.stream = server.stream

    @property
    def busy_s(self) -> float:
        return time.thread_time()


class _Child:
    def __init__(self, server: Server, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.busy_s = 0.0
        self._process, self._input = process, process.stdin
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Streamed]] = {}
        self._reading = asyncio.ensure_future(self._read(process.stdout))
        self._input.write(_line(server.arguments))

    async def stream(self, model: str, prompt: list[int], output_tokens: int, with_token_ids: bool = False) -> Streamed:
        job = _Job(next(self._numbers), model, prompt, output_tokens, with_token_ids)
        reply = self._waiting[job.number] = asyncio.Future[Streamed]()
        if not self._input.is_closing():
            self._input.write(_line(job))
        either: list[asyncio.Future[Any]] = [reply, self._reading]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise CommandError(f"One of the benchmark's own processes ended, with status {await self._process.wait()}.")
        return reply.result()

    async def close(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.gather(self._reading, self._process.wait())

    async def _read(self, output: asyncio.StreamReader) -> None:
        while (line := await output.readline()).endswith(b"\n"):
            if not line.startswith(_MARK):  # printed by a library that the child has imported
                continue
            reply = msgspec.json.decode(line.removeprefix(_MARK), type=_Reply)
            self.busy_s = reply.busy_s
            self._waiting.pop(reply.number).set_result(reply.streamed)


def _line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def processes_for(streams: int) -> int:
    """Half of the cores are left to the server, which may be on this host."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cdiv(streams, _STREAMS_PER_PROCESS), cores // 2))


def share_between(asked_processes: int | None, streams: int) -> int:
    """How many processes a cell gets."""
    return min(asked_processes or processes_for(streams), streams)


@asynccontextmanager
async def open_senders(server: Server, processes: int) -> AsyncIterator[list[Sender]]:
    if processes == 1:
        yield [_InProcess(server)]
        return
    async with AsyncExitStack() as stack:
        children: list[Sender] = []
        for _ in range(processes):
            process = await start_module(__name__, stdin=PIPE, stdout=PIPE, limit=_LONGEST_LINE_BYTES)
            children.append(child := _Child(server, process))
            stack.push_async_callback(child.close)
        yield children


async def _serve_parent() -> None:
    """Runs jobs until its input ends, which it also does if the parent is killed."""
    lines, tasks = asyncio.StreamReader(_LONGEST_LINE_BYTES), set[asyncio.Task[None]]()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    async with Server(*msgspec.json.decode(await lines.readline())) as server, asyncio.TaskGroup() as group:

        async def send(job: _Job) -> None:
            streamed = await server.stream(job.model, job.prompt, job.output_tokens, job.with_token_ids)
            try:
                sys.stdout.buffer.write(b"\n" + _MARK + _line(_Reply(job.number, time.thread_time(), streamed)))
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                os._exit(1)  # the parent is gone, and an orderly exit would flush again

        async for line in lines:
            tasks.add(task := group.create_task(send(msgspec.json.decode(line, type=_Job))))
            task.add_done_callback(tasks.discard)
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    asyncio.run(_serve_parent())
