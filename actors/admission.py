"""The Admission deployment."""

from typing import Any

import ray
from ray import serve

from glm_ray.actors.announcement import announce_when_ready
from glm_ray.actors.exposure import keep_grpc_port_local
from glm_ray.actors.runtime import in_background, link_secret, store, stored
from glm_ray.admission.controller import StartUp
from glm_ray.admission.service import AdmissionService, settings_or_last_good
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError


class Admission:
    async def __init__(self, settings: Settings, expects_decode: bool) -> None:  # type: ignore[misc]
        if serve.get_replica_context().world_size > 1:
            raise DeploymentError("Admission keeps the one ledger of the deployment: set its num_replicas to 1.")
        keep_grpc_port_local()
        self._service = AdmissionService(settings.roles, ray.util.get_node_ip_address(), link_secret(), expects_decode)
        self._controller = self._service.controller
        name = serve.get_replica_context().app_name
        self._announcement = in_background(announce_when_ready(name, self._controller.start_up))

    async def reconfigure(self, user_config: Any) -> None:
        """Serve keeps a bad change, and gives it to a new Admission too. So Ray's head keeps the last good values."""
        key = f"user_config of {serve.get_replica_context().app_name}"
        self._controller.settings = settings_or_last_good(user_config, stored(key))
        store(key, self._controller.settings.model_dump_json().encode())

    async def address(self) -> str:
        return self._service.address

    async def status(self) -> dict[str, Any]:
        return self._controller.status()

    async def start_up(self) -> StartUp:
        return self._controller.start_up()

    async def drain(self) -> int | None:
        return self._controller.drain()

    async def metrics(self, model_name: str, shows_keys: bool) -> bytes:
        return self._service.metrics(model_name, shows_keys)

    async def demand(self, role: Role) -> float:
        return self._controller.demand(role)
