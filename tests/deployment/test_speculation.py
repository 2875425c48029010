"""Speculation through HTTP. The oracle's greedy tokens are also what a server without drafts is held to."""

import json
import os
import signal

import pytest

from tests.support.checkpoints import byte_tokenizer, random_prompt
from tests.support.client import wait_until
from tests.support.comparison import EDGE_LENGTHS, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.engines import generate, start
from tests.support.families import FAMILIES

PROMPTS = [random_prompt(length) for length in EDGE_LENGTHS]
OUTPUT_TOKENS = 18
QUICK = [("glm4_moe", 1, "disaggregated", 1), ("glm4_moe_lite", 3, "colocated", 1)]
OTHER_FAMILIES = [("glm_moe_dsa", 3, "disaggregated", 1), ("glm5_next", 1, "colocated", 1)]
WITHOUT_DRAFTS = [(family, 0, "colocated", 1) for family in FAMILIES]
AT_TP4 = [(family, *shape, 4) for family in FAMILIES for shape in ((1, "colocated"), (3, "disaggregated"))]


def serve(model, scratch, drafts, **settings):
    return Deployment(scratch, small(model, speculative_tokens=drafts, adaptive_speculation=False, **settings))


@pytest.mark.parametrize(
    ("family", "drafts", "mode", "ranks"),
    QUICK + [pytest.param(*case, marks=pytest.mark.full) for case in OTHER_FAMILIES + WITHOUT_DRAFTS + AT_TP4],
)
def test_greedy_tokens_are_unchanged(checkpoint, tmp_path, family, drafts, mode, ranks):
    model = checkpoint(None, family, drafts=True)
    without_drafts = generate(start(model.folder), PROMPTS, OUTPUT_TOKENS)
    plain = [[token.token_id for token in tokens] for tokens in without_drafts]
    with serve(model, tmp_path, drafts, mode=mode, tensor_parallel_size=ranks) as server:
        for clients in (3, len(PROMPTS)):  # cold, and then cached
            replies = server.complete_together(PROMPTS, OUTPUT_TOKENS, clients)
            assert [reply["choices"][0]["token_ids"] for reply in replies] == plain
            for prompt, reply in zip(PROMPTS, replies, strict=True):
                assert_matches(model, prompt, reply)
        server.wait_idle()
        sent_tokens = 2 * OUTPUT_TOKENS * len(PROMPTS)
        wait_until(lambda: server.counter("generation_tokens") == sent_tokens, "each token to be counted once")
        drafted, accepted = server.counter("draft_tokens"), server.counter("accepted_draft_tokens")
        if drafts:
            assert 0.1 * drafted < accepted < 0.9 * drafted
        else:
            assert drafted == accepted == 0


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(None, "glm5_next", drafts=True)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serve(model, tmp_path_factory.mktemp("server"), 3, tensor_parallel_size=2) as server:
        yield server


def test_a_stop_string_holds(server):
    prompt, plain = random_prompt(30), {"logit_bias": {str(token_id): -100 for token_id in range(94, 301)}}
    whole = server.complete(prompt, 10, **plain)["choices"][0]
    text, logprobs = whole["text"], whole["logprobs"]["token_logprobs"]
    for stop in (text[at : at + 2] for at in range(3, 7)):  # at each place in a verify step
        reply = server.complete(prompt, 40, stop=stop, **plain)
        assert reply["choices"][0]["text"] == text[: text.index(stop)]
        assert reply["usage"]["completion_tokens"] == text.index(stop) + 2
        found = reply["choices"][0]["logprobs"]["token_logprobs"]  # in the slot of the one that was just cut short
        assert found and found == pytest.approx(logprobs[: len(found)], abs=1e-3)


def test_a_schema_holds(server):
    schema = {"properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"], "additionalProperties": False}
    body = {"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": {"enable_thinking": False}}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema | {"type": "object"}}}
    body["logit_bias"] = {str(byte_tokenizer().encode(space).ids[0]): -100 for space in " \t\r\n"}  # for short replies
    for seed in range(2):
        message = server.http.post("/v1/chat/completions", json=body | {"seed": seed}).json()["choices"][0]["message"]
        assert json.loads(message["content"]) in ({"a": "x"}, {"a": "y"})


def test_streams_go_on_unchanged_after_a_decode_rank_is_killed(server, model):
    prompt, seeded = random_prompt(30, "killed"), {"temperature": 1.0, "seed": 7}
    expected = [token.token_id for token in generate(start(model.folder), [prompt], 32, **seeded)[0]]
    (hold := server.faults / "hold-decode-1").write_text("54")
    streams = sampled, greedy = [server.start_stream(prompt, 32, **fields) for fields in (seeded, {})]
    wait_until(lambda: all(stream.token_ids for stream in streams), "both to start")
    wait_until(lambda: any(len(stream.token_ids) > 5 for stream in streams), "some verify steps")
    os.kill(server.replicas("decode")[0]["shard_pids"][1], signal.SIGKILL)
    hold.unlink()
    model.assert_greedy(prompt, *greedy.result())
    assert sampled.result()[0] == expected
    wait_until(lambda: server.counter("replays") == 2, "both replays to be counted")
