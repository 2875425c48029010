"""What every actor needs from its surroundings."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from ray.serve.handle import DeploymentHandle

from glm_ray.log import logger


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that inherited a request's context would be cancelled with that request."""
    return asyncio.create_task(work, context=contextvars.Context())


async def keep_connected(
    admission: DeploymentHandle, is_connected: Callable[[], bool], connect: Callable[[str], None]
) -> None:
    """Ask Serve where Admission listens: at the start, and again whenever Admission has been replaced."""
    while True:
        if not is_connected():
            try:
                connect(await admission.address.remote())
            except Exception as error:  # Serve may still route to the replica that died
                logger.info("Waiting for Admission: %s", type(error).__name__)
        await asyncio.sleep(0.25)
