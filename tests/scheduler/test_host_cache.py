"""What the host cache keeps, and what waits for it. The simulated device fails on any page or state that is wrong."""

from collections import defaultdict

import pytest
from msgspec.structs import replace

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.host_cache import HostLoad, HostStore
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import NAN, PAGE, Copier, Device, always_drafting, expected_output, with_drafts
from tests.support.simulation import is_at_rest

SESSION_PAGES = 10
both_kinds_of_model = pytest.mark.parametrize("has_state", [False, True])


class Replica:
    def __init__(self, has_state, gpu_pages=2 * SESSION_PAGES, host_pages=100, drafts=0, checkpoints=4):
        limits = with_drafts(
            Limits(PAGE, gpu_pages, gpu_pages * PAGE, 64, 4, has_state, checkpoints * has_state), drafts
        )
        limits = replace(limits, num_host_pages=host_pages, host_pages_per_checkpoint=int(has_state))
        self.device = Device(limits)
        self.copier = Copier([self.device], 0, defaultdict(dict), limits)
        scheduler = Scheduler(limits, always_drafting(drafts))
        self.engine = Engine(scheduler, self.device.launch, copier=self.copier)
        self.cache, self.tokens = self.engine.scheduler.kv_cache, defaultdict(list)

    def step(self, copies=(HostLoad, HostStore)):
        self.copier.advance(1000, copies)
        for token in self.engine.step() or ():
            self.tokens[token.request_id].append(token)

    def finish(self, *requests):
        """Returns each one's cached tokens."""
        while self.engine.scheduler.live or self.engine.is_waiting:
            self.step()
        assert is_at_rest(self.cache)
        outputs = [self.tokens.pop(request.id) for request in requests]
        assert [[token.token_id for token in tokens] for tokens in outputs] == list(map(expected_output, requests))
        return [tokens[0].cached_tokens for tokens in outputs]

    def turn(self, history, new_tokens, reply_tokens=1):
        """Extends `history`, and returns how many of its whole pages had to be computed again."""
        reusable_pages = max(0, len(history) - 1) // PAGE
        self.engine.add(request := Request("turn", history + new_tokens, reply_tokens))
        history += new_tokens + expected_output(request)
        return max(0, reusable_pages - self.finish(request)[0] // PAGE)


def start_sessions(replica, count, first=0):
    sessions = [[] for _ in range(count)]
    for new_tokens in [6 * PAGE, PAGE]:
        for index, history in enumerate(sessions, first):
            replica.turn(history, [100 + index] * new_tokens)
    return sessions


@both_kinds_of_model
def test_a_prompt_far_longer_than_the_host_cache_leaves_the_sessions_theirs(has_state):
    replica = Replica(has_state, gpu_pages=400)
    sessions = start_sessions(replica, 9)
    for _ in range(2):  # the second time as a retry
        replica.turn([], [99] * (400 * PAGE - 1))
    assert [replica.turn(history, [1]) for history in sessions] == [0] * 9
    assert replica.cache.host_hit_pages == 9 * 7


@both_kinds_of_model
def test_a_long_prompt_that_gets_a_second_turn_is_a_session(has_state):
    replica, history = Replica(has_state, gpu_pages=40), []
    start_sessions(replica, 20)
    lost_pages = []
    for new_tokens in (30 * PAGE, 1, 1):
        lost_pages.append(replica.turn(history, [1] * new_tokens))
        start_sessions(replica, 6, first=50)
    assert lost_pages[1] > 20 and lost_pages[2] == 0


@both_kinds_of_model
def test_ended_sessions_make_way_for_new_ones(has_state):
    replica = Replica(has_state)
    for generation in range(4):
        sessions = start_sessions(replica, 6, first=6 * generation)
        assert [replica.turn(history, [1]) for history in sessions] == [0] * 6
    assert replica.cache.host.pool.num_evicted > 50


def test_superseded_checkpoints_give_way_before_any_session_does():
    replica = Replica(has_state=True, gpu_pages=40, host_pages=4 * (20 + 12))
    sessions = [[index] * PAGE for index in range(4)]
    for history in sessions:
        replica.turn(history, [1])
    assert {replica.turn(history, [1] * PAGE, PAGE + 1) for _ in range(8) for history in sessions} == {0}


def test_a_prompt_that_goes_back_to_an_earlier_turn_computes_little_again_and_a_system_prompt_nothing():
    replica, system, turns = Replica(has_state=True, gpu_pages=40), [7] * PAGE, []
    start_sessions(replica, 20)
    replica.turn(list(system), [0] * PAGE)
    history = list(system)
    for _ in range(12):
        replica.turn(history, [1] * (PAGE - 1))
        turns.append(list(history))
    start_sessions(replica, 4, first=50)
    assert replica.turn(list(system), [2] * PAGE) == 0
    assert max(replica.turn(earlier, [2]) for earlier in reversed(turns)) == 1


def test_streams_that_run_together_all_keep_their_replies():
    replica, histories = Replica(True, gpu_pages=40, host_pages=400, checkpoints=8), [[index] for index in range(16)]
    for turn in range(3):
        requests = [Request(str(history[0]), history + [9] * PAGE, 2 * PAGE) for history in histories]
        for request in requests:
            replica.engine.add(request)
        assert replica.finish(*requests) == [(len(history) - 1) // PAGE * PAGE for history in histories], turn
        histories = [request.prompt + expected_output(request) for request in requests]


def test_a_long_prompt_that_is_preempted_is_still_a_one_off():
    replica = Replica(has_state=False, gpu_pages=60)
    sessions = start_sessions(replica, 11)
    requests = [Request("older", [1], 3 * PAGE), Request("long", [2] * (58 * PAGE - 1), 2 * PAGE)]
    for request in requests:
        replica.engine.add(request)
    replica.finish(*requests)
    assert replica.engine.scheduler.preemptions
    assert sum(replica.turn(history, [1]) for history in sessions) <= 3  # what the older request has stored


def test_a_reply_is_kept_though_every_checkpoint_on_the_gpu_is_a_live_tip():
    replica = Replica(has_state=True, drafts=2)
    for index in range(16):
        replica.turn(history := [], [index] * (PAGE + 1), PAGE + 1)
        assert replica.turn(history, []) == 0


@both_kinds_of_model
def test_a_stream_goes_on_while_a_prefix_loads_and_while_its_own_pages_are_stored(has_state):
    replica = Replica(has_state)
    history, *_ = start_sessions(replica, 4)
    loading, stream = Request("loading", [*history, 1], 3), Request("stream", [2] * 5, 3 * PAGE)
    replica.engine.add(loading), replica.engine.add(stream)
    for _ in range(4 * PAGE):
        replica.step(copies=())
    assert len(replica.tokens["stream"]) == 3 * PAGE and not replica.tokens["loading"]
    assert replica.finish(loading, stream) == [7 * PAGE, 0]


@both_kinds_of_model
def test_a_preempted_request_resumes_from_the_host(has_state):
    replica = Replica(has_state)
    requests = [Request(name, [ord(name)] * 6 * PAGE, 14 * PAGE) for name in "ab"]
    for request in requests:
        replica.engine.add(request)
    replica.finish(*requests)
    assert replica.engine.scheduler.preemptions == 1 and replica.cache.host_hit_pages == 10
    assert sum(sum(step.query_lens) for step in replica.device.launched) <= 2 * 20 * PAGE + 2  # each token once


def test_a_stream_that_lacks_a_page_waits_for_a_store_and_preempts_nobody():
    replica = Replica(has_state=False, gpu_pages=5)
    requests = [Request("ended", [1] * 2 * PAGE, 1), Request("short", [2], 3), Request("long", [3] * 2 * PAGE, 3)]
    for request in requests:
        replica.engine.add(request)
    for _ in range(5):
        replica.step(copies=())
    assert len(replica.tokens["short"]) > len(replica.tokens["long"]) == 1
    replica.finish(*requests)
    assert replica.engine.scheduler.preemptions == 0


@both_kinds_of_model
def test_what_was_computed_before_the_memory_was_pinned_is_stored_later(has_state):
    replica = Replica(has_state)
    replica.copier.pinned_pages = 0
    replica.engine.add(first := Request("first", [1] * 6 * PAGE, 2 * PAGE + 1))
    replica.step()
    replica.copier.pinned_pages = 100
    replica.finish(first)
    replica.turn([], [2] * (20 * PAGE - 1))
    assert replica.turn(first.prompt + expected_output(first), [1]) == 0 and replica.cache.host_hit_pages == 8


@both_kinds_of_model
def test_a_prefix_whose_request_was_not_finite_leaves_the_host_too(has_state):
    replica = Replica(has_state)
    [history] = start_sessions(replica, 1)
    replica.engine.add(Request("spoilt", [*history, NAN], 1))
    replica.finish()
    assert replica.engine.refused and replica.cache.host.pool.in_use == 0


def test_a_prefix_that_is_spoilt_while_it_loads_is_not_cached_again():
    replica = Replica(has_state=False)
    history, *_ = start_sessions(replica, 4)
    loading = replica.engine.add(Request("loading", [*history, 1], 1))
    replica.step(copies=())
    replica.cache.host.forget(loading.cache.keys)  # as when another request with that prefix is not finite
    replica.engine.abort("loading")
    replica.finish()
    assert replica.turn(history, [1]) == 7


def test_a_reply_that_is_spoilt_at_an_edge_leaves_no_checkpoint():
    replica = Replica(has_state=True)
    sequence = replica.engine.add(Request("spoilt", [1] * (PAGE - 1), 3))
    while sequence.computed < PAGE:
        replica.step()
    replica.cache.taint(sequence.cache)
    replica.engine.abort("spoilt")
    replica.finish()
    assert replica.cache.state_blocks_in_use == 0


@both_kinds_of_model
def test_parallel_calls_of_a_session_load_it_once(has_state):
    replica = Replica(has_state, gpu_pages=40)
    [history, *_] = start_sessions(replica, 9)
    requests, before = [Request(str(index), [*history, index], 3) for index in range(4)], replica.cache.host_hit_pages
    for request in requests:
        replica.engine.add(request)
    assert replica.finish(*requests) == [7 * PAGE] * 4
    assert replica.cache.host_hit_pages - before == 7
