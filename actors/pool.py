"""The Prefill and Decode deployments: a `Replica` whose ranks are Ray actors, and which Serve replaces if it fails."""

import os
import time
from typing import NoReturn

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from glm_ray.actors.autoscaling import DEMAND
from glm_ray.actors.exposure import keep_grpc_port_local
from glm_ray.actors.runtime import first_stored, in_background, keep_connected, link_secret
from glm_ray.actors.shard import RayExecutor
from glm_ray.config.settings import Role, Settings
from glm_ray.log import logger
from glm_ray.replica.executor import RankError
from glm_ray.replica.rank import Rank
from glm_ray.replica.replica import LAST_WORDS_S, Replica


class PoolReplica:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, role: Role, admission: DeploymentHandle, rank_class: type[Rank], build_id: str
    ) -> None:
        keep_grpc_port_local()
        self._admission = admission
        self._replica = replica = Replica(
            f"{role}-{serve.get_replica_context().replica_id.unique_id}",
            settings,
            role,
            RayExecutor(settings, role, rank_class),
            ray.util.get_node_ip_address(),
            link_secret(),
            on_failure=self._exit,
        )
        self._link = in_background(keep_connected(admission, lambda: replica.admission is not None, replica.register))
        try:
            await replica.start(lambda fact, value: first_stored(f"{fact} of {build_id}", value.encode()).decode())
        except BaseException:
            self._link.cancel()
            raise

    async def __del__(self) -> None:
        await self._replica.drain()
        self._link.cancel()
        self._replica.stop()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve can't see the pools' load, since requests don't pass through it."""
        return {DEMAND: await self._admission.demand.remote(self._replica.role)}

    def _exit(self, error: RankError) -> NoReturn:
        logger.error(
            "%s: a shard failed, so the replica exits and Serve starts another. %s", self._replica.id, error.details
        )
        time.sleep(LAST_WORDS_S)  # ZeroMQ's own thread is still telling Admission why
        os._exit(1)
