"""What every actor needs from its surroundings."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any

from ray.experimental import internal_kv
from ray.serve.handle import DeploymentHandle

from glm_ray.ipc.transport import new_secret
from glm_ray.log import logger

_NAMESPACE = "glm-ray"


def store(key: str, value: bytes, overwrite: bool = True) -> None:
    """Ray's head keeps it, so it outlives every actor."""
    internal_kv._internal_kv_put(key, value, overwrite, namespace=_NAMESPACE)


def stored(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def first_stored(key: str, value: bytes) -> bytes:
    """What the first caller offered for `key`."""
    store(key, value, overwrite=False)
    return stored(key) or value


def link_secret() -> bytes:
    """The key of the links between processes. Only those who may use the Ray cluster can read it."""
    return first_stored("link secret", new_secret())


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
