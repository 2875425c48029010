"""A replica's ranks as Ray actors, which are called shards."""

import asyncio
import os
from collections.abc import Awaitable, Iterable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from glm_ray.actors.host import Host, ShardHost
from glm_ray.actors.placement import bundle_of, gpu_share
from glm_ray.actors.runtime import link_secret
from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.replica.executor import RankDiedError, RankError, by_stage, call_here, for_stage, one_line
from glm_ray.replica.rank import Rank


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
    """Starts the shards in the placement group of the actor that makes it, on that actor's event loop."""

    def __init__(self, settings: Settings, role: Role, rank_class: type[Rank]) -> None:
        self._settings, self._layout = settings, ParallelLayout.from_settings(settings)
        group: Any = ray.util.get_current_placement_group()
        self._group = group
        self._lost_host = asyncio.Future[str]()
        self._endpoint: AsyncEndpoint | None = None  # the hosts on other nodes each keep a link to it
        self._node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self._hosts = [self._new_host(stage) for stage in range(settings.pipeline_parallel_size)]
        # Peer-to-peer copies need to see the other GPUs, so Ray must not hide them.
        environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if settings.device == "cuda" else {}
        actor_class: Any = ray.remote(Shard)
        self._shards = [
            actor_class.options(
                num_cpus=0,
                num_gpus=gpu_share(settings),
                max_concurrency=2,  # one long call, and the brief ones beside it
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_of(settings, rank)),
                runtime_env={"env_vars": environment} if environment else None,
            ).remote(rank_class, settings, role, rank)
            for rank in range(settings.num_ranks)
        ]

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        results = await self._gather(
            self._call(shard, self._layout.stage_of(rank), method, arguments) for rank, shard in enumerate(self._shards)
        )
        if method == "open":
            await self.call_hosts("adopt", by_stage(self._settings, [opened.pid for opened in results]))
        return results

    async def call_hosts(self, method: str, *arguments: Any) -> list[Any]:
        return await self._gather(self._call(host, stage, method, arguments) for stage, host in enumerate(self._hosts))

    def stop(self) -> None:
        if self._endpoint:
            self._endpoint.close()
            self._endpoint = None
        for host in self._hosts:
            if isinstance(host, ShardHost):
                host.close()
        for shard in self._shards:
            ray.kill(shard)

    def _bundle_of_stage(self, stage: int) -> int:
        return bundle_of(self._settings, self._layout.ranks_of(stage)[0])

    def _new_host(self, stage: int) -> Any:
        bundle = self._bundle_of_stage(stage)
        if self._node_ids[bundle] == ray.get_runtime_context().get_node_id():
            return ShardHost(self._settings)
        self._endpoint = self._endpoint or AsyncEndpoint(ray.util.get_node_ip_address(), link_secret(), self._handle)
        actor_class: Any = ray.remote(Host)
        return actor_class.options(
            num_cpus=0,
            max_concurrency=4,  # a download, its progress and the meter
            enable_task_events=False,  # the meter is read twenty times a second
            lifetime="detached",  # or Ray would kill it with the replica, before it has cleaned up
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
        ).remote(self._settings, self._endpoint.address)

    def _handle(self, sender: str, message: Message) -> None:
        if isinstance(message, PeerLost) and not self._lost_host.done():
            self._lost_host.set_result(sender.removeprefix("tcp://").rpartition(":")[0])

    async def _gather(self, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        """A link tells of a lost host long before Ray does, and Ray never tells of a frozen actor."""
        results = asyncio.gather(*calls)
        results.add_done_callback(lambda done: done.exception())  # or asyncio logs one that nobody waited for
        endings: list[asyncio.Future[Any]] = [results, self._lost_host]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not results.done():
            raise RankDiedError(f"The host {self._lost_host.result()} no longer answers.")
        return results.result()

    async def _call(self, target: Any, stage: int, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            call = call_here if isinstance(target, ShardHost) else _call_actor
            return await call(target, method, for_stage(arguments, stage))
        except DeploymentError as error:
            if len(self._hosts) == 1:
                raise
            raise DeploymentError(f"Stage {stage}, on {self._address_of(stage)}: {error}") from None

    def _address_of(self, stage: int) -> str:
        node_id = self._node_ids[self._bundle_of_stage(stage)]
        return next((node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id), node_id)


async def _call_actor(actor: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return await actor.call.remote(method, *arguments)
    except RayTaskError as error:
        if isinstance(error.cause, DeploymentError):
            raise error.cause from None
        raise RankError(one_line(error.cause), str(error)) from error
    except RayError as error:
        # Ray puts the actor's ids before the cause of its death.
        raise RankDiedError(str(error).strip().rpartition("\n")[2], str(error)) from None
