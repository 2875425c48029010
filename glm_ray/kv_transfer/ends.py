"""Sets up one rank's ends of KV transfers."""

from typing import NamedTuple

from glm_ray.config.settings import Role, Settings
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer.nixl_transport import PageReader, PageServer


class Ends(NamedTuple):
    server: PageServer | None  # if other ranks read from this one
    reader: PageReader | None  # on a decode rank


def open_ends(settings: Settings, role: Role, rank: int, cache: KVCacheTensors, kv_format_id: str, host: str) -> Ends:
    """`settings` are the pool's, with `context_parallel_size` settled. `rank` counts within the whole replica."""
    # Decode ranks read from each other too, where several of them hold the same bytes.
    is_read = role == "prefill" or any(region.placement.num_copies > 1 for region in cache.regions)
    return Ends(
        PageServer(cache, kv_format_id, host) if is_read else None,
        PageReader(cache, kv_format_id, host) if role == "decode" else None,
    )
