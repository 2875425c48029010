import dataclasses
import re

import pytest

from glm_ray.api.chat.thinking import thinking_budget
from glm_ray.api.chat.tools import ToolUse
from glm_ray.api.grammars.grammar import Shape, constrain
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.config.settings import Settings
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling
from glm_ray.sampling.logits_processors import LogitsProcessors
from glm_ray.sampling.thinking_budget import Thinking
from glm_ray.worker.pending_output import PendingOutput
from tests.support.checkpoints import random_prompt
from tests.support.engines import start
from tests.support.scripted import tagged_tokenizer

CALL = "<tool_call>f<arg_key>k</arg_key><arg_value>some value</arg_value></tool_call>"


@pytest.fixture(params=["tags are tokens", "tags are text"])
def model(request, checkpoint):
    served = ServedModel.read(Settings(model="tiny"), checkpoint(drafts=True).folder)
    tokenizer = Tokenizer(tagged_tokenizer()) if request.param == "tags are tokens" else Tokenizer.stand_in(301)
    return dataclasses.replace(served, tokenizer=tokenizer)


@pytest.fixture
def engine(model, checkpoint, monkeypatch):
    monkeypatch.setattr(PendingOutput, "done", lambda _: False)  # as a GPU, it is a step ahead
    return lambda **settings: start(checkpoint(drafts=True).folder, LogitsProcessors(301, model.vocabulary), **settings)


def encode(model, text):
    return model.tokenizer.encode(text, False)


def thinker(model, tokens, seed=0, grammar=None):
    """Its free tokens are letters."""
    letters = dict.fromkeys(encode(model, "abcdefgh"), 50.0)
    logits_processing = LogitsProcessing(
        logit_bias=letters, grammar=grammar, thinking_budget=thinking_budget(model, "thinking", tokens)
    )
    sampling = Sampling(1.0, seed=seed)
    return Request(f"{tokens} {seed}", random_prompt(20, seed), 40, sampling, model.chat_stop_ids, logits_processing)


def outputs(running, requests):
    found = running.generate(requests)
    return [[token.token_id for token in tokens] for tokens in found.values()]


DIGITS = Shape("start: /[0-9]{12}/", True, "regex")


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("tags are tokens", DIGITS),
        ("tags are text", None),
        pytest.param("tags are tokens", None, marks=pytest.mark.full),
        pytest.param("tags are text", DIGITS, marks=pytest.mark.full),
    ],
    indirect=["model"],
)
def test_reasoning_is_closed_at_the_budget_however_the_request_is_run(model, engine, shape):
    grammar, budgets = constrain(model, "thinking", ToolUse(), shape)[0], (0, 1, 7, 18)
    requests = [thinker(model, tokens, seed, grammar) for seed, tokens in enumerate(budgets)]
    plain = outputs(running := engine(), requests)
    for tokens, output in zip(budgets, plain, strict=True):
        answer = "\n?[0-9]{12}" if shape else "[a-h]+"
        text = model.vocabulary.decode_str(output[:-1])
        assert re.fullmatch(f"[a-h]{{{tokens}}}</think>{answer}", text)

    crowded = engine(max_total_tokens=64, page_size=8)
    speculating = engine(speculative_tokens=3, adaptive_speculation=False)
    assert outputs(crowded, requests) == outputs(speculating, requests) == plain
    assert crowded.scheduler.preemptions and speculating.scheduler.drafted_tokens

    request, whole = requests[2], plain[2]
    for cut in (1, 6, 7, 8, 10):
        replay = Request("b", request.prompt + whole[:cut], 40 - cut, request.sampling, request.stop_token_ids)
        replay.logits_processing, replay.replayed_tokens = request.logits_processing, cut
        assert outputs(running, [replay]) == [whole[cut:]]


@pytest.mark.parametrize(
    ("model", "drafts"),
    [
        ("tags are tokens", 0),
        ("tags are text", 3),
        pytest.param("tags are tokens", 3, marks=pytest.mark.full),
        pytest.param("tags are text", 0, marks=pytest.mark.full),
    ],
    indirect=["model"],
)
def test_a_budget_alone_processes_logits_only_in_the_steps_near_it(model, engine, drafts):
    running, processed = engine(speculative_tokens=drafts, adaptive_speculation=False), []
    launch = running._launch
    running._launch = lambda step: processed.append(step.processes_logits) or launch(step)

    def run(logits_processing, seed):
        processed.clear()
        return outputs(
            running, [Request("a", [1, 2], 50, Sampling(1.0, seed=seed), logits_processing=logits_processing)]
        )[0]

    tags, closing = {*model.tokenizer.tag_ids.values()}, encode(model, "</think>")
    seed = next(seed for seed in range(20) if not tags & {*run(None, seed)[:20]})
    free = run(None, seed)
    assert run(LogitsProcessing(thinking_budget=thinking_budget(model, "thinking", 51)), seed) == free
    assert not any(processed)
    at = next(at for at in range(20, 0, -1) if model.tokenizer.token_bytes(free[at - 1]).isalnum())
    closed = run(LogitsProcessing(thinking_budget=thinking_budget(model, "thinking", at)), seed)
    assert closed[: at + len(closing)] == free[:at] + closing
    assert len(closing) <= sum(processed) <= len(closing) + 2 + 2 * drafts


def spoken(model, opening, tokens, script):
    """The text of a model that says `script` as far as it is let."""
    thinking, output = Thinking(thinking_budget(model, opening, tokens), model.vocabulary, 0), []
    wanted, was_forced = script if isinstance(script, list) else encode(model, script), False
    while True:
        [forced] = thinking.forced(output, [])
        if forced is None and (was_forced or len(output) == len(wanted)):
            break
        was_forced = forced is not None
        output.append(forced if was_forced else wanted[len(output)])
    for start_at in range(len(output)):  # drafts see the same
        fresh = Thinking(thinking_budget(model, opening, tokens), model.vocabulary, 0)
        expected = [fresh.forced(output[:at], [])[0] for at in range(start_at, min(start_at + 3, len(output)) + 1)]
        fresh = Thinking(thinking_budget(model, opening, tokens), model.vocabulary, 0)
        assert fresh.forced(output[:start_at], output[start_at : start_at + 3]) == expected
    return model.vocabulary.decode_str(output)


@pytest.mark.parametrize(
    ("opening", "tokens", "script", "expected"),
    [
        ("thinking", 12, "ab</think>a long answer that goes on", "ab</think>a long answer that goes on"),
        ("thinking", 3, "ab</think>", "ab</think>"),
        ("fresh", 0, "\n<think>abc", "\n<think></think>"),
        ("fresh", 2, "<think>abc", "<think>ab</think>"),
        ("fresh", 1, "an answer about <think> and more", "an answer about <think> and more"),
        ("thinking", 2, "a🙂b", "a🙂</think>"),
        ("thinking", 16, f"a{CALL}\n{CALL}\n", f"a{CALL}\n{CALL}\n"),
        ("thinking", 16, f"a{CALL} but no", f"a{CALL} b</think>"),
        ("thinking", 30, "<tool_call><name>x</name>" + "x" * 30, None),
        ("thinking", 30, "<tool_call> is a tag" + "x" * 30, None),
    ],
)
def test_where_the_tag_is_forced(model, opening, tokens, script, expected):
    expected = expected or model.vocabulary.decode_str(encode(model, script)[:tokens]) + "</think>"
    assert spoken(model, opening, tokens, script) == expected


def test_bytes_that_never_make_a_character_do_not_lift_the_budget(model):
    assert spoken(model, "thinking", 1, encode(model, "é")[:1] * 30) == "\ufffd" * 9 + "</think>"


def test_an_answer_has_no_budget(model):
    assert thinking_budget(model, "answer", 5) is thinking_budget(model, "continuing", 5) is None
