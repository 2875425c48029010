"""A second policy, to show that the scheduler leaves these choices to it and keeps its limits all the same."""

import random

import pytest

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.policy import FirstComeFirstServed, Turn
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Status
from tests.support.simulated_ranks import PAGE, Device, always_drafting, expected_output, with_drafts

MAX_PREFILL_TOKENS = 10


class ShortestFirst:
    """Its chunks may fill `share` of a step."""

    def __init__(self, share=0.6):
        self._share = share

    def turns(self, prompts):
        ordered = sorted(prompts, key=lambda sequence: sequence.num_unscheduled)
        return [Turn(sequence, self._share) for sequence in ordered]

    def served(self, chunks):
        pass

    def choose_victim(self, running):
        return min(running, key=lambda sequence: sequence.computed)


def start(policy, num_pages=16, has_state=False, drafts=0):
    limits = with_drafts(
        Limits(PAGE, num_pages, num_pages * PAGE, MAX_PREFILL_TOKENS, 4, has_state, 4 * has_state), drafts
    )
    device = Device(limits)
    return Engine(Scheduler(limits, always_drafting(drafts), policy=policy), device.launch), device


@pytest.mark.parametrize(
    ("policy", "query_lens"),
    [(FirstComeFirstServed(), [[10], [10], [3, 4]]), (ShortestFirst(), [[6], [3, 3], [6], [6], [3]])],
)
def test_the_policy_sizes_chunks_and_decides_whether_a_short_prompt_overtakes(policy, query_lens):
    engine, device = start(policy)
    engine.add(Request("long", [1] * 24, 1))
    engine.step()
    engine.add(Request("short", [2] * 3, 1))
    while engine.step() is not None:
        pass
    assert [step.query_lens for step in device.launched] == query_lens


@pytest.mark.parametrize(("policy", "victim"), [(FirstComeFirstServed(), "young"), (ShortestFirst(), "old")])
def test_the_policy_chooses_who_is_preempted(policy, victim):
    engine, _ = start(policy, num_pages=6)
    old = engine.add(Request("old", [1], 12))
    engine.step()
    young = engine.add(Request("young", [2] * 10, 12))
    while not engine.scheduler.preemptions:
        assert engine.step() is not None
    assert [sequence.request.id for sequence in (old, young) if sequence.status is Status.WAITING] == [victim]


def test_a_running_prompt_goes_on_when_one_that_is_put_before_it_finds_no_room():
    engine, device = start(ShortestFirst(), num_pages=8)
    engine.add(Request("long", [1] * 30, 1))
    engine.step()
    engine.add(Request("short", [2] * 3, 1))
    while engine.step() is not None:
        pass
    assert [step.query_lens for step in device.launched] == [[6]] * 5 + [[3]]


@pytest.mark.parametrize(("has_state", "drafts"), [(False, 0), (True, 2)])
def test_outputs_and_limits_hold_under_another_policy(has_state, drafts):
    (engine, device), choose = start(ShortestFirst(share=1), 12, has_state, drafts), random.Random(0)
    requests = [Request(str(index), choose.choices(range(3), k=choose.randint(1, 25)), 20) for index in range(20)]
    outputs = engine.generate(requests).values()
    assert [[token.token_id for token in tokens] for tokens in outputs] == list(map(expected_output, requests))
    assert max(len(step.token_ids) for step in device.launched) == MAX_PREFILL_TOKENS and engine.scheduler.preemptions
