"""Pools that grow, shrink, stall and are absent, under a load that must lose nothing."""

import itertools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from tests.support.checkpoints import damaged_copy, random_prompt
from tests.support.comparison import SMALL_SIZES, assert_matches, compare_over_http
from tests.support.server import ROOT, Server, repeating, serve_config, wait_until


def serve(model, tmp_path, deployments, /, **args):
    args = SMALL_SIZES | {"model": str(model.folder), "tensor_parallel_size": 1} | args
    return Server(tmp_path, serve_config(args, deployments))


def pools(prefill, decode):
    return [{"name": "Prefill", "num_replicas": prefill}, {"name": "Decode", "num_replicas": decode}]


def ids(server, role):
    return {replica["id"] for replica in server.replicas(role)}


@contextmanager
def under_load(server, model, clients):
    turns = itertools.count()

    def request():
        prompt = random_prompt(30, f"load {next(turns)}")
        return prompt, *server.streamed(prompt, 25)

    (server.faults / "slow-decode-0").write_text("0.1")  # so that the load leaves the cores to starting replicas
    with repeating(request, clients) as runs:
        yield
    assert len(runs) > clients
    for run in runs:
        model.assert_greedy(*run)
    server.wait_idle()


def test_each_pool_scales_by_itself_and_drops_nothing(checkpoint, tmp_path):
    with serve(checkpoint(), tmp_path, pools(1, 1)) as server, under_load(server, checkpoint(), 4):
        for counts in ((2, 1), (1, 2), (1, 1)):
            before = [ids(server, role) for role in ("prefill", "decode")]
            server.redeploy(pools(*counts))
            wait_until(
                lambda counts=counts: (len(ids(server, "prefill")), len(ids(server, "decode"))) == counts, counts, 180
            )
            for old, new in zip(before, (ids(server, "prefill"), ids(server, "decode")), strict=True):
                assert old <= new or new <= old
            if counts[1] == 2:
                wait_until(lambda: all(each["running"] for each in server.replicas("decode")), "both to work")
    assert "Replaying" not in server.log  # the leaving replicas drained


def test_the_autoscaler_grows_one_pool_alone(checkpoint, tmp_path):
    scaling = {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 1, "look_back_period_s": 11}
    scaling["policy"] = {"policy_function": "glm_ray.app:follow_demand"}
    deployments = [{"name": name, "autoscaling_config": scaling} for name in ("Prefill", "Decode")]
    deployments.append({"name": "Admission", "user_config": {"streams_per_decode_replica": 2}})
    with serve(checkpoint(), tmp_path, deployments) as server, under_load(server, checkpoint(), 4):
        prefill = ids(server, "prefill")
        wait_until(lambda: len(ids(server, "decode")) == 2, "a second decode replica", 180)
        assert ids(server, "prefill") == prefill


def test_prefill_alone_serves_one_token(checkpoint, tmp_path):
    none = {"name": "Decode", "autoscaling_config": {"min_replicas": 0, "max_replicas": 1}}
    with serve(checkpoint(), tmp_path, [none]) as server:
        assert [replica["role"] for replica in server.replicas()] == ["prefill"]
        assert_matches(checkpoint(), [1, 2, 3], server.complete([1, 2, 3], 1))
        refusal = server.http.post("/v1/completions", json=server.body([1, 2, 3], 2))
        assert refusal.status_code == 503 and "no Decode replica" in refusal.text


def test_a_stalled_shard_is_replaced_and_its_stream_goes_on(checkpoint, tmp_path):
    with serve(checkpoint(), tmp_path, [], mode="colocated", step_timeout_s=5) as server, ThreadPoolExecutor() as pool:
        (server.faults / "hold-decode-0").write_text("20")
        stream = pool.submit(server.streamed, [1, 2, 3], 30)
        wait_until(lambda: server.http.get("/ready").status_code == 503, "the deadline", 20)
        (server.faults / "hold-decode-0").unlink()
        checkpoint().assert_greedy([1, 2, 3], *stream.result())
        assert "has not ended in step_timeout_s" in server.log and "Replaying" in server.log


def test_a_replacement_needs_the_same_weights_and_after_a_shutdown_nothing_is_left(checkpoint, tmp_path):
    """One token of these weights makes NaNs, and the test shows its refusal too."""
    folder = damaged_copy(checkpoint().folder, tmp_path, "embed_tokens.weight", (298, 0))
    first_weights = shutil.copytree(folder, tmp_path / "first")
    patient = [{"name": "Admission", "user_config": {"max_queue_seconds": 200}}]
    server = serve(checkpoint(), tmp_path, patient, mode="colocated", model=str(folder))
    with server, ThreadPoolExecutor() as pool:
        refusal = server.http.post("/v1/completions", json=server.body([1, 298, 3]))
        assert refusal.status_code == 500 and "not finite" in refusal.json()["error"]["message"]
        counted = 'glm_ray_refusals_total{cause="non_finite_logits"} 1.0'
        wait_until(lambda: counted in server.http.get("/metrics").text, "the count")

        pids = server.replicas()[0]["shard_pids"]
        shutil.copytree(checkpoint().folder, folder, dirs_exist_ok=True)
        server.actor_process("Decode").kill()
        wait_until(lambda: "differ from those that this deployment's first" in server.log, "the refusal", 120)
        assert server.replicas() == [] and not psutil.pid_exists(pids[0])
        waiting = pool.submit(server.complete, [1, 2, 3])
        shutil.copytree(first_weights, folder, dirs_exist_ok=True)
        assert_matches(checkpoint(), [1, 2, 3], waiting.result())
        assert server.shut_down_serve() == "[]"


def test_prefill_and_decode_on_two_ray_nodes(checkpoint, tmp_path):
    def on(node):
        return {"placement_group_bundles": [{"CPU": 0.01, node: 0.01}] * 2}

    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1}
    config = serve_config(args, [{"name": "Prefill"} | on("node:__internal_head__"), {"name": "Decode"} | on("second")])
    server = Server(tmp_path, config | {"proxy_location": "HeadOnly"})  # two proxies would want one port
    command = [sys.executable, "-m", "tests.support.second_node"]
    with subprocess.Popen(command, cwd=ROOT, env=server.ray_environment(), stdin=subprocess.PIPE) as node, server:
        on_second = {process.pid for process in psutil.Process(node.pid).children(recursive=True)}
        assert [replica["shard_pids"][0] in on_second for replica in server.replicas()] == [False, True]
        compare_over_http(server, checkpoint())
