"""A stage's host under Ray: in the replica's own process if that is on the same node, and otherwise in an actor."""

from contextlib import suppress
from typing import Any

import psutil
import ray

from glm_ray.actors.runtime import link_secret
from glm_ray.config.settings import Settings
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.transport import Endpoint
from glm_ray.replica.hosts.stage_host import StageHost
from glm_ray.replica.threads import in_daemon_thread


class ShardHost(StageHost):
    """It also kills the stage's shards. Ray's own way needs a process to run, and a frozen one holds its GPU."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, ray.util.get_node_ip_address())
        self._shards: list[psutil.Process] = []  # which notice if their id has gone to another process

    def adopt(self, pids: list[int]) -> None:
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                self._shards.append(psutil.Process(pid))

    def close(self) -> None:
        for shard in self._shards:
            with suppress(psutil.NoSuchProcess):
                shard.kill()
        super().close()


class Host:
    """The actor. It lasts as long as its link to the replica, and so cleans up however the replica ends."""

    def __init__(self, settings: Settings, replica_address: str) -> None:
        self._host = ShardHost(settings)
        in_daemon_thread(self._end_with_replica, replica_address, ray.get_runtime_context().current_actor)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(*arguments)

    def _end_with_replica(self, replica_address: str, this_actor: Any) -> None:
        try:
            endpoint = Endpoint(ray.util.get_node_ip_address(), link_secret())
            endpoint.send(replica_address, Hello())
            endpoint.flush()
            while not any(isinstance(message, PeerLost) for _, message in endpoint.receive()):
                pass
            self._host.close()
        finally:
            ray.kill(this_actor)
