"""Deployments that each need a Ray cluster of their own. Only `make test-full` runs them."""

import itertools
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import damaged_copy, random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches
from tests.support.deployment import small
from tests.support.served_comparison import compare_over_http
from tests.support.server import ROOT, Server, repeating, serve_config

pytestmark = pytest.mark.full


def replica_ids(server, role):
    return {replica["id"] for replica in server.replicas(role)}


def test_tp4_in_both_pools_equals_transformers(checkpoint, tmp_path):
    args = small(checkpoint(), tensor_parallel_size=4)
    with Server(tmp_path, serve_config(args, import_path="glm_ray.app:build")) as server:
        assert [len(replica["shard_pids"]) for replica in server.replicas()] == [4, 4]
        compare_over_http(server, checkpoint())


def test_the_autoscaler_grows_one_pool_alone(checkpoint, tmp_path):
    model, seeds = checkpoint(), itertools.count()

    def request():
        prompt = random_prompt(30, f"load {next(seeds)}")
        return prompt, *server.streamed(prompt, 25)

    scaling = {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 1, "look_back_period_s": 11}
    scaling["policy"] = {"policy_function": "glm_ray.app:follow_demand"}
    deployments = [{"name": name, "autoscaling_config": scaling} for name in ("Prefill", "Decode")]
    deployments.append({"name": "Admission", "user_config": {"streams_per_decode_replica": 2}})
    with Server(tmp_path, serve_config(small(model), deployments)) as server:
        prefill = replica_ids(server, "prefill")
        (server.faults / "slow-decode-0").write_text("0.1")  # so that the load leaves the cores to a starting replica
        with repeating(request, 4) as runs:
            wait_until(lambda: len(replica_ids(server, "decode")) == 2, "a second decode replica", 180)
            assert replica_ids(server, "prefill") == prefill
        for run in runs:
            model.assert_greedy(*run)
        server.wait_idle()


def test_a_config_with_no_decode_replica_serves_one_token(checkpoint, tmp_path):
    no_decode = {"name": "Decode", "autoscaling_config": {"min_replicas": 0, "max_replicas": 1}}
    with Server(tmp_path, serve_config(small(checkpoint()), [no_decode])) as server:
        assert [replica["role"] for replica in server.replicas()] == ["prefill"]
        assert_matches(checkpoint(), [1, 2, 3], server.complete([1, 2, 3], 1))
        refusal = server.http.post("/v1/completions", json=server.body([1, 2, 3], 2))
        assert refusal.status_code == 503 and "no Decode replica" in refusal.text


def test_the_cluster_remembers_the_first_replicas_weights(checkpoint, tmp_path):
    model = checkpoint()
    folder = shutil.copytree(model.folder, tmp_path / "model")
    changed = damaged_copy(model.folder, tmp_path, "embed_tokens.weight", (298, 0), value=1.0)
    patient = [{"name": "Admission", "user_config": {"max_queue_seconds": 200}}]
    with Server(tmp_path, serve_config(small(model, mode="colocated") | {"model": str(folder)}, patient)) as server:
        shutil.copytree(changed, folder, dirs_exist_ok=True)
        server.actor_process("Decode").kill()
        wait_until(lambda: "differ from those that this deployment's first" in server.log, "the refusal", 120)
        assert server.replicas() == []
        waiting = server.start_stream([1, 2, 3])
        shutil.copytree(model.folder, folder, dirs_exist_ok=True)
        model.assert_greedy([1, 2, 3], *waiting.result())


def test_prefill_and_decode_on_two_ray_nodes(checkpoint, tmp_path):
    def on(node):
        return {"placement_group_bundles": [{"CPU": 0.01, node: 0.01}] * 2}

    deployments = [{"name": "Prefill"} | on("node:__internal_head__"), {"name": "Decode"} | on("second")]
    config = serve_config(small(checkpoint()), deployments)
    server = Server(tmp_path, config | {"proxy_location": "HeadOnly"})  # two proxies would want one port
    command = [sys.executable, "-m", "tests.support.second_node"]
    with subprocess.Popen(command, cwd=ROOT, env=server.ray_environment(), stdin=subprocess.PIPE) as node, server:
        on_second = {process.pid for process in psutil.Process(node.pid).children(recursive=True)}
        assert [replica["shard_pids"][0] in on_second for replica in server.replicas()] == [False, True]
        compare_over_http(server, checkpoint())
