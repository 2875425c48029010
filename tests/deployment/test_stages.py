"""Replicas of several stages against transformers. Each feature's own file has its case with stages too."""

import os
import signal
from itertools import product

import pytest

from glm_ray.admission import ledger
from glm_ray.config.parallel import FastPaths
from tests.support.checkpoints import damaged_copy, random_prompt
from tests.support.client import wait_until
from tests.support.comparison import CHUNK, EDGE_LENGTHS, PAGE, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.engines import generate, start
from tests.support.families import FAMILIES, SIX_LAYERS, full_unless
from tests.support.served_comparison import compare_over_http


def staged(model, stages=2, **args):
    return small(model, **{"mode": "colocated", "pipeline_parallel_size": stages} | args)


def drafting(method):
    return {"speculative_method": method, "speculative_tokens": 3, "adaptive_speculation": False} if method else {}


@pytest.mark.parametrize(
    ("family", "stages", "more"),
    [
        *(full_unless(family == "glm_moe_dsa", family, 3, {}) for family in FAMILIES),
        *(full_unless(False, family, 2, {"tensor_parallel_size": 2}) for family in FAMILIES),
        full_unless(False, "glm_moe_dsa", 2, {"tensor_parallel_size": 2, "context_parallel_size": 2}),
        full_unless(False, "glm5_next", 2, {"mode": "disaggregated"}),
    ],
    ids=str,
)
def test_equals_transformers(checkpoint, tmp_path, family, stages, more):
    model = checkpoint(None, family, num_hidden_layers=6, **SIX_LAYERS[family])
    with Deployment(tmp_path, staged(model, stages, **more)) as server:
        compare_over_http(server, model)


@pytest.mark.parametrize(
    ("family", "method", "graphs"),
    [
        full_unless(case == ("glm4_moe", "mtp", True), *case)
        for case in product(FAMILIES, [None, "mtp", "ngram"], [False, True])
    ],
)
def test_drafts_and_the_padding_of_graphs_change_no_token(checkpoint, tmp_path, family, method, graphs):
    model, prompts = checkpoint(None, family, drafts=True), [random_prompt(length) for length in EDGE_LENGTHS]
    server = Deployment(tmp_path, staged(model, max_num_seqs=7, max_model_len=160, **drafting(method)))
    if graphs:
        (server.faults / "graphs").touch()
    with server:
        for _ in ("cold", "cached"):
            for prompt, reply in zip(prompts, server.complete_together(prompts, PAGE + 5), strict=True):
                assert_matches(model, prompt, reply)
        server.wait_idle()
        if method:
            wait_until(lambda: server.counter("draft_tokens") > 5, "drafts to be counted", 5)
        if method == "mtp":
            assert server.counter("accepted_draft_tokens") > 0.1 * server.counter("draft_tokens")


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_an_overlapped_pass_crosses_a_cut(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(FastPaths, "wanted", lambda *_: FastPaths(overlap_all_reduce=True))
    model, prompt = checkpoint(None, family), random_prompt(2 * CHUNK + 27)
    server = Deployment(tmp_path, staged(model, tensor_parallel_size=2))
    (server.faults / "overlap-from").write_text("24")
    with server:
        (server.faults / "overlapped").unlink(missing_ok=True)
        assert_matches(model, prompt, server.complete(prompt))
        assert (server.faults / "overlapped").exists()


@pytest.mark.full
@pytest.mark.parametrize("family", ["glm4_moe", "glm5_next"])
def test_a_nan_from_the_first_stage_fails_one_request_and_spoils_no_page_of_the_next(checkpoint, tmp_path, family):
    model, bad_id = checkpoint(None, family), 298
    folder = damaged_copy(model.folder, tmp_path, "embed_tokens.weight", (bad_id, 0))
    with Deployment(tmp_path, staged(model, max_total_tokens=4 * PAGE) | {"model": str(folder)}) as server:
        response = server.http.post("/v1/completions", json=server.body([bad_id] * (3 * PAGE + 9)))
        assert response.status_code == 500 and "not finite" in response.text
        assert_matches(model, [1, 2, 3], server.complete([1, 2, 3]))
        server.wait_idle()


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(None, "glm5_next", drafts=True)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    args = staged(model, max_total_tokens=12 * PAGE, **drafting("mtp"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 1)
        with Deployment(tmp_path_factory.mktemp("server"), args, silence_timeout_s=3) as server:
            yield server


def test_preempted_sampled_and_penalised_streams_go_on_as_on_one_stage(server, model):
    prompts, fields = [random_prompt(PAGE + 3, seed) for seed in range(4)], {"temperature": 1.0, "seed": 7}
    fields |= {"presence_penalty": 1.5, "logit_bias": {"5": 3}}
    replies = server.complete_together(prompts, 3 * PAGE, **fields)
    server.wait_idle()
    assert server.counter("preemptions") > 0
    with Deployment(server.faults, small(model, mode="colocated")) as alone:
        expected = alone.complete_together(prompts, 3 * PAGE, **fields)
    for reply, other in zip(replies, expected, strict=True):
        assert reply["choices"][0]["token_ids"] == other["choices"][0]["token_ids"]


def test_a_schema_holds_after_a_prompt_of_several_chunks(server):
    shaped = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 9, "b" * 9]}}}
    prompts = [random_prompt(length, "shaped") for length in (3, 2 * CHUNK + 5)]
    for reply in server.complete_together(prompts, 20, ignore_eos=False, response_format=shaped):
        assert reply["choices"][0]["text"] in (f'"{"a" * 9}"', f'"{"b" * 9}"')


def test_a_prompt_is_scored(server, model):
    prompt = random_prompt(2 * CHUNK + 5, "scored")
    found = server.complete(prompt, 1, echo=True)["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)]
    expected = model.logprobs(prompt[:1], prompt[1:])[range(len(prompt) - 1), prompt[1:]]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_cancel_between_the_stages_frees_everything(server, model):
    prompt = random_prompt(3 * CHUNK, "cancelled")
    (hold := server.faults / "hold-decode-1").write_text(str(2 * CHUNK))
    with server.unread_request(prompt, 5):
        wait_until(lambda: server.replicas()[0]["kv_tokens_in_use"], "the prompt to begin")
    wait_until(lambda: server.counter("cancelled_requests"), "the cancel")
    hold.unlink()
    server.wait_idle()
    assert_matches(model, prompt, server.complete(prompt))


@pytest.mark.parametrize(
    ("rank", "blow"),
    [(1, signal.SIGKILL), full_unless(False, 0, signal.SIGKILL), full_unless(False, 1, signal.SIGSTOP)],
)
def test_a_stream_is_replayed_when_a_rank_of_either_stage_dies_or_freezes(server, model, rank, blow):
    prompt, seeded = random_prompt(30, "killed"), {"temperature": 1.0, "seed": 7}
    expected = [token.token_id for token in generate(start(model.folder), [prompt], 32, **seeded)[0]]
    replays, (replica,) = server.counter("replays"), server.replicas()
    (hold := server.faults / "hold-decode-1").write_text("44")
    stream = server.start_stream(prompt, 32, **seeded)
    wait_until(lambda: len(stream.token_ids) > 5, "some verify steps")
    os.kill(replica["shard_pids"][rank], blow)
    hold.unlink()
    assert stream.result()[0] == expected
    wait_until(lambda: server.counter("replays") == replays + 1, "the replay to be counted")
