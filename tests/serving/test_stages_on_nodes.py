"""A replica of two stages on two Ray nodes. Each has its own temporary folder, and its own simulated GPU."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches
from tests.support.deployment import small
from tests.support.server import ROOT, Server, is_alive, placements_of, serve_config, with_a_gpu

pytestmark = pytest.mark.full

SECOND_NODE = [sys.executable, "-m", "tests.support.second_node"]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    scratch, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    deployments = [
        {"name": "Decode", "placement_group_strategy": "STRICT_SPREAD"},
        {"name": "Admission", "user_config": {"max_queue_seconds": 200}},
    ]
    config = serve_config(small(checkpoint(), mode="colocated", pipeline_parallel_size=2), deployments)
    server = Server(scratch, config | {"proxy_location": "HeadOnly"}, with_a_gpu(scratch))
    with_a_gpu(second)
    (server.faults / "gpu-id").write_text("GPU-first")
    (second / "faults/gpu-id").write_text("GPU-second")
    server.all_faults = {"GPU-first": server.faults, "GPU-second": second / "faults"}
    environment = server.ray_environment() | {"TEST_FAULTS": str(second / "faults"), "TMPDIR": str(second)}
    with subprocess.Popen(SECOND_NODE, cwd=ROOT, env=environment, stdin=subprocess.PIPE) as node, server:
        server.second_node = psutil.Process(node.pid)
        yield server


def actors(server, title):
    found = []
    for process in server.processes() + server.second_node.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if title in " ".join(process.cmdline()) else []
    return found


def newest_scratch_folder(shard_pid):
    temporary = Path(psutil.Process(shard_pid).environ()["TMPDIR"])
    return max(temporary.glob("glm-ray-*"), key=lambda folder: folder.stat().st_mtime)


def test_each_shard_of_each_stage_gets_a_gpu_of_the_pools_kind(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/report-placement").touch()
    args = {"model": str(checkpoint().folder), "mode": "colocated", "accelerator_type": "H100"}
    config = serve_config(args | {"tensor_parallel_size": 2, "pipeline_parallel_size": 2})
    resources = '{"GPU": 4, "accelerator_type:H100": 1}'
    server = Server(tmp_path, config, {"RAY_OVERRIDE_RESOURCES": resources, "CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    placements = placements_of(server, num_shards=4, timeout_s=120)
    assert placements == [f"PACK 4,5,6,7 {index}" for index in range(4)]


def test_each_node_has_a_stage_and_reads_its_own_gpu(server, checkpoint):
    assert_matches(checkpoint(), prompt := random_prompt(100), server.complete(prompt))
    [replica], on_second = server.replicas(), {process.pid for process in server.second_node.children(recursive=True)}
    assert sorted(pid in on_second for pid in replica["shard_pids"]) == [False, True]
    assert len(replica["stages"]) == 2 and sorted(replica["cards"]) == sorted(server.all_faults)

    def hot_cards():
        return [card["id"] for card in server.status()["power"]["cards"] if card["temperature_c"] == 90]

    for gpu_id, faults in server.all_faults.items():
        (faults / "hot").touch()
        wait_until(lambda: hot_cards() == [gpu_id], f"{gpu_id} alone to be hot", 20)  # noqa: B023
        (faults / "hot").unlink()


@pytest.mark.parametrize(
    ("frozen", "killed"),
    [("far shard", None), ("Host", None), ("far shard", "replica"), ("near shard", "Host")],
)
def test_a_frozen_or_dead_process_ends_the_replica_on_both_nodes(server, checkpoint, frozen, killed):
    server.wait_ready()
    [replica], [host], [own] = server.replicas(), actors(server, "ray::Host"), actors(server, "glm-ray:Decode")
    near, far = replica["shard_pids"]
    pids = {"near shard": near, "far shard": far, "Host": host.pid, "replica": own.pid}
    holds, prompt = [faults / "hold-decode-1" for faults in server.all_faults.values()], random_prompt(9, frozen)
    for hold in holds:
        hold.write_text("30")
    stream = server.start_stream(prompt, 40)
    wait_until(lambda: len(stream.token_ids) > 10, "some tokens to be sent")

    started_s = time.monotonic()
    os.kill(pids[frozen], signal.SIGSTOP)
    if killed:
        os.kill(pids[killed], signal.SIGKILL)
    wait_until(lambda: not (is_alive(near) or is_alive(far)), "both shards to be killed", 5 if killed else 20)
    print(f"{frozen} frozen, {killed} killed: the shards were gone after {time.monotonic() - started_s:.1f} s")
    for hold in holds:
        hold.unlink()
    checkpoint().assert_greedy(prompt, *stream.result())
    assert len(stream.token_ids) == 40 and server.replicas()[0]["id"] != replica["id"]
    wait_until(lambda: not any(map(is_alive, pids.values())), "all of its processes to end")


def test_a_shutdown_leaves_no_actor_and_no_folder(server):
    server.wait_ready()
    folders = set(map(newest_scratch_folder, server.replicas()[0]["shard_pids"]))
    assert server.shut_down_serve() == "[]"
    assert len(folders) == 2 and not any(map(Path.exists, folders))
