"""The command's end of a child: its events, and the end of every process that it has started."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO

import msgspec
import psutil

from glm_ray.cli.serve.events import Event, Failed, Finished
from glm_ray.errors import CommandError
from glm_ray.tools.children import start_module

_LONGEST_EVENT_BYTES = 2**24
_EXIT_TIMEOUT_S = 60.0  # a killed process first gives back its GPU's memory


class ChildDiedError(CommandError):
    """It ended without naming a cause, so only the log can say why."""


class Child:
    """It has a session of its own, so a terminal's Ctrl-C reaches neither it nor Ray's processes."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout

    def send(self, job: msgspec.Struct) -> None:
        self._stdin.write(msgspec.json.encode(job) + b"\n")

    def ask_to_stop(self) -> None:
        """The same happens if this process is killed."""
        self._stdin.close()

    async def events(self) -> AsyncIterator[Event]:
        """Until its work is done. Raises CommandError if that fails."""
        async for line in self._stdout:
            event = msgspec.json.decode(line, type=Event)
            if isinstance(event, Finished):
                return
            if isinstance(event, Failed):
                raise CommandError(event.cause)
            yield event
        self._stdin.close()  # asyncio also waits for the pipes, and the child's own children share this one
        raise ChildDiedError(f"Its child process ended with status {await self._process.wait()}.")


@asynccontextmanager
async def running(module: str, job: msgspec.Struct, variables: dict[str, str], log: IO[bytes]) -> AsyncIterator[Child]:
    """However this is left, none of the child's processes remains."""
    pipe = asyncio.subprocess.PIPE
    process = await start_module(
        module, variables=variables, stdin=pipe, stdout=pipe, stderr=log, limit=_LONGEST_EVENT_BYTES
    )
    try:
        child = Child(process)
        child.send(job)
        yield child
    finally:
        _kill_session(process.pid)
        await process.wait()


def _kill_session(session_id: int) -> None:
    """Ray's workers have process groups of their own, and may outlive their parents, but they stay in the session."""
    deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
    killed: set[psutil.Process] = set()
    while time.monotonic() < deadline_s:
        killed = set(filter(_is_alive, killed | _processes_of(session_id)))
        if not killed:
            return
        for process in killed:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _processes_of(session_id: int) -> set[psutil.Process]:
    """With those of its leader's descendants that have left the session."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session_id:
                found.add(process)
                if process.pid == session_id:
                    found.update(process.children(recursive=True))
    return found


def _is_alive(process: psutil.Process) -> bool:
    """A process shows as a zombie as soon as its main thread has ended, while others may still hold its sockets."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
