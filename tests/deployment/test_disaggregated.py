"""One TP4 prefill replica and one TP4 decode replica, undisturbed and with faults in their steps and transfers."""

import re
import time

import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import events, wait_until
from tests.support.comparison import CHUNK, PAGE, assert_matches
from tests.support.deployment import Deployment, small
from tests.support.served_comparison import compare_over_http

POOL_TOKENS = 640
SEEDED = {"temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("block")  # whose blocks don't divide evenly between four ranks


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    args = small(model, tensor_parallel_size=4, served_model_name="tiny", max_total_tokens=POOL_TOKENS)
    with Deployment(tmp_path_factory.mktemp("server"), args) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.recover()


def replica(server, role):
    return server.replicas(role)[0]


def test_status_describes_both_replicas(server):
    described = [(replica["role"], replica["kv_tokens_total"]) for replica in server.replicas()]
    assert described == [("prefill", POOL_TOKENS), ("decode", POOL_TOKENS)]
    assert len({pid for replica in server.replicas() for pid in replica["shard_pids"]}) == 8
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "tiny"


def test_ranks_listen_on_their_hosts_address_only(server):
    ranks = [psutil.Process(pid) for replica in server.replicas() for pid in replica["shard_pids"]]
    listening = {link.laddr.ip for rank in ranks for link in rank.net_connections() if link.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_equals_transformers(server, model):
    compare_over_http(server, model)


def test_dropping_one_transferred_page_on_one_rank_fails_the_comparison(server, model):
    prompt = random_prompt(5 * PAGE, "dropped")
    (server.faults / "drop-page-2").touch()
    reply = server.complete(prompt, 8)
    assert not (server.faults / "drop-page-2").exists()
    with pytest.raises(AssertionError):
        assert_matches(model, prompt, reply)


def test_pages_move_before_the_last_chunk_ends(server, model):
    prompt, before = random_prompt(2 * CHUNK + 9, "overlap"), replica(server, "decode")["kv_tokens_received"]
    (server.faults / "hold-prefill-0").write_text(str(len(prompt)))
    stream = server.start_stream(prompt)
    wait_until(lambda: replica(server, "decode")["kv_tokens_received"] == before + 2 * CHUNK, "two chunks' pages")
    assert not stream.token_ids
    (server.faults / "hold-prefill-0").unlink()
    model.assert_greedy(prompt, *stream.result())


def test_the_first_token_does_not_wait_for_the_transfer_but_the_second_waits_for_every_rank(server, model):
    prompt = random_prompt(20, "held")
    (server.faults / "hold-read-3").touch()
    stream = server.start_stream(prompt, 4)
    wait_until(lambda: stream.token_ids, "the first token")
    time.sleep(1)  # for a second token that must not come
    assert len(stream.token_ids) == 1
    (server.faults / "hold-read-3").unlink()
    model.assert_greedy(prompt, *stream.result())


def test_a_delayed_rank_changes_nothing(server, model):
    for name in ("slow-prefill-3", "slow-decode-1"):
        (server.faults / name).write_text("0.1")
    prompt = random_prompt(2 * CHUNK + 3, "delayed")
    assert_matches(model, prompt, server.complete(prompt))


def test_a_schema_a_penalty_and_prompt_logprobs_hold_across_the_transfer_and_a_replay(server, model):
    prompt = random_prompt(CHUNK + 5, "processed")
    shaped = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[a-c]{8}$"}}}
    fields = {"response_format": shaped, "frequency_penalty": 2, "ignore_eos": False, "echo": True} | SEEDED
    [undisturbed] = server.complete(prompt, 30, **fields)["choices"]
    assert re.search('"[a-c]{8}"$', undisturbed["text"]) and undisturbed["finish_reason"] == "stop"
    expected = model.logprobs(prompt[:1], prompt[1:])[range(len(prompt) - 1), prompt[1:]].tolist()
    assert undisturbed["logprobs"]["token_logprobs"][1 : len(prompt)] == pytest.approx(expected, abs=1e-3)

    (server.faults / "hold-read-1").touch()
    with server.stream(prompt, 30, **fields) as response:
        chunks = events(response)
        choices = [next(chunks)["choices"][0]]
        (server.faults / "fail-once-1").touch()
        (server.faults / "hold-read-1").unlink()
        choices += [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == undisturbed["text"]
    assert not (server.faults / "fail-once-1").exists()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "value", "role", "reached"),
    [
        ("hold-prefill-2", 2 * CHUNK, "prefill", "running"),
        ("hold-read-1", 0, "decode", "kv_tokens_in_use"),
        ("hold-decode-3", 110, "decode", "kv_tokens_in_use"),
    ],
    ids=["mid-chunk", "mid-transfer", "decoding"],
)
def test_a_disconnect_frees_everything(server, fault, value, role, reached, stream):
    (server.faults / fault).write_text(str(value))
    (server.faults / "slow-decode-0").write_text("0.2")  # left alone, the request would run for 80 s
    with server.unread_request(random_prompt(100, f"{fault} {stream}"), 400, stream=stream):
        wait_until(lambda: replica(server, role)[reached], "the request to get there")
        with server.unread_request(random_prompt(100, "queued"), 400, stream=stream):
            wait_until(lambda: server.status()["queued"], "the second request to queue")
        wait_until(lambda: not server.status()["queued"], "the queue to empty")
    wait_until(lambda: not replica(server, "decode")["kv_tokens_reserved"], "the reservation to go")
    (server.faults / fault).unlink()
    server.wait_idle()


def test_a_transfer_that_keeps_failing_fails_one_request_and_caches_nothing(server, model):
    prompt = random_prompt(3 * PAGE, "failed")
    (server.faults / "fail-read-1").touch()
    response = server.http.post("/v1/completions", json=server.body(prompt))
    assert response.status_code == 503 and "a planted fault" in response.json()["error"]["message"]
    server.wait_idle()
    (server.faults / "fail-read-1").unlink()
    assert_matches(model, prompt, server.complete(prompt))
