"""Real `serve run`, with both pools on one simulated GPU."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.comparison import SMALL_SIZES, assert_matches
from tests.support.server import Server, serve_config, wait_until, with_a_gpu


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    args = {"model": str(checkpoint().folder), "tensor_parallel_size": 1, "power_limit_ceiling_watts": 700}
    with Server(scratch, serve_config(SMALL_SIZES | args), with_a_gpu(scratch)) as server:
        yield server


def power(server):
    return server.http.get("/status").json()["power"]


def change(server, **user_config):
    server.redeploy([{"name": "Admission", "user_config": user_config}])


def test_a_live_budget_paces_both_pools_and_changes_no_result(server, checkpoint):
    pids, stop, replies = [each["shard_pids"] for each in server.replicas()], threading.Event(), []

    def client(name):
        while not stop.is_set():
            prompt = random_prompt(60, f"{name} {len(replies)}")
            replies.append((prompt, server.complete(prompt, 20)))

    with ThreadPoolExecutor() as pool:
        clients = pool.map(client, range(4))
        try:
            wait_until(lambda: power(server)["watts"] > 135, "the unbounded draw")
            change(server, power_budget_watts=125)
            wait_until(lambda: power(server)["budget_watts"] == 125, "the change")
            time.sleep(10)  # this GPU's steps cost a hundred times what the model first predicts
            joules = (server.faults / "gpu").stat().st_size
            time.sleep(10)
            watts, status = 100 + ((server.faults / "gpu").stat().st_size - joules) / 10, power(server)
        finally:
            stop.set()
        list(clients)
    assert 0.9 * 125 < watts < 1.03 * 125
    assert status["watts"] == pytest.approx(watts, rel=0.15) and status["notice"] is None
    assert len(status["cards"]) == 1 and all(status["joules_per_token"][role] > 0 for role in ("prefill", "decode"))
    assert [each["shard_pids"] for each in server.replicas()] == pids
    for prompt, reply in replies:
        assert_matches(checkpoint(), prompt, reply)
        assert reply["usage"]["estimated_joules"] > 0


def test_a_bad_value_leaves_the_old_one_and_an_impossible_one_refuses_requests(server):
    change(server, gpu_power_budget_watts=50)
    wait_until(lambda: server.http.get("/ready").status_code == 503, "/ready to say so")
    refusal = server.http.post("/v1/completions", json=server.body([1]))
    assert refusal.status_code == 503 and refusal.headers["Retry-After"]
    assert "gpu_power_budget_watts (50) is impossible" in refusal.text and "is impossible" in server.log
    change(server, gpu_power_budget_watts="plenty")
    wait_until(lambda: "keeps its previous user_config" in server.log, "the error")
    assert power(server)["gpu_budget_watts"] == 50
    server.redeploy([])
    wait_until(lambda: server.http.get("/ready").status_code == 200, "readiness")


def test_a_hot_gpu_holds_requests_until_its_telemetry_is_lost(server):
    change(server, max_gpu_temperature_c=85, max_queue_seconds=1)
    (server.faults / "hot").touch()
    wait_until(
        lambda: "max_gpu_temperature_c" in server.http.post("/v1/completions", json=server.body([1])).text, "a 503"
    )
    (server.faults / "nvml-fails").touch()
    wait_until(lambda: "lost its telemetry" in server.log, "the warning")
    assert power(server)["watts"] is None and server.complete([1])["usage"]["completion_tokens"] == 6


def test_a_budget_outlives_an_admission_that_restarts_with_a_bad_value_and_paces_a_load(server):
    for name in ("hot", "nvml-fails"):
        (server.faults / name).unlink(missing_ok=True)
    change(server, power_budget_watts=300)
    wait_until(lambda: power(server)["budget_watts"] == 300, "the change")
    errors = server.log.count("keeps its previous")
    change(server, power_budget_watts=300, max_queue_seconds="a while")
    wait_until(lambda: server.log.count("keeps its previous") > errors, "the error")
    server.actor_process("Admission").kill()
    wait_until(lambda: server.http.get("/ready").status_code == 503, "the death")
    wait_until(lambda: server.http.get("/ready").status_code == 200, "the replacement", 90)
    assert power(server)["budget_watts"] == 300

    (server.faults / "hungry-load").touch()
    os.kill(server.replicas("decode")[0]["shard_pids"][0], signal.SIGKILL)
    counts, started_s = [], time.monotonic()
    while time.monotonic() < started_s + 3 or server.http.get("/ready").status_code != 200:
        counts.append((time.monotonic(), (server.faults / "gpu").stat().st_size))
        time.sleep(0.05)
    windows = [later - joules for at_s, joules in counts for then_s, later in counts if 0 < then_s - at_s <= 5]
    assert counts[-1][1] - counts[0][1] > 1200 and 100 + max(windows) / 5 <= 300
