"""One rollout at a time in a cluster, since each rewrites Serve's one config.

The lock is a named actor that the command owns. Ray ends an actor with its owner, however that dies, on any host.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glm_ray.errors import CommandError

_ACTOR_NAME: Any = {"name": "rollout-lock", "namespace": "glm-ray"}
_TIMEOUT_S = 30.0


class RolloutLock:
    def __init__(self, holder: str) -> None:
        self._holder = holder

    def holder(self) -> str:
        return self._holder


def _acquire(holder: str) -> Any:
    actor_class: Any = ray.remote(RolloutLock)
    beside_this_process = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    options = _ACTOR_NAME | {"num_cpus": 0, "get_if_exists": True, "scheduling_strategy": beside_this_process}
    lock = actor_class.options(**options).remote(holder)
    if (owner := ray.get(lock.holder.remote(), timeout=_TIMEOUT_S)) != holder:
        raise CommandError(f"Another rollout holds the lock: {owner}. It is freed when that process ends.")
    return lock


@contextmanager
def locked(holder: str) -> Iterator[None]:
    """`holder` must describe this process and no other, since that is how it recognises a lock that it has made."""
    try:
        try:
            lock = _acquire(holder)
        except RayActorError:  # its holder has just ended
            lock = _acquire(holder)
    except (RayActorError, GetTimeoutError) as error:
        raise CommandError(f"Ray could not start the rollout lock: {error}") from None
    try:
        yield
    finally:
        ray.kill(lock)
