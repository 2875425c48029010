"""Admission as a running service without Ray: the controller, its link and its clock."""

import asyncio
import contextvars
import time
from typing import Any

from glm_ray.admission.controller import Controller
from glm_ray.admission.metrics import Metrics
from glm_ray.config.settings import AdmissionSettings, Role
from glm_ray.errors import DeploymentError
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.log import logger

_TICK_PERIOD_S = 0.1


class AdmissionService:
    """It runs on the event loop that creates it."""

    def __init__(self, roles: tuple[Role, ...], host: str, secret: bytes, expects_decode: bool = True) -> None:
        self._endpoint = AsyncEndpoint(host, secret, lambda sender, message: self.controller.handle(sender, message))
        self.controller: Controller = Controller(roles, self._endpoint.send, time.monotonic, expects_decode)
        self.address = self._endpoint.address
        self._started_at_s = time.time()
        # A task that inherited a request's context would be cancelled with that request.
        self._ticks = asyncio.create_task(self._keep_ticking(), context=contextvars.Context())

    def metrics(self, model_name: str, shows_keys: bool) -> bytes:
        counts, status = self.controller.counters.counts, self.controller.status()
        return Metrics(counts, status, self._started_at_s, model_name, shows_keys).text()

    def stop(self) -> None:
        self._ticks.cancel()
        self._endpoint.close()

    async def _keep_ticking(self) -> None:
        while True:
            self.controller.tick()
            await asyncio.sleep(_TICK_PERIOD_S)


def settings_or_last_good(user_config: Any, last_good_json: bytes | None) -> AdmissionSettings:
    """With nothing good to go back to, a bad `user_config` is an error: the defaults have no power budget."""
    try:
        return AdmissionSettings.parse(user_config)
    except DeploymentError as error:
        if last_good_json is None:
            raise
        logger.error("%s Admission keeps its previous user_config.", error)
        return AdmissionSettings.model_validate_json(last_good_json)
