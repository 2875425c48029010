"""Seeded floods of a replica: nothing starves, keys get equal shares, and priority counts where it may."""

import random
from collections import Counter

import pytest

from glm_ray.models.step_time import StepTime
from glm_ray.scheduler.policy import OLDEST_SHARE
from glm_ray.scheduler.sequence import Status
from tests.support.timed_replica import RATES, TARGET_S, TimedReplica

SEEDS = range(3)


def flood(replica, choose, seconds, lengths=(200, 2000), tokens_per_s=40_000, **fields):
    """Half as much again as the replica can compute."""
    requests, at_s = [], 0.0
    while at_s < seconds:
        requests.append(replica.add(num_tokens := choose.randint(*lengths), at_s, **fields))
        at_s += choose.expovariate(tokens_per_s / num_tokens)
    return requests


def run_for(replica, seconds):
    while replica.now_s < seconds:
        replica.step()


def tokens_started(replica, requests):
    return sum(len(request.prompt) for request in requests if replica.token_times[request.id])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fields", [{}, {"priority": -5}, {"key": b"other", "priority": -5}])
def test_a_long_prompt_keeps_its_share_under_a_flood_of_short_or_urgent_requests(seed, fields):
    alone, replica = TimedReplica(), TimedReplica(priority_between_keys=True)
    alone_s = alone.run_until_started(alone.add(50_000))
    long = replica.add(50_000)
    short = flood(replica, random.Random(seed), 30, **fields)
    num_keys = 1 + ("key" in fields)
    assert 2 * alone_s < replica.run_until_started(long) < 1.05 * num_keys * alone_s / OLDEST_SHARE
    assert tokens_started(replica, short) > 2 * 50_000


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_of_a_flood_starts_while_shorter_ones_keep_coming(seed):
    replica = TimedReplica()
    first = flood(replica, random.Random(seed), 1, (2000, 8000))
    flood(replica, random.Random(seed), 20, (500, 1500))
    replica.run_until_started(*first, limit_s=20)


@pytest.mark.parametrize("seed", SEEDS)
def test_keys_get_equal_shares_whatever_their_lengths_rates_and_priorities(seed):
    replica, choose = TimedReplica(num_pages=100_000), random.Random(seed)
    floods = [
        flood(replica, choose, 20, (500, 1000), 20_000, key=b"short"),
        flood(replica, choose, 20, (5000, 9000), 100_000, key=b"long"),
        flood(replica, choose, 20, (1000, 3000), 40_000, key=b"urgent", priority=-9),
    ]
    run_for(replica, 20)
    computed = Counter(token_id for step in replica.steps for token_id in step.token_ids)
    shares = [sum(computed[request.prompt[0]] for request in requests) for requests in floods]
    assert max(shares) < 1.1 * min(shares)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_keys_flood_does_not_delay_anothers_turns(seed):
    replica, choose = TimedReplica(), random.Random(seed)
    flood(replica, choose, 10, (100, 500), key=b"flood", priority=-9)
    turns = [replica.add(1024, choose.uniform(second, second + 1), key=b"agent") for second in range(1, 9)]
    replica.run_until_started(*turns)
    assert max(map(replica.first_token_s, turns)) < 2.1 * TARGET_S


@pytest.mark.parametrize(
    ("key", "allowed", "goes_first"), [(b"", False, True), (b"b", False, False), (b"b", True, True)]
)
def test_priority_counts_within_a_key_and_between_keys_only_if_allowed(key, allowed, goes_first):
    replica = TimedReplica(priority_between_keys=allowed)
    usual, urgent = replica.add(20_000), replica.add(30_000, key=key, priority=-1)
    replica.run_until_started(usual, urgent)
    assert (replica.first_token_s(urgent) < replica.first_token_s(usual)) == goes_first


@pytest.mark.parametrize(
    ("streams", "allowed", "victim"),
    [
        ([(b"a", 0), (b"a", 0), (b"a", 0)], False, 2),
        ([(b"a", 1), (b"a", 0), (b"a", 0)], False, 0),
        ([(b"a", -1), (b"a", -2), (b"b", 5)], False, 0),
        ([(b"a", -1), (b"a", -2), (b"b", 5)], True, 2),
    ],
)
def test_preemption_takes_from_the_key_with_the_most_streams_by_priority(streams, allowed, victim):
    replica = TimedReplica(priority_between_keys=allowed, num_pages=3)
    requests = [
        replica.add(50, index / 20, 100, key=key, priority=priority) for index, (key, priority) in enumerate(streams)
    ]
    while not replica.scheduler.preemptions:
        replica.step()
    is_waiting = [replica.scheduler.live[request.id].status is Status.WAITING for request in requests]
    assert is_waiting.index(True) == victim


@pytest.mark.parametrize("key", [b"", b"other"])
def test_turns_pass_a_preempted_request_that_finds_no_room_and_never_keep_it_out(key):
    replica = TimedReplica(num_pages=400)
    hog, victim = replica.add(12_000, max_tokens=3000), replica.add(12_000, 0.5, max_tokens=2000, priority=9)
    while not replica.scheduler.preemptions:
        replica.step()
    assert replica.run_until_started(replica.add(200, key=key)) < TARGET_S
    for second in range(200):  # together they would take all that the first leaves
        replica.add(3000, second, max_tokens=400, key=key, priority=-9)
    paused_at = len(replica.token_times[victim.id])
    while len(replica.token_times[victim.id]) == paused_at:
        replica.step()
    assert replica.now_s < replica.token_times[hog.id][-1] + 5


def test_a_key_owes_nothing_for_the_time_in_which_another_had_no_memory():
    replica = TimedReplica(num_pages=4000)
    first, _ = replica.add(150_000, key=b"b"), replica.add(130_000, 0.01, key=b"a")
    replica.run_until_started(first)
    assert replica.run_until_started(replica.add(10_000, 0.3, key=b"b")) < 1.2


def test_following_another_keys_prompt_wins_it_no_more_turns():
    replica = TimedReplica(num_pages=40_000)
    leader = replica.add(131072, key=b"leader")
    replica.add(10, 0.01, prefix=leader.prompt, key=b"follower")
    alone_s = StepTime(RATES).step_s([40_000], [40_000])
    assert replica.run_until_started(replica.add(40_000, 0.5, key=b"third")) < 3.2 * alone_s
