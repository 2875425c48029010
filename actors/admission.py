"""The Admission deployment."""

import asyncio
import time
from typing import Any

import ray
from ray import serve

from glm_ray.actors.exposure import keep_grpc_port_local
from glm_ray.actors.runtime import in_background, link_secret, store, stored
from glm_ray.admission.controller import Controller, StartUp
from glm_ray.admission.metrics import Metrics
from glm_ray.config.settings import AdmissionSettings, Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.log import logger


class Admission:
    async def __init__(self, settings: Settings, expects_decode: bool) -> None:  # type: ignore[misc]
        if serve.get_replica_context().world_size > 1:
            raise DeploymentError("Admission keeps the one ledger of the deployment: set its num_replicas to 1.")
        keep_grpc_port_local()
        self._endpoint = AsyncEndpoint(
            ray.util.get_node_ip_address(), link_secret(), lambda *sent: self._controller.handle(*sent)
        )
        self._controller: Controller = Controller(settings.roles, self._endpoint.send, time.monotonic, expects_decode)
        self._started_at_s = time.time()
        self._ticks = in_background(self._tick())

    async def reconfigure(self, user_config: Any) -> None:
        """After a bad change Serve keeps the bad values, and gives them to a new Admission too.

        So the last good ones are stored outside this process. With none, the start fails: defaults have no budget.
        """
        key = f"user_config of {serve.get_replica_context().app_name}"
        try:
            settings = AdmissionSettings.parse(user_config)
            store(key, settings.model_dump_json().encode())
        except DeploymentError as error:
            if (previous := stored(key)) is None:
                raise
            settings = AdmissionSettings.model_validate_json(previous)
            logger.error("%s Admission keeps its previous user_config.", error)
        self._controller.settings = settings

    async def address(self) -> str:
        return self._endpoint.address

    async def status(self) -> dict[str, Any]:
        return self._controller.status()

    async def start_up(self) -> StartUp:
        return self._controller.start_up()

    async def drain(self) -> int | None:
        return self._controller.drain()

    async def metrics(self) -> bytes:
        return Metrics(self._controller.counters.counts, self._controller.status(), self._started_at_s).text()

    async def demand(self, role: Role) -> float:
        return self._controller.demand(role)

    async def _tick(self) -> None:
        while True:
            self._controller.tick()
            await asyncio.sleep(0.1)
