"""Requests through a simulated deployment, under random timing, cancels, failed transfers and deaths."""

import asyncio
import math
from array import array
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from glm_ray.admission import ledger
from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.kv_transfer import Offer, PagesReady
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.requests import Request, Submit
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kv_cache.keys import page_key
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.models.step_time import StepTime
from glm_ray.replica.follower import Follower
from glm_ray.replica.leader import Leader
from tests.support.simulated_ranks import PAGE, POISON, expected_output, page_source
from tests.support.simulation import Cluster
from tests.support.timed_replica import RATES, TimedReplica


def random_request(cluster, index):
    choose = cluster.random
    shared_prefix = [choose.randrange(2)] * choose.choice([0, 2 * PAGE, 5 * PAGE])
    prompt = shared_prefix + choose.choices(range(50), k=choose.choice([1, PAGE - 1, PAGE, PAGE + 1, 23]))
    return Request(str(index), prompt, choose.choice([1, 2, 9, 40]), stop_token_ids=choose.choice([[], [1, 2, 3]]))


async def run_load(cluster, disturb=lambda tasks: None):
    requests, tasks = [random_request(cluster, index) for index in range(30)], []
    for request in requests:
        tasks.append(asyncio.create_task(cluster.generate(request)))
        for _ in range(cluster.random.choice([0, 1, 12])):
            await cluster.tick()
            disturb(tasks)
    await cluster.finish(tasks)
    errors = []
    for request, task in zip(requests, tasks, strict=True):
        if not task.cancelled():
            tokens, error = task.result()
            expected = expected_output(request)
            assert [token.token_id for token in tokens] == (expected[: len(tokens)] if error else expected)
            errors += [error] * bool(error)
    return errors


@pytest.fixture(autouse=True)
def overcommit(monkeypatch):
    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 2)


@pytest.fixture(params=[(False, 0), (True, 0), (False, 3), (True, 2)], ids=str)
def model(request):
    return dict(zip(("hybrid", "drafts"), request.param, strict=True))


@pytest.fixture(params=[4, pytest.param(60, marks=pytest.mark.full)], ids="{} seeds".format)
def seeds(request):
    return range(request.param)


@pytest.mark.parametrize("prefills", [0, 1, 2])
def test_outputs_are_exact_through_preemption(prefills, model, seeds):
    preemptions = 0
    for seed in seeds:
        cluster = Cluster(seed, prefills, decodes=max(1, prefills), **model)
        assert asyncio.run(run_load(cluster)) == []
        preemptions += sum(scheduler.preemptions for scheduler in cluster.schedulers.values())
    assert preemptions > len(seeds) / 3


@pytest.mark.parametrize("prefills", [0, 1])
def test_a_cancel_at_any_moment_frees_everything_and_harms_nobody(prefills, model, seeds):
    for seed in seeds:
        cluster = Cluster(seed, prefills, **model)

        def cancel(tasks, choose=cluster.random):
            if choose.random() < 0.2:
                choose.choice(tasks[-5:]).cancel()

        assert asyncio.run(run_load(cluster, cancel)) == []


def test_a_failed_transfer_is_replayed_and_poisons_no_cache(model, seeds):
    replays, errors = 0, []
    for seed in seeds:
        cluster = Cluster(seed, **model)
        cluster.failure_rate = 0.03 if model["hybrid"] else 0.15
        errors += asyncio.run(run_load(cluster))
        replays += cluster.replays
    assert replays > 2 * len(seeds) and replays > 5 * len(errors)
    assert all(error.status == 503 and "tried 4 times" in str(error) for error in errors)


def test_fifty_requests_that_always_fail_are_all_answered_and_freed_in_about_a_second():
    async def run(cluster):
        tasks = [asyncio.create_task(cluster.generate(Request(str(index), [index], 30))) for index in range(50)]
        await cluster.finish(tasks)
        return {str(task.result()[1]) for task in tasks}

    cluster = Cluster(0, num_pages=600, max_num_seqs=50)
    cluster.failure_rate, cluster.messages_per_tick = 1, [1000]
    [message] = asyncio.run(run(cluster))
    assert "tried 4 times. The last time, its KV transfer failed" in message
    assert cluster.now_s() < 1.5


@pytest.mark.parametrize("prefills", [0, 1])
@pytest.mark.parametrize("seed", [0, 5, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 3, 4, 6, 7))])
def test_a_request_that_kills_replicas_is_given_up_and_those_beside_it_are_not(seed, prefills):
    async def run(cluster, requests):
        tasks = [asyncio.create_task(cluster.generate(request)) for request in requests]
        await cluster.finish(tasks)
        return [task.result() for task in tasks]

    cluster = Cluster(seed, prefills, num_pages=600, max_num_seqs=30)
    requests = [Request(str(index), [index, POISON if index == 3 * seed else 0], 50) for index in range(24)]
    results = asyncio.run(run(cluster, requests))
    assert "tried 4 times" in str(results.pop(3 * seed)[1]) and len(cluster.dead) == 4
    del requests[3 * seed]
    assert [[token.token_id for token in tokens] for tokens, _ in results] == list(map(expected_output, requests))


def test_a_stream_outlives_any_number_of_deaths_between_which_it_makes_progress():
    async def run(cluster, request):
        task = asyncio.create_task(cluster.generate(request))
        for death in range(6):
            victim = "decode0" + "'" * death
            while victim not in cluster.devices or len(cluster.devices[victim].launched) < 60:
                await cluster.tick()
            cluster.replace(victim)
        await cluster.finish([task])
        return [token.token_id for token in task.result()[0]]

    request = Request("a", [1, 2, 3], 400)
    assert asyncio.run(run(Cluster(0, prefills=0, num_pages=200), request)) == expected_output(request)


@pytest.mark.parametrize("prefills", [0, 1])
def test_a_replay_on_a_smaller_replacement_goes_on_to_the_end_of_its_context(prefills):
    async def run(cluster, request):
        task = asyncio.create_task(cluster.generate(request))
        while len(cluster.devices["decode0"].launched) < 20:
            await cluster.tick()
        cluster.limits = replace(cluster.limits, num_pages=23, max_model_len=23 * PAGE)
        cluster.replace("decode0")
        while not task.done():
            await cluster.tick()
        return task.result()[0]

    request = Request("a", [1] * PAGE, 23 * PAGE)
    tokens = asyncio.run(run(Cluster(0, prefills), request))
    assert [token.token_id for token in tokens] == expected_output(request)[:-PAGE]
    assert tokens[-1].finish_reason == "length"


def test_a_queued_request_is_failed_if_admission_stays_dead():
    async def run(cluster):
        tasks = [asyncio.create_task(cluster.generate(Request(name, [1] * 80, 10))) for name in "ab"]
        while not cluster.admission.status()["queued"] or not cluster.devices["decode0"].launched:
            await cluster.tick()
        cluster.kill("admission")
        while not tasks[1].done() and cluster.now_s() < 125:
            await cluster.tick()
        return [task.result()[1] for task in tasks]

    running, queued = asyncio.run(run(Cluster(0, prefills=0)))
    assert running is None and "Admission died" in str(queued)


@pytest.mark.parametrize("victim", ["prefill0", "decode0"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_death_at_any_moment_loses_no_token(victim, replicas, model, seeds):
    replays = 0
    for seed in seeds:
        cluster = Cluster(seed, replicas, replicas, **model)

        def kill(tasks, cluster=cluster, only_when_busy=seed % 2):
            may_die = cluster.schedulers[victim].live or not only_when_busy
            if not cluster.dead and may_die and cluster.random.random() < 0.03:
                cluster.replace(victim)

        assert asyncio.run(run_load(cluster, kill)) == []
        replays += cluster.replays
    assert replays > len(seeds) / 4


def test_a_dead_ingress_holds_nothing():
    async def run(cluster):
        tasks = [asyncio.create_task(cluster.generate(random_request(cluster, index))) for index in range(12)]
        for _ in range(cluster.random.randrange(5, 60)):
            await cluster.tick()
        cluster.kill("ingress")
        await cluster.finish([])
        return sum(not task.done() for task in tasks)

    assert all(asyncio.run(run(Cluster(seed))) for seed in range(60))


def test_decode_pulls_only_what_its_own_cache_lacks_and_calls_none_of_it_cached():
    async def run(cluster, prompt):
        task = asyncio.create_task(cluster.generate(Request("a", prompt, 3)))
        before = cluster.leaders["decode0"]._receiver.received_tokens
        await cluster.finish([task])
        cached = {token.cached_tokens for token in task.result()[0]}
        return cached, cluster.leaders["decode0"]._receiver.received_tokens - before

    cluster, prompt = Cluster(0), list(range(3 * PAGE + 2))
    assert asyncio.run(run(cluster, prompt)) == ({0}, len(prompt))
    assert asyncio.run(run(cluster, prompt)) == ({3 * PAGE}, 2)
    cluster.leaders["decode0"].turn([("prefill0", PeerLost())])  # what was confirmed outlives its source
    assert asyncio.run(run(cluster, prompt)) == ({3 * PAGE}, 2)
    assert all(step.query_lens == [1] for step in cluster.devices["decode0"].launched)


def test_pages_that_prefill_reused_while_they_were_read_give_no_wrong_token_and_reach_no_cache():
    """Prefill is the first to give up on the link. The reads still succeed, and nobody else hears in time."""

    async def run(cluster, request):
        cluster.stalled_until.update({"decode0/connector0": math.inf, "decode0/connector1": math.inf})
        task = asyncio.create_task(cluster.generate(request))
        for _ in range(40):
            await cluster.tick()
        cluster.stalled_until.update({("prefill0", "decode0"): math.inf, ("prefill0", "ingress"): math.inf})
        cluster.give_up("prefill0", "decode0")
        cluster.leaders["prefill0"].turn(
            [("another ingress", Submit(Request("whole pool", [40] * (24 * PAGE - 1), 1)))]
        )
        for _ in range(60):
            await cluster.tick()
        cluster.stalled_until.update({"decode0/connector0": 0, "decode0/connector1": 0})
        for _ in range(9):
            await cluster.tick()
        assert cluster.replays == 0 and not cluster.schedulers["decode0"].kv_cache.pool._page_of
        cluster.stalled_until.clear()
        del cluster._unread["another ingress"]
        await cluster.finish([task])
        return [token.token_id for token in task.result()[0]]

    cluster, request = Cluster(0), Request("a", list(range(3 * PAGE + 1)), 30)
    cluster.messages_per_tick = [9]
    assert asyncio.run(run(cluster, request)) == expected_output(request) and cluster.replays == 1


def test_a_prefill_that_hangs_after_the_first_token_holds_back_no_token_and_keeps_no_slot_of_decode():
    async def run(cluster, request):
        task = asyncio.create_task(cluster.generate(request))
        while not any(
            isinstance(sent, PagesReady) and sent.first_token for sent in cluster._links["prefill0", "decode0"]
        ):
            await cluster.tick()
        cluster.stalled_until["prefill0"] = math.inf
        for _ in range(200):
            await cluster.tick()
        return [token.token_id for token in task.result()[0]]

    cluster, request = Cluster(0), Request("a", list(range(3 * PAGE)), 30)
    assert asyncio.run(run(cluster, request)) == expected_output(request) and cluster.replays == 0
    decode = cluster.schedulers["decode0"]
    assert not decode.live and decode.kv_cache.pool.find(page_key(b"", array("I", request.prompt[:PAGE]))) is not None


@pytest.mark.parametrize("num_pages", [1, 2, 11])
def test_a_page_that_is_the_same_on_all_ranks_leaves_prefill_once(num_pages):
    async def run(cluster, request):
        task = asyncio.create_task(cluster.generate(request))
        await cluster.finish([task])
        return [token.token_id for token in task.result()[0]]

    cluster, request = Cluster(0, hybrid=True), Request("a", list(range(num_pages * PAGE)), 5)
    for _ in range(2):  # the second time decode has every page, and lacks only the state
        assert asyncio.run(run(cluster, request)) == expected_output(request)
        assert cluster.pages_read == {"prefill0": num_pages, "decode0": 2 * num_pages}


def test_a_rank_obeys_rank_0_alone():
    step, launched = SchedulerOutput([], [], [0], [1], [1], 0, [0], 0), []
    frames = [[("other", step), ("other", PeerLost()), ("leader", Hello())], [("leader", step), ("leader", PeerLost())]]
    with pytest.raises(ConnectionError, match="rank 0"):
        Follower(SimpleNamespace(receive=lambda _: frames.pop(0)), "leader", launched.append).run()
    assert launched == [step]


def test_a_new_request_waits_for_a_replica_or_an_admission_that_is_being_replaced():
    async def run(cluster, request):
        for _ in range(20):
            await cluster.tick()
        cluster.replace("decode0")
        cluster.restart_admission()
        for _ in range(20):
            await cluster.tick()
        task = asyncio.create_task(cluster.generate(request))
        await cluster.finish([task])
        return [token.token_id for token in task.result()[0]]

    request = Request("a", [1, 2, 3], 9)
    assert asyncio.run(run(Cluster(0), request)) == expected_output(request)


def test_without_an_admission_the_ingress_keeps_the_bounds_of_the_queue():
    async def run(cluster):
        cluster.admission.settings = AdmissionSettings(max_queued_requests=2, max_queue_seconds=3)
        for _ in range(40):
            await cluster.tick()
        cluster.kill("admission")
        for _ in range(20):
            await cluster.tick()
        tasks = [asyncio.create_task(cluster.generate(Request(name, [1], 9))) for name in "abc"]
        while cluster.now_s() < 4:
            await cluster.tick()
        return [task.result()[1].cause for task in tasks]

    assert asyncio.run(run(Cluster(0))) == ["queue_timeout", "queue_timeout", "queue_full"]


def test_a_first_token_goes_to_decode_though_a_long_step_is_planned_before_it_is_read():
    sent, replica = [], TimedReplica()
    replica.scheduler.target.step_time = StepTime(RATES._replace(step=0.001, weights=0.001))
    endpoint = SimpleNamespace(send=lambda peer, message: sent.append((peer, type(message))), flush=lambda: None)
    rank = RankContact("prefill/0", page_source("prefill"), None)
    leader = Leader(endpoint, replica.scheduler, replica.launch, [rank], "owner", leases=[0] * 1024)
    leader.turn([("ingress", Submit(Request("short", [1] * 10, 5), "decode"))])
    leader.turn([("ingress", Submit(Request("long", [2] * 20_000, 5), "another decode"))])
    leader.turn([])
    assert [kind for peer, kind in sent if peer == "decode"] == [Offer, PagesReady]
