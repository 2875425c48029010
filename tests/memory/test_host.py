"""How much host memory the host cache takes."""

import threading
from types import SimpleNamespace

import pytest

from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.kv_cache.host import shared_memory
from glm_ray.memory import host
from glm_ray.memory.host import HostMemory, read_host_memory
from glm_ray.memory.remedies import check_host_cache
from glm_ray.memory.sizing import GIB, MIB, Footprint, Memory, Scratch, make_plan
from tests.support.client import wait_until

FOOTPRINT = Footprint(78, 2**20, 0, 0, MIB, 0, Scratch(), host_page_bytes=4 * MIB)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, (1000, 700)),
        ("0::/", {"memory.max": "max", "memory.current": 5}, (1000, 700)),
        (
            "0::/",
            {"memory.max": 400, "memory.current": 300, "memory.stat": "anon 9\nactive_file 50\ninactive_file 70"},
            (400, 220),
        ),
        ("0::/pod/own", {"pod/own/memory.max": "max", "pod/memory.high": 500, "pod/memory.current": 100}, (500, 400)),
        ("0::/", {"memory.max": 900, "memory.current": 10}, (900, 700)),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
            {
                "memory/memory.limit_in_bytes": 300,
                "memory/memory.usage_in_bytes": 100,
                "memory/memory.stat": "total_inactive_file 60",
            },
            (300, 260),
        ),
    ],
    ids=["no cgroups", "no limit", "cached files are free", "a parent's limit", "a busy host", "version 1"],
)
def test_the_tightest_of_the_host_and_its_cgroups_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=700))
    assert read_host_memory() == expected


@pytest.mark.parametrize(
    ("values", "expected_gib"),
    [
        ({"tensor_parallel_size": 8}, 600),
        ({"tensor_parallel_size": 2}, 150),
        ({"tensor_parallel_size": 2, "shards_per_gpu": 2}, 75),
        ({"max_total_tokens": 64 * 256}, 32),  # which is many times the pool
        ({"host_cache_gib": 0.5}, 0.5),
        ({"host_cache_gib": "1e-2"}, 2 / 256),
        ({"host_cache_gib": 0}, 0),
        ({"prefix_cache": False}, 0),
        ({"device": "cpu"}, 0),
        ({"device": "cpu", "host_cache_gib": 3}, 3),
    ],
)
def test_a_replica_gets_its_gpus_share_of_what_the_host_can_spare(values, expected_gib):
    settings = Settings.parse({"model": "m", "device": "cuda"} | values)
    plan = make_plan(settings, "decode", FOOTPRINT, Memory(80 * GIB, host_spare_bytes=1000 * GIB, host_gpus=8))
    assert plan.limits.num_host_pages * FOOTPRINT.host_page_bytes == expected_gib * GIB


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(({"host_cache_gib": value}, "should be a number with no unit") for value in (-1, True, "80GiB", "nan", [1])),
        ({"host_cache_gib": 1, "prefix_cache": False}, "with prefix_cache: false"),
        ({"host_cache_gib": 0.001}, "even a prefix of one page takes"),
        (
            {"host_cache_gib": 46},
            "for each of 2 replicas, but the host or its container has 100.00 GiB in all, and can spare 40.00 GiB now",
        ),
    ],
)
def test_a_size_that_cannot_work_is_refused(values, cause):
    with pytest.raises(DeploymentError, match=f"host_cache_gib.*{cause}"):
        check_host_cache(Settings.parse({"model": "m"} | values), FOOTPRINT, HostMemory(100 * GIB, 50 * GIB), 2)


def test_pinning_holds_nothing_up_and_stops_short_of_the_hosts_reserve(monkeypatch, caplog):
    may_begin, room, ranks = threading.Event(), SimpleNamespace(bytes=3 * MIB), []

    def read():
        may_begin.wait()
        return HostMemory(0, room.bytes - ranks[0].num_pinned * MIB)

    monkeypatch.setattr(shared_memory, "read_host_memory", read)
    monkeypatch.setattr(shared_memory, "_BLOCK_BYTES", MIB)
    monkeypatch.setattr(shared_memory, "_RETRY_PERIOD_S", 0.01)
    monkeypatch.setattr(shared_memory.logger, "propagate", True)
    with shared_memory.new_shared_file() as path:
        ranks.append(shared_memory.SharedPages(path, 8, MIB, gpu_index=None))
        may_begin.set()
        wait_until(lambda: "no more memory to spare" in caplog.text, "the warning", 5)
        ranks.append(shared_memory.SharedPages(path, 8, MIB, gpu_index=None))
    wait_until(lambda: [rank.num_pinned for rank in ranks] == [3, 3], "a later rank to take what is there", 5)
    room.bytes = GIB
    wait_until(lambda: [rank.num_pinned for rank in ranks] == [8, 8], "the rest", 5)
    for rank in ranks:
        rank.close()
