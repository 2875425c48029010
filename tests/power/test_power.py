"""The whole loop, from the counter to the pauses, on simulated GPUs."""

import numpy as np
import pytest
from msgspec.structs import replace

from glm_ray.power.telemetry import Meter
from tests.support.power_plant import IDLE_WATTS, TICKS_PER_S, Plant

COLOCATED = [("decode", ["a"])]
APART = [("prefill", ["a", "b"]), ("decode", ["c", "d"])]
ON_ONE_GPU = [("prefill", ["a", "a"]), ("decode", ["a", "a"])]


def saturated(replicas, slowness=3, **options):
    plant = Plant(replicas, slowness, **options)
    plant.add_clients(32, 1024, 128)
    plant.add_clients(4, 8192, 2)
    plant.run(3)
    return plant


def assert_uses(means, budget_watts):
    assert means.max() <= 1.03 * budget_watts and means.mean() >= 0.9 * budget_watts


def recent(plant, entries, seconds):
    return [entry for entry in entries if entry[0] > plant.now_s - seconds]


def joules_above_idle(plant, seconds):
    stop = int(plant.now_s * TICKS_PER_S)
    watts = sum(gpu.watts[stop - seconds * TICKS_PER_S : stop] - IDLE_WATTS for gpu in plant.gpus.values())
    return watts.sum() / TICKS_PER_S


@pytest.mark.parametrize(
    ("slowness", "sampled"), [pytest.param(1, False, marks=pytest.mark.full), (8, False), (3, True)]
)
def test_every_mean_after_a_live_change_is_within_the_budget(slowness, sampled):
    plant = saturated(COLOCATED, slowness, sampled=sampled)
    plant.run(3)
    assert plant.means(6).min() > 1.1 * 500
    for watts in (500, 400, 300, 450):
        plant.set(power_budget_watts=watts)
        plant.run(12)
        assert_uses(plant.means(12), watts)
    plant.set()
    plant.run(6)
    assert plant.means(6).min() > 1.1 * 500 and not plant.refusals


@pytest.mark.parametrize("replicas", [APART, ON_ONE_GPU], ids=["apart", "on one GPU"])
@pytest.mark.parametrize("gpu_watts", [400, 300])
def test_two_pools_share_one_budget_and_a_gpu_counts_once(replicas, gpu_watts):
    plant = saturated(replicas)
    plant.set(power_budget_watts=gpu_watts * len(plant.gpus))
    plant.run(15)
    assert_uses(plant.means(15), gpu_watts * len(plant.gpus))
    status = plant.admission.status()["power"]
    assert [gpu["id"] for gpu in status["cards"]] == list(plant.gpus)
    assert status["watts"] == pytest.approx(plant.means(6)[-1], rel=0.03)


@pytest.mark.parametrize("replicas", [APART, ON_ONE_GPU], ids=["apart", "on one GPU"])
def test_a_budget_for_each_gpu_binds_the_hungriest(replicas):
    plant = saturated(replicas)
    plant.set(gpu_power_budget_watts=300)
    plant.run(12)
    assert_uses(plant.means(12, "a"), 300)
    assert all(plant.means(12, gpu).max() <= 309 for gpu in plant.gpus)


@pytest.mark.parametrize(("clients", "gpus"), [((4, 8192, 1), "ab"), ((64, 2, 4000), "cd")], ids=["prefill", "decode"])
def test_watts_that_one_pool_leaves_go_to_the_other(clients, gpus):
    plant = Plant(APART, slowness=3)
    plant.set(power_budget_watts=1100)
    plant.add_clients(*clients)
    plant.run(10)
    assert plant.means(8, gpus).min() >= 0.9 * 1100 - 2 * IDLE_WATTS and plant.means(10).max() <= 1.03 * 1100


@pytest.mark.parametrize("replicas", [COLOCATED, APART], ids=["colocated", "apart"])
def test_prompts_give_way_to_streams_but_keep_their_share(replicas):
    plant = Plant(replicas, slowness=3)
    plant.add_clients(64, 2, 30_000)
    plant.set(power_budget_watts=250 * len(plant.gpus))
    plant.run(8)
    alone = len(recent(plant, plant.tokens, 5))
    plant.add_clients(4, 8192, 1)
    plant.run(15)
    assert 0.6 < len(recent(plant, plant.tokens, 5)) / alone < 0.85
    assert len(recent(plant, plant.finished, 10)) >= 3


def test_the_idle_gpus_of_a_dead_replica_still_count_until_it_is_given_up():
    plant = saturated([("decode", ["a"]), ("decode", ["b"])])
    plant.set(power_budget_watts=600, max_replay_wait_seconds=12)
    plant.run(1)
    plant.kill("decode1")
    plant.run(11)
    assert_uses(plant.means(10), 600)
    plant.run(7)
    assert plant.means(6, "a").min() > 500


def test_a_budget_that_binds_does_not_make_the_autoscaler_add_replicas():
    plant = saturated(COLOCATED)
    plant.set(streams_per_decode_replica=4)
    assert plant.admission.demand("decode") > 4
    plant.set(streams_per_decode_replica=4, power_budget_watts=300)
    plant.run(6)
    assert plant.admission.demand("decode") == 1


def test_chunks_shorten_with_the_budget_and_with_their_context():
    def chunks(watts):
        plant = Plant(COLOCATED)
        plant.set(power_budget_watts=watts)
        plant.add_clients(1, 100_000, 1, pause_s=0.1)
        plant.run(2)
        return [tokens for _, tokens in plant.replicas["decode0"].steps]

    unbounded, high, low = map(chunks, (700, 600, 300))
    assert unbounded[0] == high[0] == 16384 > 1.5 * low[0] > 4 * low[-2]
    assert unbounded[4] == 16384 > high[4]


def test_a_backlog_waits_in_the_queue_and_a_refusal_names_the_budget():
    plant = Plant(COLOCATED, slowness=3)
    plant.set(power_budget_watts=250, max_queue_seconds=4)
    plant.run(1)
    plant.add_clients(100, 4096, 1)
    plant.run(6)
    assert len(plant.replicas["decode0"].scheduler.live) < 30 and plant.admission.demand("decode") < 0.5
    assert {refusal.reason.rpartition(": ")[2] for _, refusal in plant.refusals} == {
        "the decode pool is short of power (power_budget_watts)."
    }


def test_short_turns_are_admitted_beside_a_long_prompt_and_another_long_one_is_not():
    plant = Plant(COLOCATED, slowness=3)
    plant.set(power_budget_watts=250)
    plant.run(1)
    plant.add_clients(2, 130_000, 1)
    plant.run(2)
    plant.add_clients(1, 1000, 30_000)
    plant.run(1)
    admitted = plant.replicas["decode0"].scheduler.live.values()
    assert [len(sequence.request.prompt) for sequence in admitted] == [130_000, 1000]


@pytest.mark.parametrize(("key", "watts"), [("power_budget_watts", 400), ("gpu_power_budget_watts", 100)])
def test_a_budget_below_idle_is_reported_and_refuses_new_requests_while_streams_crawl_on(key, watts):
    plant = Plant(APART, slowness=3)
    plant.add_clients(2, 2, 30_000)
    plant.run(1)
    plant.set(**{key: watts})
    plant.add_clients(1, 2, 2)
    plant.run(6)
    status = plant.admission.status()
    assert f"{key} ({watts}) is impossible" in status["power"]["notice"] and not status["ready"]
    assert plant.refusals[-1][1].status == 503 and plant.refusals[-1][1].reason == status["power"]["notice"]
    assert 6 <= len(recent(plant, plant.tokens, 4)) <= 10
    plant.set(**{key: watts * 3})
    plant.run(2)
    assert plant.admission.status()["ready"] and plant.finished


def test_without_telemetry_the_last_predictions_hold_the_budget():
    plant = saturated(COLOCATED)
    plant.set(power_budget_watts=350)
    plant.run(10)
    plant.gpus["a"].is_broken = True
    plant.run(10)
    status = plant.admission.status()["power"]
    assert "lost its telemetry" in status["notice"] and status["watts"] is None
    assert plant.means(10) == pytest.approx(350 * 0.96, rel=0.1)
    plant.gpus["a"].is_broken = False
    plant.run(10)
    assert plant.admission.status()["power"]["notice"] is None
    assert_uses(plant.means(9), 350)


def test_a_hot_replica_gets_nothing_new_and_its_streams_go_on():
    plant = Plant([("decode", ["a", "b"]), ("decode", ["c", "d"])], slowness=3)
    plant.set(max_gpu_temperature_c=80, max_queue_seconds=1)
    plant.add_clients(2, 2, 30_000)
    plant.run(1)
    plant.gpus["b"].temperature_c = 81
    plant.run(0.3)
    plant.add_clients(6, 2, 30_000)
    plant.run(1)
    assert [len(replica.scheduler.live) for replica in plant.replicas.values()] == [1, 7]
    assert len({request for _, request in recent(plant, plant.tokens, 0.2)}) == 8
    plant.gpus["c"].temperature_c = 81
    plant.run(0.3)
    plant.add_clients(1, 2, 30_000)
    plant.run(2)
    assert "max_gpu_temperature_c" in plant.refusals[0][1].reason
    plant.gpus["b"].temperature_c = 80
    plant.run(2)
    assert len(plant.replicas["decode0"].scheduler.live) == 2


@pytest.mark.parametrize("replicas", [COLOCATED, APART], ids=["colocated", "apart"])
def test_the_requests_joules_add_up_to_what_the_gpus_drew(replicas):
    plant = saturated(replicas, slowness=4)
    plant.run(25)
    finished = recent(plant, plant.finished, 15)
    assert sum(token.joules for *_, token in finished) == pytest.approx(joules_above_idle(plant, 15), rel=0.1)
    long, short = (
        np.mean([token.joules for _, request, token in finished if len(request.prompt) == n]) for n in (8192, 1024)
    )
    assert long > 2 * short


def test_each_pool_reports_its_joules_per_token():
    plant = saturated(APART)
    plant.run(8)
    per_token = plant.admission.status()["power"]["joules_per_token"]
    prompt_tokens = sum(tokens for _, tokens in recent(plant, plant.replicas["prefill0"].steps, 5))
    assert per_token["prefill"] == pytest.approx(5 * plant.means(6, "ab")[-1] / prompt_tokens, rel=0.1)
    assert per_token["decode"] == pytest.approx(
        5 * plant.means(6, "cd")[-1] / len(recent(plant, plant.tokens, 5)), rel=0.1
    )


LOADING, PREFLIGHT = [(0.01, 40)] * 1000, [(0.05, 570)] * 100


@pytest.mark.parametrize(
    ("key", "watts", "gpus"), [("power_budget_watts", 1400, None), ("gpu_power_budget_watts", 300, "e")]
)
def test_a_budget_holds_while_a_replica_starts_beside_busy_ones(key, watts, gpus):
    plant = saturated(APART)
    plant.set(**{key: watts})
    starting = plant.start_replica("decode", ["e", "f"], [(3, 0), *PREFLIGHT])
    plant.run(4)  # from when its GPUs are known
    began_s = plant.now_s
    while not starting.finished_at_s:
        plant.run(1)
    assert 0.85 * watts < plant.means(plant.now_s - began_s, gpus).max() <= watts
    assert recent(plant, plant.tokens, 1)


@pytest.mark.parametrize(("watts", "work"), [(None, PREFLIGHT), (300, LOADING)])
def test_a_start_that_is_within_the_budget_is_hardly_delayed(watts, work):
    plant = Plant(COLOCATED)
    plant.set(gpu_power_budget_watts=watts)
    starting, began_s = plant.start_replica("decode", ["e"], work), plant.now_s
    plant.run(15)
    assert starting.finished_at_s - began_s < 1.6 + sum(seconds for seconds, _ in work)  # measuring the idle draw


def test_a_start_without_telemetry_keeps_the_budget_and_one_under_an_impossible_budget_still_ends():
    plant = Plant(COLOCATED)
    plant.set(gpu_power_budget_watts=300)
    starting = plant.start_replica("decode", ["e"], PREFLIGHT * 2)
    plant.run(3)
    plant.gpus["e"].is_broken = True
    plant.run(20)
    assert plant.means(20, "e").max() <= 300 and starting.work
    del starting.work[3:]
    plant.set(gpu_power_budget_watts=100)
    plant.run(20)
    assert starting.finished_at_s


@pytest.mark.parametrize("work", [LOADING, PREFLIGHT[:20]])
def test_a_start_on_a_busy_gpu_keeps_the_budget_and_leaves_the_streams_their_share(work):
    plant = saturated(COLOCATED)
    plant.set(gpu_power_budget_watts=400)
    plant.run(6)
    tokens_before, began_s = len(recent(plant, plant.tokens, 5)) / 5, plant.now_s
    starting = plant.start_replica("decode", ["a"], work)
    plant.run(7)
    while not starting.finished_at_s and plant.now_s < began_s + 25:
        plant.run(1)
    seconds = plant.now_s - began_s
    assert starting.finished_at_s and plant.means(seconds).max() <= 1.03 * 400
    assert len(recent(plant, plant.tokens, seconds)) / seconds > 0.3 * tokens_before


def test_a_budget_holds_when_a_replicas_hosts_have_different_clocks(monkeypatch):
    def read(meter, read=Meter.read):
        here = read(meter)
        return here[:1] + [replace(gpu, at_s=gpu.at_s - 5000, clock_offset_s=5000) for gpu in here[1:]]

    monkeypatch.setattr(Meter, "read", read)
    plant = saturated([("decode", ["a", "b"])])
    plant.set(power_budget_watts=700)
    plant.run(12)
    assert_uses(plant.means(12), 700)
