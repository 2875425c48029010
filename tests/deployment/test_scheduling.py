"""The order of work and shared prefixes, through HTTP and in both modes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_ray.ipc.requests import LogitsProcessing, Request
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import PAGE, assert_matches, cached_tokens
from tests.support.deployment import Deployment, small
from tests.support.engines import start
from tests.support.logits_processing import processors


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(None, "glm5_next", max_position_embeddings=8192)


@pytest.fixture(scope="module", params=["colocated", "disaggregated"])
def server(model, tmp_path_factory, request):
    drafting = {"speculative_method": "ngram", "adaptive_speculation": False}
    args = small(model, mode=request.param, tensor_parallel_size=2, max_prefill_tokens=16, **drafting)
    with Deployment(tmp_path_factory.mktemp("server"), args) as server:
        yield server


def test_a_short_turn_passes_a_long_prompt_and_copies_beside_it(model, server):
    request = Request("a", [7, 8, 8, 7], 24, logits_processing=LogitsProcessing(logit_bias={7: 30.0, 8: 30.0}))
    expected = [token.token_id for token in start(model.folder, processors()).generate([request])["a"]]
    with server.stream(random_prompt(8000, 1), 1):
        wait_until(lambda: any(replica["running"] for replica in server.status()["replicas"]), "the long prompt")
        reply = server.complete(request.prompt, 24, logit_bias={"7": 30, "8": 30})
        assert max(replica["kv_tokens_in_use"] for replica in server.status()["replicas"]) >= 8000
    assert reply["choices"][0]["token_ids"] == expected
    wait_until(lambda: server.counter("accepted_draft_tokens"), "an accepted draft")
    server.wait_idle()


def test_parallel_calls_compute_their_prefix_once(model, server):
    prompts = [random_prompt(20 * PAGE, 2) + random_prompt(20, seed) for seed in range(3, 6)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(server.complete, prompts))
    assert sorted(map(cached_tokens, replies)) == [0, 20 * PAGE, 20 * PAGE]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(model, prompt, reply)
    server.wait_idle()
