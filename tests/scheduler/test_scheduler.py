import pytest

from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.requests import Request
from glm_ray.kv_cache import keys
from glm_ray.kv_cache.keys import page_key
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import NAN, PAGE, Device, always_drafting, expected_output, with_drafts


def start(num_pages=16, max_num_seqs=4, prefix_cache=True, drafts=0):
    limits = with_drafts(
        Limits(PAGE, num_pages, num_pages * PAGE, 10, max_num_seqs, has_prefix_cache=prefix_cache), drafts
    )
    device = Device(limits)
    return Engine(Scheduler(limits, always_drafting(drafts)), device.launch), device


def cached_tokens(engine, prompt):
    return engine.generate([Request("a", prompt, 1)])["a"][0].cached_tokens


def test_a_chunk_spans_requests_and_running_ones_go_on_meanwhile():
    engine, device = start()
    engine.generate([Request("a", [1] * 4, 4), Request("b", [2] * 19, 1), Request("c", [3] * 8, 1)])
    assert [step.query_lens for step in device.launched] == [[4, 6], [1, 10], [1, 3, 7], [1, 1]]


def test_the_next_step_is_launched_before_this_one_is_read():
    engine, device = start()
    engine.add(Request("a", [1, 2], 5))
    assert engine.step() == []
    assert [token.index for token in engine.step()] == [0]
    assert (device.launched[1].num_fed_back, device.launched[1].token_ids) == (1, [])


def test_a_step_with_drafts_is_launched_before_the_last_ones_are_settled():
    engine, device = start(drafts=2)
    sequence = engine.add(Request("a", [1, 2], 30))
    assert [len(engine.step()) for _ in range(2)] == [0, 1] and sequence.drafts_in_flight == 2
    engine.step()
    assert [(step.query_lens, step.lengths) for step in device.launched[1:]] == [([3], [5]), ([3], [8])]


def test_pages_stay_held_until_the_step_that_writes_them_is_over():
    engine, _ = start()
    sequence = engine.add(Request("a", [1] * 6, 5))
    engine.step()
    engine.scheduler.end(sequence)
    assert engine.scheduler.kv_cache.pool.in_use == 2
    assert engine.step() == []
    assert engine.scheduler.kv_cache.pool.in_use == 0


def test_a_leaked_page_is_noticed_when_the_last_request_ends():
    engine, _ = start()
    engine.scheduler.kv_cache.pool.take_free(1)
    with pytest.raises(RuntimeError, match="1 pages leaked"):
        engine.generate([Request("a", [1] * 6, 5)])


def test_a_hit_needs_the_whole_prefix_and_leaves_a_token_to_compute():
    engine, _ = start()
    a, b = [1] * PAGE, [2] * PAGE
    assert [cached_tokens(engine, prompt) for prompt in (a + b, a + b, [*a, *b, 0], [*b, *b, 0])] == [0, 4, 8, 0]


def test_with_a_draft_layer_a_hit_also_needs_the_token_after_the_page():
    engine, _ = start(drafts=1)
    assert [cached_tokens(engine, [1] * 2 * PAGE + [last]) for last in (7, 7, 8)] == [0, 8, 4]


def test_the_output_is_cached_for_the_next_turn():
    engine, _ = start()
    request = Request("a", [1, 2, 3], 10)
    engine.generate([request])
    assert cached_tokens(engine, [*request.prompt, *expected_output(request), 7]) == 12


def test_the_cache_can_be_turned_off():
    engine, _ = start(prefix_cache=False)
    assert [cached_tokens(engine, [1] * 9) for _ in range(2)] == [0, 0]


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    engine, _ = start(num_pages=6)
    old, recent = [1] * 9, [2] * 9
    for prompt in (old, recent, [3] * 9):
        cached_tokens(engine, prompt)
    assert (cached_tokens(engine, recent), cached_tokens(engine, old[:5])) == (8, 4)


def test_a_request_may_fill_the_whole_pool():
    engine, _ = start(num_pages=4)
    requests = [Request(name, [index] * 3, 13) for index, name in enumerate("abc")]
    outputs = engine.generate(requests)
    assert [[token.token_id for token in tokens] for tokens in outputs.values()] == list(map(expected_output, requests))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize(("request_", "cause"), [(Request("a", [1] * 60, 5), "is 64"), (Request("a", [], 5), "one")])
def test_a_request_that_could_never_run_is_refused(request_, cause):
    with pytest.raises(ValueError, match=cause):
        start()[0].add(request_)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("receiving", [False, True])
def test_with_a_draft_layer_no_key_lacks_the_token_after_its_page(monkeypatch, has_state, receiving):
    keyed = []
    monkeypatch.setattr(keys, "page_key", lambda before, ids: keyed.append(len(ids)) or page_key(before, ids))
    limits = with_drafts(Limits(PAGE, 16, 64, 10, 4, has_state, 4 * has_state), 1)
    engine = Engine(Scheduler(limits), Device(limits).launch)
    sequence = engine.add(Request("a", [1] * (2 * PAGE - 1 + (receiving or has_state)), 9), receiving=receiving)
    engine.step()
    engine.step()
    engine.scheduler.end(sequence)  # with the step that fills a page still in flight
    engine.generate([])
    assert set(keyed) == {PAGE + 1}


@pytest.mark.parametrize(("bad", "cause"), [(Request("b", [1] * 60, 5), "is 64"), (Request("a", [2], 5), "2 times")])
def test_a_batch_with_a_bad_request_adds_none_and_the_next_batch_runs(bad, cause):
    (engine, device), good = start(), Request("a", [1], 5)
    with pytest.raises(ValueError, match=cause):
        engine.generate([good, bad])
    assert not engine.scheduler.live and not device.launched
    assert [token.token_id for token in engine.generate([good])["a"]] == expected_output(good)


def test_a_batch_with_a_refused_request_raises_early_and_the_next_batch_runs():
    (engine, device), good = start(), Request("good", [1], 40)
    with pytest.raises(RequestError, match=r"Request bad: .*not finite") as caught:
        engine.generate([good, Request("bad", [NAN], 5)])
    assert caught.value.cause == "non_finite_logits" and len(device.launched) < 10
    assert not engine.scheduler.live and not engine.refused
    assert [token.token_id for token in engine.generate([good])["good"]] == expected_output(good)


def test_an_aborted_request_gives_no_more_tokens_and_frees_its_id():
    engine, _ = start(max_num_seqs=1)
    for name in ("running", "waiting"):
        engine.add(Request(name, [1, 2], 9))
    engine.step()
    for name in ("running", "waiting", "running", "unknown"):
        engine.abort(name)
    assert engine.step() == [] and engine.step() is None and not engine.scheduler.live
