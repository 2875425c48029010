"""How `make serve` fails, and what it survives."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from glm_ray.actors import pool
from glm_ray.config.model_files import read_config
from glm_ray.config.serve_config import load
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.memory.sizing import MIB, Memory, make_plan
from glm_ray.worker.profile_run import measure
from scripts.serve import _local_config
from tests.support.comparison import SMALL_SIZES, assert_matches
from tests.support.server import (
    ROOT,
    Server,
    free_port,
    passed_in_a_network_of_its_own,
    serve_config,
    wait_until,
    with_a_gpu,
)


def last_words(tmp_path, config, environment=None):
    server = Server(tmp_path, config, environment)
    try:
        assert server.process.wait(180) == 1
    finally:
        server.stop()
    return server.log.rpartition("glm-ray failed: ")[2]


def test_too_few_gpus_for_the_configured_replicas(checkpoint, tmp_path):
    config = serve_config({"model": str(checkpoint().folder)}, [{"name": "Decode", "num_replicas": 2}])
    cause = last_words(
        tmp_path, config, {"RAY_OVERRIDE_RESOURCES": '{"GPU": 8}', "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    )
    assert "needs 12 GPUs" in cause and "has 8" in cause and "Traceback" not in cause


def test_listening_beyond_loopback_with_no_key_is_refused_before_loading(checkpoint, tmp_path, request):
    if passed_in_a_network_of_its_own(request):
        return
    config = serve_config(SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1})
    cause = last_words(tmp_path, config | {"http_options": {"host": "0.0.0.0"}})
    assert "HTTP listens on '0.0.0.0', beyond loopback, but there is no API key" in cause and "Traceback" not in cause
    assert not (tmp_path / "faults/loading").exists()


def test_a_plan_that_is_one_mib_short_is_refused_before_loading(checkpoint, tmp_path):
    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1, "max_total_tokens": 4096}
    settings = Settings.parse(args | {"mode": "colocated"})
    plan = make_plan(settings, "decode", measure(settings, read_config(checkpoint().folder)), Memory.of_host())
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/memory-bytes").write_text(str(plan.planned_bytes - MIB))
    cause = last_words(tmp_path, serve_config(settings.model_dump()))
    assert cause.startswith("The memory plan is 1 MiB short") and "It fits with max_total_tokens: 3" in cause
    assert not (tmp_path / "faults/loading").exists()


def test_a_gpu_whose_limit_is_above_the_ceiling_is_refused_before_loading(checkpoint, tmp_path):
    args = {"model": str(checkpoint().folder), "tensor_parallel_size": 1, "power_limit_ceiling_watts": 600}
    cause = last_words(tmp_path, serve_config(SMALL_SIZES | args | {"mode": "colocated"}), with_a_gpu(tmp_path))
    assert cause.startswith("GPU GPU-0 has a power limit of 700 W, above power_limit_ceiling_watts (600)")
    assert not (tmp_path / "faults/loading").exists()


def test_each_shard_gets_its_own_gpu_and_still_sees_the_others(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/report-placement").touch()
    config = serve_config({"model": str(checkpoint().folder), "tensor_parallel_size": 2})
    server = Server(tmp_path, config, {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}', "CUDA_VISIBLE_DEVICES": "4,5,6,7"})

    def placements():
        return sorted(filter(None, (path.read_text() for path in server.faults.glob("placed-*"))))

    try:
        wait_until(lambda: len(placements()) == 4, "four shards", 120)
    finally:
        server.stop()
    assert placements() == [f"STRICT_PACK 4,5,6,7 {index}" for index in range(4)]


def test_make_serve_stays_on_loopback_and_knows_the_real_home(tmp_path):
    options = {"http_options": {"port": free_port()}}
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(serve_config({"model": "~/glm"}) | options))
    config = yaml.safe_load(Path(_local_config(load(tmp_path / "given.yaml"), tmp_path)[0]).read_text())
    assert config["http_options"]["host"] == "127.0.0.1"
    assert config["applications"][0]["args"]["model"] == str(Path.home() / "glm")


def test_make_serve_takes_an_ipv6_host(tmp_path):
    if "::1" not in [each.address for each in psutil.net_if_addrs()["lo"]]:
        pytest.skip("needs IPv6")
    port = free_port()
    config = serve_config({"model": "m"}) | {"http_options": {"host": "::1", "port": port}}
    assert _local_config(config, tmp_path)[1] == f"http://[::1]:{port}"


def test_ranks_that_cannot_reach_each_other_fail_before_loading(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/fail-connect-1").touch()
    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 2, "mode": "colocated"}
    assert "first all-reduce failed. OSError: a planted fault" in last_words(tmp_path, serve_config(args))
    assert not (tmp_path / "faults/loading").exists()


def test_a_first_all_reduce_that_hangs_between_gpus_is_given_up_with_the_usual_causes(monkeypatch):
    monkeypatch.setattr(pool, "_CONNECT_TIMEOUT_S", 0.1)
    replica = SimpleNamespace(_id="decode-0", _on_all=lambda *_: asyncio.sleep(60))
    with pytest.raises(DeploymentError, match=r"had not ended.*ACS.*NCCL_P2P_DISABLE=1"):
        asyncio.run(pool.PoolReplica._connect(replica, Settings(model="m", device="cuda"), ""))


def test_a_shard_that_cannot_load(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint().folder, tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(checkpoint().config | {"n_routed_experts": 13}))
    args = SMALL_SIZES | {"model": str(folder), "tensor_parallel_size": 2, "mode": "colocated"}
    cause = last_words(tmp_path, serve_config(args))
    assert cause.startswith("Tensor model.layers.1.mlp.gate.weight has shape [12, 256]")


@pytest.mark.full
@pytest.mark.parametrize(
    ("args", "deployment", "named"),
    [
        ({"max_model_length": 5}, {"name": "Decode"}, "max_model_length: unknown key"),
        ({"mode": "colocated"}, {"name": "Prefill"}, "no Prefill"),
        ({}, {"name": "Admission", "user_config": {"max_queue_seconds": -1}}, "max_queue_seconds"),
    ],
)
def test_a_bad_config(checkpoint, tmp_path, args, deployment, named):
    assert named in last_words(tmp_path, serve_config({"model": str(checkpoint().folder)} | args, [deployment]))


def test_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = {"http_options": {"host": "127.0.0.1", "port": taken.getsockname()[1]}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(serve_config({}) | options))
        command = [sys.executable, "-m", "scripts.serve", tmp_path / "config.yaml"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "Address already in use" in result.stderr


def test_a_rank_may_load_for_longer_than_a_collective_may_wait_and_nothing_outlives_the_server(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/slow-load-1").write_text("12")
    args = {"model": str(checkpoint().folder), "tensor_parallel_size": 2, "mode": "colocated", "step_timeout_s": 4}
    with Server(tmp_path, serve_config(SMALL_SIZES | args)) as server:
        assert_matches(checkpoint(), [1, 2, 3], server.complete([1, 2, 3]))
        assert "waiting for the other ranks" in server.log
        processes = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 0
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes), "all to exit")
