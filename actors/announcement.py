"""Logs when and where an application is ready. `serve run` itself knows only that its processes have started."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.context import _get_global_client

from glm_ray.actors.http_root import http_root
from glm_ray.admission.controller import StartUp
from glm_ray.log import logger

_POLL_S = 0.5


async def announce_when_ready(name: str, start_up: Callable[[], StartUp]) -> None:
    """Once, when every pool has a replica and Serve has the application's route."""
    started_s = time.monotonic()
    while True:
        await asyncio.sleep(_POLL_S)
        if not (start_up().is_ready and start_up().num_ingresses):
            continue
        with suppress(RayError):  # Serve's controller is restarting
            details = await asyncio.to_thread(_serve_details)
            if details["applications"].get(name, {}).get("status") == "RUNNING":
                logger.info(
                    "%s takes requests %s, after %.0f s.", name, _where(details, name), time.monotonic() - started_s
                )
                return


def _serve_details() -> dict[str, Any]:
    client = _get_global_client()
    assert client
    return client.get_serve_details()


def _where(details: dict[str, Any], name: str) -> str:
    options, route = details["http_options"], details["applications"][name]["route_prefix"]
    if route is None or details["proxy_location"] == "Disabled":
        return "on no HTTP route"
    root = http_root(options, details["controller_info"]["node_ip"])
    return f"at {root}{(options.get('root_path', '') + route).rstrip('/')}/v1"
