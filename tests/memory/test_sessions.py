"""The sessions that a plan's sizes hold."""

import pytest
from msgspec.structs import replace

from glm_ray.ipc.admission import Limits
from glm_ray.memory.sessions import count_sessions

POOL = Limits(page_size=64, num_pages=1000, max_model_len=32000, max_prefill_tokens=512, max_num_seqs=64)
HYBRID = {"has_state": True, "host_pages_per_checkpoint": 10}
KV, SLOTS, STATES, HOST = "max_total_tokens", "max_num_seqs", "max_state_checkpoints", "host_cache_gib"


@pytest.mark.parametrize(
    ("context_tokens", "changes", "expected"),
    [
        (6400, {}, (10, 10, KV, KV)),
        (6401, {}, (9, 9, KV, KV)),  # whole pages
        (64, {}, (64, 1000, SLOTS, KV)),
        (32001, {}, (0, 0, None, None)),
        (6400, {"num_host_pages": 500}, (10, 10, KV, KV)),  # the host has what the GPU has too
        (6400, {"num_host_pages": 5000}, (10, 50, KV, HOST)),
        (6400, {"has_prefix_cache": False}, (10, 0, KV, "prefix_cache")),
        (6400, HYBRID | {"num_checkpoints": 8}, (10, 6, KV, STATES)),
        (6400, HYBRID | {"num_checkpoints": 16}, (10, 10, KV, KV)),
        (6400, HYBRID | {"num_checkpoints": 8, "num_host_pages": 5100}, (10, 30, KV, HOST)),  # 100 pages, 7 states each
    ],
)
def test_one_replica(context_tokens, changes, expected):
    assert count_sessions(context_tokens, {"decode": replace(POOL, **changes)}, {"decode": 1}, True) == expected


def test_requests_run_in_decode_and_find_their_prefixes_in_prefill():
    pools = {"prefill": replace(POOL, num_pages=500, num_host_pages=2000), "decode": POOL}
    replicas = {"prefill": 2, "decode": 3}
    assert count_sessions(6400, pools, replicas, with_host_cache=True) == (30, 40, KV, HOST)
    assert count_sessions(6400, pools, replicas, with_host_cache=False) == (30, 10, KV, KV)
    pools["prefill"] = replace(POOL, max_model_len=6000)
    assert count_sessions(6400, pools, replicas, with_host_cache=True) == (0, 0, None, None)
