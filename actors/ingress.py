"""The Ingress deployment."""

import asyncio
import gc
import sys
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glm_ray.actors.capacity import keep_reporting_gpu_shortage
from glm_ray.actors.exposure import http_host, keep_grpc_port_local
from glm_ray.actors.runtime import in_background, keep_connected, link_secret
from glm_ray.api.client import EngineClient
from glm_ray.api.http.cors import with_cors
from glm_ray.api.http.keys import ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.errors import RequestError
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.log import logger
from glm_ray.models.loader.locating import locate

_STATUS_TIMEOUT_S = 10.0
_REPORT_PERIOD_S = 0.1
_SWITCH_INTERVAL_S = 0.0002  # while a thread renders a prompt, the event loop waits this long after each system call


def _with_plain_disconnects(app: ASGIApp) -> ASGIApp:
    """When a client leaves, Serve's `receive` may raise Ray's own error instead of saying so."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def next_message() -> Message:
            try:
                return await receive()
            except RayError:
                return {"type": "http.disconnect"}

        await app(scope, next_message, send)

    return call


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, admission: DeploymentHandle, *pools: DeploymentHandle
    ) -> None:
        """`pools` only puts those deployments into the application: Admission says which replica to use."""
        keep_grpc_port_local()
        self._settings, self._admission = settings, admission
        self._keys = ApiKeys(settings, await asyncio.to_thread(http_host))
        self._model = ServedModel.read(settings, await asyncio.to_thread(locate, settings, weights=False))
        logger.info(
            "API keys are %s, and structured output is %s.",
            "required" if self._keys.are_set else "not set",
            "on" if self._model.vocabulary else "off",
        )
        gc.freeze()  # a full collection stops every stream, and would go through all that has been loaded
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        endpoint = AsyncEndpoint(ray.util.get_node_ip_address(), link_secret(), lambda *sent: client.handle(*sent))
        self._client = client = EngineClient(endpoint.send)
        self._link = in_background(keep_connected(admission, lambda: client.admission is not None, client.connect))
        self._reports = in_background(self._keep_reporting())
        self._gpu_reports = in_background(keep_reporting_gpu_shortage(settings))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._model, self._client, self, self._keys, self._settings.share_cache_between_keys)
        app.add_middleware(_with_plain_disconnects)
        return with_cors(app, self._settings.allowed_origins)

    async def status(self) -> dict[str, Any]:
        shown = self._settings.model_dump(include={"revision", "mode", "device", "dtype", "tensor_parallel_size"})
        return {"model": self._model.name} | shown | await self._ask_admission("status")

    async def metrics(self, model_name: str, shows_keys: bool) -> bytes:
        return await self._ask_admission("metrics", model_name, shows_keys)

    async def _ask_admission(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_S):
                return await getattr(self._admission, method).remote(*arguments)
        except (TimeoutError, RayError):
            raise RequestError("Admission is starting, or being replaced.", 503) from None

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_PERIOD_S)
            self._client.report()
