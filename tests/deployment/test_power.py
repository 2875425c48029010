"""Budgets and temperatures, with both pools on one simulated GPU."""

import itertools
import os
import signal
import time

import pytest

from glm_ray.config.settings import POWER_WINDOW_S
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches
from tests.support.deployment import Deployment, small
from tests.support.server import repeating

IDLE_WATTS = 100


class Wattmeter:
    """Reads the simulated GPU's own counter, and so doesn't rely on what the deployment reports."""

    def __init__(self, server):
        self._counter, self._readings = server.faults / "gpu", []

    def mean_watts(self):
        """Over the last window of a budget. Zero until it has been read for that long."""
        now_s, joules = time.monotonic(), self._counter.stat().st_size
        self._readings.append((now_s, joules))
        for then_s, earlier_joules in reversed(self._readings):
            if now_s - then_s >= POWER_WINDOW_S:
                return IDLE_WATTS + (joules - earlier_joules) / (now_s - then_s)
        return 0


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.full)], ids="stages{}".format)
def shared_server(request, checkpoint, tmp_path_factory):
    args = small(checkpoint(), power_limit_ceiling_watts=700, pipeline_parallel_size=request.param)
    with Deployment(tmp_path_factory.mktemp("server"), args, child_processes=True, simulated_gpu=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.configure()
    shared_server.recover()


def power(server):
    return server.status()["power"]


def test_a_live_budget_paces_both_pools_and_changes_no_result(server, checkpoint):
    pids, seeds, budget_watts = [replica["shard_pids"] for replica in server.replicas()], itertools.count(), 125

    def request():
        prompt = random_prompt(60, next(seeds))
        return prompt, server.complete(prompt, 20)

    def draws_the_budget():
        watts = wattmeter.mean_watts()
        is_near = 0.9 * budget_watts < watts < 1.03 * budget_watts
        return is_near and power(server)["watts"] == pytest.approx(watts, rel=0.15)

    def status_while_both_pools_work():
        status = power(server)
        return None not in status["joules_per_token"].values() and status

    with repeating(request, 4) as replies:
        wait_until(lambda: (power(server)["watts"] or 0) > 1.2 * budget_watts, "the unbounded draw")
        server.configure(power_budget_watts=budget_watts)
        wattmeter = Wattmeter(server)
        # It takes a while, since this GPU's steps cost a hundred times what the energy model first predicts.
        wait_until(draws_the_budget, "the draw to settle at the budget")
        status = wait_until(status_while_both_pools_work, "both pools to have tokens in one window")
        server.configure()
    assert (status["budget_watts"], status["notice"], len(status["cards"])) == (budget_watts, None, 1)
    assert all(status["joules_per_token"][role] > 0 for role in ("prefill", "decode"))
    assert [replica["shard_pids"] for replica in server.replicas()] == pids
    for prompt, reply in replies[-8:]:
        assert_matches(checkpoint(), prompt, reply)
        assert reply["usage"]["estimated_joules"] > 0


def test_an_impossible_budget_refuses_requests(server):
    server.configure(gpu_power_budget_watts=50)
    server.wait_not_ready()
    refusal = server.http.post("/v1/completions", json=server.body([1]))
    assert refusal.status_code == 503 and refusal.headers["Retry-After"]
    assert "gpu_power_budget_watts (50) is impossible" in refusal.text and "is impossible" in server.log


def test_a_budget_paces_the_load_of_a_replacement(server):
    server.configure(power_budget_watts=300)
    counter, joules_by_time = server.faults / "gpu", {}

    def is_replaced():
        joules_by_time[time.monotonic()] = counter.stat().st_size
        return [replica for replica in server.replicas("decode") if replica["id"] != victim["id"]]

    (hungry := server.faults / "hungry-load").touch()
    [victim] = server.replicas("decode")
    os.kill(victim["shard_pids"][0], signal.SIGKILL)
    wait_until(is_replaced, "the replacement", 120)
    hungry.unlink()
    spans = itertools.combinations(joules_by_time.items(), 2)
    windows = [later - joules for (at_s, joules), (then_s, later) in spans if then_s - at_s <= POWER_WINDOW_S]
    assert max(joules_by_time.values()) - min(joules_by_time.values()) > 1200
    assert IDLE_WATTS + max(windows) / POWER_WINDOW_S <= 300


def test_a_hot_gpu_holds_requests_until_its_telemetry_is_lost(server):
    def is_refused_for_heat():
        return "max_gpu_temperature_c" in server.http.post("/v1/completions", json=server.body([1])).text

    def has_lost_telemetry():
        return "lost its telemetry" in server.log and power(server)["watts"] is None

    server.configure(max_gpu_temperature_c=85, max_queue_seconds=1)
    (server.faults / "hot").touch()
    wait_until(is_refused_for_heat, "a 503")
    server.configure(max_gpu_temperature_c=85)
    (server.faults / "nvml-fails").touch()
    wait_until(has_lost_telemetry, "the warning")
    assert server.complete([1])["usage"]["completion_tokens"] == 6
    for name in ("hot", "nvml-fails"):
        (server.faults / name).unlink()
