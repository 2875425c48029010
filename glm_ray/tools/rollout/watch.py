"""Notices within a second that an application has died, or is restarting a replica."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray.serve.schema import ApplicationDetails, DeploymentDetails, ReplicaDetails

from glm_ray.errors import CommandError
from glm_ray.tools.bench.server import Server
from glm_ray.tools.rollout.cluster import Cluster, failure_of

POLL_PERIOD_S = 0.3


def _replicas_up(deployment: DeploymentDetails) -> dict[str, ReplicaDetails]:
    return {replica.replica_id: replica for replica in deployment.replicas if replica.state in ("RUNNING", "UPDATING")}


class Watch:
    def __init__(self, cluster: Cluster, name: str, say: Callable[[str], None]) -> None:
        self._cluster, self._name, self._say = cluster, name, say
        self._seen: dict[str, DeploymentDetails] = {}
        self._progress = ""

    async def during(self, work: Awaitable[None], server: Server) -> None:
        """Ends `work` with a CommandError if the application fails. `server` is where it can be asked why."""
        working = asyncio.ensure_future(work)
        try:
            while True:
                finished, _ = await asyncio.wait([working], timeout=POLL_PERIOD_S)
                await self._check(server)  # even once it has finished: a death explains a failed request best
                if finished:
                    break
            working.result()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)

    async def until_running(self) -> None:
        """Waits until every replica has loaded. /ready would say yes as soon as each pool has one."""
        while (application := await self._application()).status != "RUNNING":
            progress = ", ".join(
                f"{name} {len(_replicas_up(deployment))}/{deployment.target_num_replicas}"
                for name, deployment in application.deployments.items()
            )
            if progress and progress != self._progress:
                self._progress = progress
                self._say(f"Replicas that are up: {progress}")
            await asyncio.sleep(POLL_PERIOD_S)

    async def _application(self) -> ApplicationDetails:
        if not (application := (await asyncio.to_thread(self._cluster.applications)).get(self._name)):
            raise CommandError(f"Something else has deleted {self._name}.")
        return application

    async def _check(self, server: Server) -> None:
        application = await self._application()
        if application.status == "DEPLOY_FAILED":
            raise CommandError(f"{self._name} failed: {failure_of(application)}")
        for name, deployment in application.deployments.items():
            if loss := self._loss(name, deployment):
                if name in ("Prefill", "Decode"):
                    with suppress(CommandError):
                        loss += f" {(await server.json('/status', timeout_s=3))['last_failure'] or ''}"
                raise CommandError(f"{self._name} is restarting: {loss}".strip())
        if application.status == "UNHEALTHY":
            raise CommandError(f"{self._name} is unhealthy: {failure_of(application)}")

    def _loss(self, name: str, now: DeploymentDetails) -> str | None:
        """Names a replica that was up at the last look and no longer is, unless the deployment is scaling down."""
        earlier, self._seen[name] = self._seen.get(name), now
        if earlier is None or len(up := _replicas_up(now)) >= now.target_num_replicas:
            return None
        lost = next((replica for replica_id, replica in _replicas_up(earlier).items() if replica_id not in up), None)
        return f"a replica of {name} (pid {lost.pid} on {lost.node_ip}) has died." if lost else None
