"""Where a replica's ranks run. `Replica` knows only this interface.

There are three executors: `InProcessExecutor` here, `ProcessExecutor` in `process_executor.py`, and `RayExecutor` in
`actors/shard.py`.
"""

import asyncio
import traceback
from typing import Any, Protocol

from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.replica.rank import Rank
from glm_ray.replica.threads import in_daemon_thread

LOOPBACK = "127.0.0.1"


class RankError(Exception):
    """A call to a rank raised. The message is one line, and `details` has the traceback."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details or message


class RankDiedError(RankError):
    """A rank's process has ended."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


class Executor(Protocol):
    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on all ranks at once, and returns their results in the order of the ranks.

        Calls may overlap. The first failure is raised at once: a DeploymentError as it is, any other as a RankError.
        """

    def stop(self) -> None:
        """Ends every rank, whatever it is doing."""


def local_gpu_index(settings: Settings, rank: int) -> int | None:
    """Without Ray to place them, ranks take the visible GPUs in order."""
    return rank // settings.shards_per_gpu if settings.device == "cuda" else None


class InProcessExecutor:
    """One rank, on threads of this process. There can't be more, since a process is one member of a collective."""

    def __init__(self, settings: Settings, role: Role, secret: bytes, rank_class: type[Rank] = Rank) -> None:
        if settings.num_ranks != 1:
            raise ValueError("one process holds one rank: use ProcessExecutor, or set the parallel sizes to 1")
        self.rank = rank_class(settings, role, 0, LOOPBACK, secret, local_gpu_index(settings, 0))

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        try:
            return [await asyncio.wrap_future(in_daemon_thread(getattr(self.rank, method), *arguments))]
        except DeploymentError:
            raise
        except Exception as error:
            raise RankError(one_line(error), "".join(traceback.format_exception(error))) from error

    def stop(self) -> None:
        self.rank.stop()
