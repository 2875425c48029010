"""Prefix reuse for a model with recurrent state. The simulated device fails on any state that is not the right one."""

import pytest

from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import PAGE, Device, always_drafting, expected_output, with_drafts


def start(num_checkpoints=16, num_pages=2000, chunk=10, drafts=0):
    limits = with_drafts(Limits(PAGE, num_pages, num_pages * PAGE, chunk, 16, True, num_checkpoints), drafts)
    device = Device(limits)
    return Engine(Scheduler(limits, always_drafting(drafts)), device.launch), device


def cached_tokens(engine, *prompts):
    requests = [Request(str(index), prompt, 3) for index, prompt in enumerate(prompts)]
    outputs = engine.generate(requests).values()
    assert [[token.token_id for token in tokens] for tokens in outputs] == list(map(expected_output, requests))
    return [tokens[0].cached_tokens for tokens in outputs]


@pytest.mark.parametrize("length", range(1, 6 * PAGE))
def test_the_next_turn_reuses_all_whole_pages_of_the_last_prompt(length):
    engine, _ = start()
    prompt = list(range(length))
    assert cached_tokens(engine, prompt) == [0]
    assert cached_tokens(engine, [*prompt, 99], prompt) == [length // PAGE * PAGE, (length - 1) // PAGE * PAGE]


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("reply_tokens", range(2 * PAGE, 4 * PAGE))
def test_the_next_turn_reuses_all_whole_pages_of_the_last_reply_too(reply_tokens, drafts):
    """Its last token was never an input. However long it is, it keeps one checkpoint."""
    engine, _ = start(drafts=drafts)
    first = Request("a", [1] * (PAGE + 1), reply_tokens)
    engine.generate([first])
    assert engine.scheduler.kv_cache.state_blocks_in_use == 2
    history = first.prompt + expected_output(first)
    assert cached_tokens(engine, [*history, 2, 2]) == [(len(history) - 1) // PAGE * PAGE]
    assert cached_tokens(engine, [*first.prompt, 99, 2]) == [PAGE]  # as when a template drops the reasoning


def test_a_checkpoint_costs_no_step():
    engine, device = start(chunk=100)
    engine.generate([Request("a", [1] * (3 * PAGE + 2), 1)])
    assert [(step.query_lens, step.saves) for step in device.launched] == [([3 * PAGE + 2], [(0, 3 * PAGE, 0)])]


def test_a_shared_system_prompt_is_reused_from_its_third_request_on():
    engine, _ = start()
    system = [7] * (3 * PAGE + 1)
    assert [cached_tokens(engine, system + [user] * 9)[0] for user in range(4)] == [0, 0, 3 * PAGE, 3 * PAGE]


def test_another_question_about_a_long_document_reuses_most_of_it():
    engine, _ = start(chunk=100)
    document = list(range(100 * PAGE))
    cached_tokens(engine, document + [1] * 9)
    assert 75 * PAGE <= cached_tokens(engine, document + [2] * 9)[0] <= 100 * PAGE


def test_one_very_long_prompt_leaves_the_other_conversations_their_checkpoints():
    engine, _ = start(num_checkpoints=8, chunk=5 * PAGE)
    conversations = [[index] * (2 * PAGE + 1) for index in range(6)]
    cached_tokens(engine, *conversations)
    cached_tokens(engine, [9] * 1000 * PAGE)
    assert cached_tokens(engine, *conversations) == [2 * PAGE] * 6


@pytest.mark.parametrize("turn_pages", [2, 66])
def test_conversations_that_take_turns_all_keep_their_checkpoint(turn_pages):
    engine, _ = start(num_checkpoints=16, num_pages=5000, chunk=400)
    prompts = [[] for _ in range(11)]
    for turn in range(4):
        for index, last in enumerate(prompts):
            reply = expected_output(Request("", last, 3)) if last else []
            prompts[index] = last + reply + [index] * (turn_pages * PAGE + turn)
            assert cached_tokens(engine, prompts[index]) == [len(last) // PAGE * PAGE]


def test_a_system_prompt_gets_a_checkpoint_among_stale_ones_and_keeps_it():
    engine, _ = start()
    system, strangers = [77] * (3 * PAGE), ([100 + index] * (PAGE + 1) for index in range(99))
    hits = []
    for user in range(12):
        for _ in range(2 if user else 30):
            cached_tokens(engine, next(strangers))
        hits += cached_tokens(engine, system + [user] * 9)
    assert hits == [0, 0] + [3 * PAGE] * 10


def test_more_prompts_in_one_step_than_checkpoints():
    engine, _ = start(num_checkpoints=2, chunk=100)
    prompts = [[index] * (PAGE + 1) for index in range(5)]
    assert [cached_tokens(engine, *prompts) for _ in range(2)] == [[0] * 5, [0, 0, 0, PAGE, PAGE]]


def test_pages_that_were_computed_again_are_as_recent_as_their_prompt():
    """The second turn computes a page of the first again. Were only the first copy known, it would be gone."""
    engine, _ = start(num_pages=9)
    for length in (PAGE + 1, 3 * PAGE + 1):
        engine.generate([Request("a", [1] * length, 1)])
    second = [1] * (2 * PAGE + 2) + [2] * PAGE
    assert cached_tokens(engine, [3] * (2 * PAGE), second) == [0, PAGE]
    cached_tokens(engine, [4] * (4 * PAGE))
    assert cached_tokens(engine, second) == [3 * PAGE]


@pytest.mark.parametrize("other_streams", [0, 1])
def test_the_restore_of_a_request_that_ended_before_its_first_token_spares_the_state_that_arrives_next(other_streams):
    """Beside another stream that restore is in a launched step. Alone, it still waits for one."""
    engine, device = start()
    scheduler, request = engine.scheduler, Request("received", [2] * 3, 5)
    for _ in range(other_streams):
        engine.add(Request("other", [3], 9))
    ended = engine.add(Request("ended", [1], 3))
    ended.paused = True
    plans = [scheduler.plan()]
    scheduler.end(ended)

    received = engine.add(request, receiving=True)
    plans.append(scheduler.plan())
    device.states[received.cache.slot] = list(request.prompt)
    device.memory[received.cache.pages[0]][:3] = [(2, None)] * 3
    scheduler.receive(received, expected_output(request)[0])
    for plan in filter(None, plans):
        scheduler.complete(plan, device.launch(plan.step).wait())
    while engine.step() is not None:
        pass
    assert list(received.tokens) == request.prompt + expected_output(request) and not scheduler.live
