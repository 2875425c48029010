"""Requests that arrive together with the same uncached beginning compute it once."""

import random

import pytest

from glm_ray.ipc.admission import Limits, Scheduling
from glm_ray.ipc.requests import Request
from glm_ray.kv_cache.manager import KVCacheManager
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import PAGE, Device, always_drafting, expected_output, with_drafts
from tests.support.timed_replica import TARGET_S, TimedReplica

SHARED = random.Random(0).choices(range(50), k=20 * PAGE + 1)


def start(has_state=False, drafts=0, serves=True, **values):
    limits = with_drafts(Limits(PAGE, 200, 200, 30, 8, has_state, 16 * has_state, **values), drafts)
    scheduler, device = Scheduler(limits, always_drafting(drafts)), Device(limits)
    if serves:
        scheduler.follow(Scheduling(None, False))
    return Engine(scheduler, device.launch), device


def computed_tokens(device):
    return sum(len(step.token_ids) for step in device.launched)


@pytest.mark.parametrize("serves", [False, True])
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("own_tokens", [0, 3 * PAGE], ids=["choices", "parallel calls"])
def test_the_prefix_is_computed_once_and_every_output_is_right(serves, drafts, has_state, own_tokens):
    engine, device = start(has_state, drafts, serves)
    requests = [Request(str(index), SHARED + [index] * own_tokens, 9) for index in range(5)]
    outputs = engine.generate(requests).values()
    assert [[token.token_id for token in tokens] for tokens in outputs] == list(map(expected_output, requests))
    assert [tokens[0].cached_tokens for tokens in outputs] == [0] + [20 * PAGE] * 4
    assert computed_tokens(device) == 20 * PAGE + 5 * (1 + own_tokens)


@pytest.mark.parametrize(("salts", "has_prefix_cache"), [((b"a", b"b"), True), ((b"", b""), False)])
def test_nothing_waits_for_a_prefix_that_it_could_not_use(salts, has_prefix_cache):
    engine, device = start(has_prefix_cache=has_prefix_cache)
    engine.generate([Request(str(index), SHARED, 1, cache_salt=salt) for index, salt in enumerate(salts)])
    assert [len(step.token_ids) for step in device.launched] == [30] * 5 + [2 * len(SHARED) - 150]


@pytest.mark.parametrize("has_state", [False, True])
def test_another_takes_over_when_the_first_is_cancelled(has_state):
    engine, device = start(has_state)
    requests = [Request(str(index), SHARED, 3) for index in range(3)]
    sequences = list(map(engine.add, requests))
    engine.step()
    engine.abort("0")
    while engine.step() is not None:
        pass
    outputs = [sequence.tokens[len(SHARED) :].tolist() for sequence in sequences[1:]]
    assert outputs == list(map(expected_output, requests[1:]))
    assert computed_tokens(device) <= len(SHARED) + 30 + 1


def test_a_request_that_waits_for_a_prefix_lends_it_its_priority_and_holds_up_no_short_turn():
    replica = TimedReplica()
    rival, first = replica.add(40_000), replica.add(50_000, 0.01, priority=1)
    urgent = replica.add(100, 0.02, prefix=first.prompt, priority=-1)
    turn = replica.add(1024, 0.5, key=b"other")
    assert replica.run_until_started(rival, urgent, turn) < 2.1 * TARGET_S
    assert replica.first_token_s(urgent) < replica.first_token_s(rival)


@pytest.mark.parametrize(("own_tokens", "num_started"), [(1000, 1), (20_000, 1), (50_000, 3)])
def test_received_prompts_wait_for_the_first_unless_it_has_far_to_go_after_the_prefix(own_tokens, num_started):
    engine = TimedReplica().engine
    for index in range(3):
        engine.add(Request(str(index), [9] * 100_000 + [index] * own_tokens, 5), receiving=True)
    assert engine.step() is None and engine.scheduler.kv_cache.slots_in_use == num_started


def test_starting_many_prompts_compares_none_with_every_other(monkeypatch):
    replica, lookups, key = TimedReplica(), [], KVCacheManager.key
    monkeypatch.setattr(KVCacheManager, "key", lambda *arguments: lookups.append(1) or key(*arguments))
    replica.scheduler.follow(Scheduling(None, False))
    for index in range(500):
        replica.engine.add(Request(str(index), [index] * 400, 5), receiving=True)
    replica.step()
    assert replica.scheduler.kv_cache.slots_in_use == 500 and len(lookups) < 500 * 20
