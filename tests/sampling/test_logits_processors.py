import json
import threading
import time

import numpy as np
import pytest
import torch

from glm_ray.errors import RequestError
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.sampling import structured_output
from glm_ray.worker.pending_output import PendingOutput
from tests.support.checkpoints import random_prompt
from tests.support.engines import start
from tests.support.families import EOS_IDS
from tests.support.logits_processing import GRAMMAR, follows_grammar, greedy_choices, processors, scores_of
from tests.support.simulated_ranks import run_despite_refusals

PROCESSINGS = [
    LogitsProcessing(presence_penalty=2, logit_bias={5: 6.0, 6: 5.5}),
    LogitsProcessing(frequency_penalty=0.7, logit_bias={5: 8.0}),
    LogitsProcessing(presence_penalty=-1.5, frequency_penalty=-0.5),
    LogitsProcessing(repetition_penalty=3, logit_bias={7: -100.0}),
    LogitsProcessing(repetition_penalty=0.5),
    LogitsProcessing(logit_bias={EOS_IDS[1]: 100.0}, min_tokens=9),
]


@pytest.fixture(params=["a step ahead", pytest.param("in step", marks=pytest.mark.full)])
def engine(request, checkpoint, monkeypatch):
    """A GPU is still busy with one step when the next is planned. On CPU a step is done at once."""
    if request.param == "a step ahead":
        monkeypatch.setattr(PendingOutput, "done", lambda _: False)
    return lambda family="glm4_moe", **settings: start(checkpoint(family=family).folder, processors(), **settings)


def ids(tokens):
    return [token.token_id for token in tokens]


def constrained(name, grammar=GRAMMAR, **logits_processing):
    processing = LogitsProcessing(grammar=grammar, **logits_processing)
    return Request(name, random_prompt(9, name), 40, Sampling(1.0, seed=7), EOS_IDS, processing)


@pytest.mark.parametrize(("engine", "pool_tokens"), [("in step", 1024), ("a step ahead", 96)], indirect=["engine"])
def test_penalties_biases_and_min_tokens_choose_as_the_oracle_does(engine, checkpoint, monkeypatch, pool_tokens):
    monkeypatch.setattr("glm_ray.sampling.sampler.RESAMPLED_TOKENS_AT_ONCE", 4)
    model, running = checkpoint(), engine(max_total_tokens=pool_tokens, page_size=8)
    requests = [
        Request(str(index), random_prompt(20, index), 30, stop_token_ids=EOS_IDS[1:2], logits_processing=processing)
        for index, processing in enumerate([None, *PROCESSINGS])
    ]
    outputs = running.generate(requests)
    assert bool(running.scheduler.preemptions) == (pool_tokens == 96)
    for request in requests:
        output = ids(outputs[request.id])
        plain = greedy_choices(model, request.prompt, output, LogitsProcessing())
        assert output == greedy_choices(
            model, request.prompt, output, request.logits_processing or LogitsProcessing(), EOS_IDS[1:2]
        )
        assert (output != plain) == bool(request.logits_processing)
        chosen = model.logprobs(request.prompt, output)[range(len(output)), output]
        assert [token.logprob for token in outputs[request.id]] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert len(outputs["6"]) == 10


def test_a_replay_has_its_logits_processed_as_its_first_attempt_had(engine):
    running = engine()
    for processing in [*PROCESSINGS, LogitsProcessing(grammar=GRAMMAR)]:
        prompt, sampling = random_prompt(20), Sampling(1.0, seed=3)
        whole = ids(running.generate([Request("a", prompt, 30, sampling, EOS_IDS, processing)])["a"])
        replay = Request("b", prompt + whole[:6], 24, sampling, EOS_IDS, processing, replayed_tokens=6)
        assert ids(running.generate([replay])["b"]) == whole[6:]


@pytest.mark.parametrize("slow_s", [1.0, -1.0])
def test_grammars_hold_and_leave_other_streams_as_they_were(engine, monkeypatch, slow_s):
    monkeypatch.setattr(structured_output, "_SLOW_MASK_S", slow_s)
    running, plain = engine(max_total_tokens=96, page_size=8), Request("plain", [1, 2, 3], 60, Sampling(1.0, seed=1))
    alone = [ids(running.generate([request])[request.id]) for request in (plain, constrained("a"))]
    outputs = running.generate([plain, *map(constrained, "abc"), constrained("d", min_tokens=30)])
    assert [ids(outputs["plain"]), ids(outputs["a"])] == alone and running.scheduler.preemptions
    assert all(follows_grammar(ids(outputs[name])) for name in "abcd")


def test_a_quick_grammar_loses_no_step(engine, monkeypatch):
    monkeypatch.setattr(structured_output, "_SLOW_MASK_S", 1.0)
    running = engine()
    running.add(Request("plain", [1], 500))
    sequence, made = running.add(constrained("a")), []
    while not sequence.has_ended:
        made += [token.request_id for token in running.step() or ()]
    assert made[made.index("a") :].count("plain") <= made.count("a") == 26


def test_other_streams_go_on_while_a_grammar_compiles(engine, monkeypatch):
    compiled, matcher = threading.Event(), structured_output.LLMatcher
    monkeypatch.setattr(
        structured_output, "LLMatcher", lambda *args, **kwargs: compiled.wait() and matcher(*args, **kwargs)
    )
    running = engine()
    waiting, plain = running.add(constrained("a")), running.add(Request("plain", [1], 20))
    while running.step() is not None:
        pass
    assert (plain.num_output, waiting.num_output, running.is_waiting) == (20, 0, True)
    compiled.set()
    while running.step() is not None or running.is_waiting:
        pass
    assert follows_grammar(waiting.tokens[9:])


def test_a_grammar_compiles_once_and_not_at_all_for_requests_that_have_ended(engine, monkeypatch):
    free, compile_, sources = threading.Event(), structured_output._compile, []

    def slowly(tokenizer, source):
        sources.append(source)
        assert source == GRAMMAR or free.wait(60)
        return compile_(tokenizer, source)

    monkeypatch.setattr(structured_output, "_compile", slowly)
    running = engine()
    running.generate([constrained("first")])
    dropped = [running.add(constrained(str(index), f'start: "{index % 10}"')) for index in range(30)]
    known = running.add(constrained("known"))
    while not known.has_ended:  # while every compiler is busy
        running.step()
    for sequence in dropped:
        running.scheduler.end(sequence)
    running.step()
    free.set()
    assert len(running.generate([constrained("again", 'start: "9"')])["again"]) == 2
    assert follows_grammar(known.tokens[9:]) and len(sources) == 1 + 4 + 1


def test_600_optional_properties_are_not_too_many(engine):
    schema = {"properties": {f"p{index}": {"const": 1} for index in range(600)}, "type": "object"}
    running = engine()
    assert running.generate([constrained("a", f"start: %json {json.dumps(schema)}")])["a"]


def test_a_grammar_with_slow_masks_holds_up_the_step_only_once(engine, monkeypatch):
    consume, inline = structured_output.Grammar.consume, []

    def slowly(grammar, tokens):
        inline.append(threading.current_thread() is threading.main_thread())
        until_s = time.thread_time() + 0.01
        while time.thread_time() < until_s:
            pass
        consume(grammar, tokens)

    monkeypatch.setattr(structured_output.Grammar, "consume", slowly)
    assert follows_grammar(ids(engine().generate([constrained("a")])["a"]))
    assert (sum(inline), len(inline)) == (1, 26)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_grammar_that_fails_ends_only_its_own_request(engine, monkeypatch, is_late):
    consume = structured_output.Grammar.consume
    monkeypatch.setattr(
        structured_output.Grammar,
        "consume",
        lambda grammar, tokens: consume(grammar, [0] if grammar.position == 12 else tokens),
    )
    running = engine()
    requests = [constrained("a", GRAMMAR if is_late else "start: none"), Request("plain", [1], 9)]
    outputs = run_despite_refusals(running, requests)
    assert [len(tokens) for tokens in outputs.values()] == [4 * is_late, 9] and not running.scheduler.live
    [refusal] = running.refused
    assert refusal.request_id == "a" and ("doesn't satisfy" if is_late else "none") in refusal.reason
    with pytest.raises(RequestError, match=r"Request a: The grammar .* failed"):
        running.generate(requests)
    assert not running.scheduler.live


@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_prompts_are_scored_in_chunks_and_whatever_is_cached(engine, checkpoint, family):
    model, running = checkpoint(family=family), engine(family, max_prefill_tokens=150)
    prompts = [random_prompt(length) for length in (200, 2, 101, 70)]
    running.generate([Request("warm", prompts[0], 1)])
    counts = [3, 0, 1, 20]
    requests = [Request(str(index), prompts[index], 2, prompt_logprobs=count) for index, count in enumerate(counts)]
    outputs = running.generate([Request("beside", [1], 9), Request("one", [1], 1, prompt_logprobs=1), *requests])
    assert outputs["one"][0].prompt_scores == outputs["beside"][0].prompt_scores == outputs["0"][1].prompt_scores == b""
    for request, prompt in zip(requests, prompts, strict=True):
        scores, expected = scores_of(outputs[request.id][0], prompt), model.logprobs(prompt[:1], prompt[1:])
        chosen, top = expected[range(len(prompt) - 1), prompt[1:]][:, None], expected.topk(request.prompt_logprobs)
        np.testing.assert_allclose(scores[:, :, 1], torch.cat([chosen, top.values], 1), atol=1e-3)
        np.testing.assert_allclose(expected.gather(1, torch.tensor(scores[:, 1:, 0]).long()), top.values, atol=1e-3)
        np.testing.assert_allclose(scores[:, 0, 0], (expected >= chosen).sum(1), atol=1)
        assert (scores[:, 0, 0] == (expected >= chosen).sum(1).numpy()).mean() > 0.9


def test_a_prompt_that_is_preempted_halfway_is_scored_once(engine):
    running, prompt = engine(max_total_tokens=64, page_size=8, max_prefill_tokens=4), random_prompt(47)
    request = Request("a", prompt, 1, prompt_logprobs=0)
    disturbed = running.generate([Request("older", [1] * 13, 30), request])["a"][0]
    assert running.scheduler.preemptions
    alone = running.generate([request])["a"][0]
    np.testing.assert_allclose(scores_of(disturbed, prompt)[..., 1], scores_of(alone, prompt)[..., 1], atol=1e-4)
