"""Sets up one rank's ends of KV transfers."""

from typing import NamedTuple

from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer.nixl_transport import PageReader, PageServer
from glm_ray.kv_transfer.staging import Staging
from glm_ray.memory import sizing


class Ends(NamedTuple):
    server: PageServer  # on a decode rank too, since the ranks of a stage read from each other
    reader: PageReader | None  # on a decode rank


def open_ends(settings: Settings, role: Role, rank: int, cache: KVCacheTensors, kv_format_id: str, host: str) -> Ends:
    """`settings` are the pool's, with `context_parallel_size` settled. `rank` counts within the whole replica."""
    stage = ParallelLayout.from_settings(settings).stage_of(rank)
    staging = Staging(cache.pools, sizing.RESHARD_BYTES) if role == "decode" and settings.has_unlike_pools else None
    return Ends(
        PageServer(cache, kv_format_id, host, stage, staging),
        PageReader(cache, kv_format_id, host, staging) if role == "decode" else None,
    )
