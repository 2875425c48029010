"""Runs each rank of a replica in a child process of this host. This module is also the child's program.

The children are started as plain programs. `multiprocessing` would import the user's script again in each of them.
"""

import asyncio
import itertools
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.child_process import child_environment, module_command
from glm_ray.replica.executor import (
    LOOPBACK,
    OneHostExecutor,
    RankDiedError,
    RankError,
    for_stage,
    local_gpu_index,
    one_line,
)
from glm_ray.replica.rank import Rank
from glm_ray.replica.threads import in_daemon_thread

# Defaults, which the user's own environment overrides.
ONE_HOST = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",  # only for NCCL's bootstrap: its data still goes over NVLink or PCIe
    "OMP_WAIT_POLICY": "PASSIVE",  # on shared cores, a spinning thread holds up the rank that it waits for
}


StartProcess = Callable[[Connection], "subprocess.Popen[bytes]"]


def start_python(connection: Connection) -> "subprocess.Popen[bytes]":
    """Starts a process that runs `serve_calls` on this end of a pipe."""
    return subprocess.Popen(
        module_command(__name__, str(connection.fileno())),
        env=ONE_HOST | child_environment(),
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        start_new_session=True,  # Ctrl-C is for the parent, which may want to go on
    )


class ProcessExecutor(OneHostExecutor):
    def __init__(
        self,
        settings: Settings,
        role: Role,
        secret: bytes,
        rank_class: type[Rank] = Rank,
        start_process: StartProcess = start_python,
    ) -> None:
        super().__init__(settings)
        self._layout, self._children = ParallelLayout.from_settings(settings), []
        for rank in range(settings.num_ranks):
            arguments = settings, role, rank, LOOPBACK, secret, local_gpu_index(settings, rank)
            self._children.append(_Child(rank, rank_class, arguments, start_process))

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        calls = [
            child.call(method, for_stage(arguments, self._layout.stage_of(rank)))
            for rank, child in enumerate(self._children)
        ]
        return await asyncio.gather(*map(asyncio.wrap_future, calls))

    def stop(self) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.wait()
        super().stop()


class _Child:
    """The parent's end of one rank."""

    def __init__(self, rank: int, rank_class: type[Rank], arguments: tuple[Any, ...], start: StartProcess) -> None:
        self._rank = rank
        self._connection, childs_end = Pipe()
        with childs_end:
            self.process = start(childs_end)
        self._connection.send((rank_class, arguments))
        self._call_ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()  # so that no call slips in after the pending ones have been failed
        self._death: RankDiedError | None = None
        in_daemon_thread(self._receive_answers)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        future, call_id = Future[Any](), next(self._call_ids)
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._death:
                future.set_exception(self._death)
                return future
            self._pending[call_id] = future
            with suppress(OSError):  # it has just died, and the receiving thread is about to say so
                self._connection.send((call_id, method, arguments))
        return future

    def _receive_answers(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                call_id, result, error = self._connection.recv()
                future = self._pending.pop(call_id)
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
        status = self.process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        with self._lock:
            self._death = RankDiedError(f"The process of rank {self._rank} {ending}.")
            self._connection.close()
        for future in self._pending.values():
            future.set_exception(self._death)


def serve_calls(connection: Connection) -> NoReturn:
    """The child's program. Each call gets a thread, since `Rank.run` never returns."""
    rank_class, arguments = connection.recv()
    rank, sending = rank_class(*arguments), threading.Lock()

    def answer(call_id: int, method: str, arguments: tuple[Any, ...]) -> None:
        result = None
        error: Exception | None = None
        try:
            result = getattr(rank, method)(*arguments)
        except DeploymentError as refusal:
            error = refusal
        except Exception as failure:
            error = RankError(one_line(failure), traceback.format_exc())
        with sending:
            connection.send((call_id, result, error))

    with suppress(EOFError, OSError):
        while True:
            in_daemon_thread(answer, *connection.recv())
    os._exit(0)  # the parent has gone, and the step thread may be waiting in a collective


if __name__ == "__main__":
    serve_calls(Connection(int(sys.argv[1])))
