"""A replica's ranks as Ray actors, which are called shards."""

import asyncio
import os
import signal
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from glm_ray.actors.runtime import link_secret
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.replica.executor import RankDiedError, RankError, one_line
from glm_ray.replica.rank import Rank

_CPU_SHARE = 0.01  # a bundle can't be empty, and ten actors must fit on two cores


def bundles(settings: Settings) -> list[dict[str, float]]:
    """A replica's placement group: its own actor, then each shard."""
    gpu = {"GPU": _gpu_share(settings)} if settings.device == "cuda" else {}
    return [{"CPU": _CPU_SHARE}] + [{"CPU": _CPU_SHARE} | gpu] * settings.tensor_parallel_size


def _gpu_share(settings: Settings) -> float:
    """Rounded down to Ray's resolution."""
    return 10_000 // settings.shards_per_gpu / 10_000 if settings.device == "cuda" else 0


def gpu_index(assigned: int | str, visible_devices: str | None) -> int:
    """Ray names a GPU as CUDA_VISIBLE_DEVICES does, and CUDA by its place in that list."""
    return visible_devices.split(",").index(str(assigned)) if visible_devices else int(assigned)


class Shard:
    def __init__(self, rank_class: type[Rank], settings: Settings, role: Role, rank: int) -> None:
        index = None
        if settings.device == "cuda":
            index = gpu_index(ray.get_gpu_ids()[0], os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._rank = rank_class(settings, role, rank, ray.util.get_node_ip_address(), link_secret(), index)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)


class RayExecutor:
    """Starts the shards in the placement group of the actor that makes it, and so on that actor's host."""

    def __init__(self, settings: Settings, role: Role, rank_class: type[Rank]) -> None:
        # Peer-to-peer copies need to see the other GPUs, so Ray must not hide them.
        environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if settings.device == "cuda" else {}
        actor_class: Any = ray.remote(Shard)
        group: Any = ray.util.get_current_placement_group()
        self._pids: list[int] = []
        self._shards = [
            actor_class.options(
                num_cpus=0,
                num_gpus=_gpu_share(settings),
                max_concurrency=2,  # one long call, and the brief ones beside it
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank + 1),
                runtime_env={"env_vars": environment} if environment else None,
            ).remote(rank_class, settings, role, rank)
            for rank in range(settings.tensor_parallel_size)
        ]

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        try:
            results = await asyncio.gather(*(shard.call.remote(method, *arguments) for shard in self._shards))
        except RayTaskError as error:
            if isinstance(error.cause, DeploymentError):
                raise error.cause from None
            raise RankError(one_line(error.cause), str(error)) from error
        except RayError as error:
            # Ray puts the actor's ids before the cause of its death.
            raise RankDiedError(str(error).strip().rpartition("\n")[2], str(error)) from None
        if method == "open":
            self._pids = [opened.pid for opened in results]
        return results

    def stop(self) -> None:
        for pid in self._pids:  # Ray's own way needs a process to run, and a frozen one holds its GPU's memory
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for shard in self._shards:
            ray.kill(shard)
