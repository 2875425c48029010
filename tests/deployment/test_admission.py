"""Requests that share a small pool: batched, queued or refused, and under an Admission that is replaced."""

from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.deployment import Deployment, small

POOL_TOKENS = 640
SEEDED = {"temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint()


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("server"), small(model, max_total_tokens=POOL_TOKENS)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.recover()


def replica_ids(server):
    return [replica["id"] for replica in server.replicas()]


def test_a_seed_draws_the_same_alone_in_a_batch_and_from_the_cache(server):
    def draw(seed):
        reply = server.complete(random_prompt(40, "seeded"), 12, temperature=1.5, top_p=0.9, top_k=50, seed=seed)
        return reply["choices"][0]["token_ids"]

    alone = draw(7)
    with ThreadPoolExecutor() as pool:
        batch = list(pool.map(draw, [8, 7, 9, 7]))
    assert batch[1] == batch[3] == alone
    assert alone != batch[0] != batch[2]


def test_the_status_names_the_release(server):
    assert server.status()["version"] == metadata.version("glm-ray")


def test_more_than_fits_is_queued_and_then_served(server, model):
    prompts = [random_prompt(200, index) for index in range(6)]
    (server.faults / "hold-decode-0").write_text("1")
    streams = [server.start_stream(prompt) for prompt in prompts]
    wait_until(lambda: server.status()["queued"] == 3, "three requests to queue")
    wait_until(lambda: server.replicas("decode")[0]["kv_tokens_reserved"] == 3 * 208, "the others to be admitted")
    (server.faults / "hold-decode-0").unlink()
    for prompt, stream in zip(prompts, streams, strict=True):
        model.assert_greedy(prompt, *stream.result())


def test_the_context_is_refused_when_full_and_served_to_its_end(server):
    response = server.http.post("/v1/completions", json=server.body([1] * 512, 1))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert server.complete([1] * 500, 13)["usage"]["total_tokens"] == 512


def test_a_new_admission_takes_over_what_runs_and_what_waits(server, model):
    ids, prompts = replica_ids(server), [random_prompt(300, seed) for seed in range(3)]
    (hold := server.faults / "hold-decode-0").write_text("305")

    def has_two_running_and_one_queued():
        reserved = [replica["kv_tokens_reserved"] for replica in server.replicas("decode")]
        return reserved == [POOL_TOKENS] and server.status()["queued"] == 1

    seeded = server.start_stream(prompts[0], 20, **SEEDED)
    streams = [server.start_stream(prompt, 20) for prompt in prompts[1:]]
    wait_until(has_two_running_and_one_queued, "the pool to fill")
    server.replace_admission()
    wait_until(has_two_running_and_one_queued, "the new Admission to know as much")
    hold.unlink()
    for prompt, stream in zip(prompts[1:], streams, strict=True):
        model.assert_greedy(prompt, *stream.result())
    assert seeded.result()[0] == server.streamed(prompts[0], 20, **SEEDED)[0]
    assert replica_ids(server) == ids
