"""A replica's placement group: what it asks Ray for, and which bundle each shard is in."""

from math import floor
from typing import Any

from glm_ray.config.hardware import ACCELERATOR_PREFIX, stage_gpus
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError

_CPU_SHARE = 0.01  # a bundle can't be empty, and ten actors must fit on two cores
_ACCELERATOR_SHARE = 0.001  # a node has 1 of that resource, however many GPUs it has
_RESOLUTION = 10_000  # of Ray's resources


def bundles(pool: Settings) -> list[dict[str, float]]:
    """Ray keeps a bundle on one host, so each of several stages is one. Serve puts the replica's actor in the first.

    A single stage has a bundle for each shard instead, which lets replicas divide GPUs between them more finely.
    """
    if pool.pipeline_parallel_size == 1:
        return [{"CPU": _CPU_SHARE}] + [_bundle(pool, gpu_share(pool))] * pool.tensor_parallel_size
    return [_bundle(pool, floor(stage_gpus(pool) * _RESOLUTION) / _RESOLUTION)] * pool.pipeline_parallel_size


def bundle_of(pool: Settings, rank: int) -> int:
    """Rank 0 is on the host of the replica's actor."""
    return rank + 1 if pool.pipeline_parallel_size == 1 else rank // pool.tensor_parallel_size


def strategy(pool: Settings) -> str:
    return "STRICT_PACK" if pool.pipeline_parallel_size == 1 else "PACK"


def check_strategy(pool: Settings, role: Role, deployment: dict[str, Any]) -> None:
    """`deployment` is the pool's entry in a Serve config, which may override the strategy."""
    given = deployment.get("placement_group_strategy")
    if pool.pipeline_parallel_size == 1 and given not in (None, strategy(pool)):
        raise DeploymentError(
            f"{role.capitalize()} has placement_group_strategy: {given}, but the shards of its one stage must share "
            "a host. Remove that key, or raise pipeline_parallel_size."
        )


def gpu_share(pool: Settings) -> float:
    """A shard's."""
    return _RESOLUTION // pool.shards_per_gpu / _RESOLUTION if pool.device == "cuda" else 0


def _bundle(pool: Settings, gpus: float) -> dict[str, float]:
    if pool.device != "cuda":
        return {"CPU": _CPU_SHARE}
    kind = {ACCELERATOR_PREFIX + pool.accelerator_type: _ACCELERATOR_SHARE} if pool.accelerator_type else {}
    return {"CPU": _CPU_SHARE, "GPU": gpus} | kind
