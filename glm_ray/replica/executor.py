"""Where a replica's ranks run. `Replica` knows only this interface.

There are three executors: `InProcessExecutor` here, `ProcessExecutor` in `process_executor.py`, and `RayExecutor` in
`actors/shard.py`.
"""

import asyncio
import traceback
from typing import Any, Protocol, TypeVar

from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.replica.hosts.stage_host import StageHost
from glm_ray.replica.rank import Rank
from glm_ray.replica.threads import in_daemon_thread

LOOPBACK = "127.0.0.1"

Value = TypeVar("Value")


class RankError(Exception):
    """A call to a rank raised. The message is one line, and `details` has the traceback."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details or message


class RankDiedError(RankError):
    """A rank's process has ended."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


class ByStage(list[Value]):
    """An argument of which each rank, or host, gets only its own stage's."""


def by_stage(settings: Settings, by_rank: list[Value]) -> ByStage[list[Value]]:
    layout = ParallelLayout.from_settings(settings)
    stages = range(layout.pipeline_parallel_size)
    return ByStage([by_rank[rank] for rank in layout.ranks_of(stage)] for stage in stages)


def for_stage(arguments: tuple[Any, ...], stage: int) -> tuple[Any, ...]:
    return tuple(argument[stage] if isinstance(argument, ByStage) else argument for argument in arguments)


class Executor(Protocol):
    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on all ranks at once, and returns their results in the order of the ranks.

        Calls may overlap. The first failure is raised at once: a DeploymentError as it is, any other as a RankError.
        """

    async def call_hosts(self, method: str, *arguments: Any) -> list[Any]:
        """The same for a method of `StageHost`, on each stage's host and in the order of the stages."""

    def stop(self) -> None:
        """Ends every rank, whatever it is doing, and closes the hosts."""


async def call_here(target: object, method: str, arguments: tuple[Any, ...]) -> Any:
    """On a thread of this process, with the errors of `Executor.call`."""
    try:
        return await asyncio.wrap_future(in_daemon_thread(getattr(target, method), *arguments))
    except DeploymentError:
        raise
    except Exception as error:
        raise RankError(one_line(error), "".join(traceback.format_exception(error))) from error


def local_gpu_index(settings: Settings, rank: int) -> int | None:
    """Without Ray to place them, ranks take the visible GPUs in order."""
    return rank // settings.shards_per_gpu if settings.device == "cuda" else None


class OneHostExecutor:
    """What the executors without Ray share: every stage is on this host."""

    def __init__(self, settings: Settings) -> None:
        self._hosts = [StageHost(settings, LOOPBACK) for _ in range(settings.pipeline_parallel_size)]

    async def call_hosts(self, method: str, *arguments: Any) -> list[Any]:
        calls = (call_here(host, method, for_stage(arguments, stage)) for stage, host in enumerate(self._hosts))
        return await asyncio.gather(*calls)

    def stop(self) -> None:
        for host in self._hosts:
            host.close()


class InProcessExecutor(OneHostExecutor):
    """One rank, on threads of this process. There can't be more, since a process is one member of a collective."""

    def __init__(self, settings: Settings, role: Role, secret: bytes, rank_class: type[Rank] = Rank) -> None:
        if settings.num_ranks != 1:
            raise ValueError("one process holds one rank: use ProcessExecutor, or set the parallel sizes to 1")
        super().__init__(settings)
        self.rank = rank_class(settings, role, 0, LOOPBACK, secret, local_gpu_index(settings, 0))

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        return [await call_here(self.rank, method, for_stage(arguments, 0))]

    def stop(self) -> None:
        self.rank.stop()
        super().stop()
