"""One TP4 prefill replica and one TP4 decode replica, undisturbed and then under faults."""

import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from glm_ray.ipc.transport import SILENCE_TIMEOUT_S
from tests.support.checkpoints import random_prompt
from tests.support.comparison import CHUNK, PAGE, SMALL_SIZES, assert_matches, cached_tokens, compare_over_http
from tests.support.server import Server, events, serve_config, wait_until

POOL_TOKENS = 640
SEEDED = {"temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint()


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    args = SMALL_SIZES | {"model": str(model.folder), "served_model_name": "tiny", "max_total_tokens": POOL_TOKENS}
    patient = [{"name": "Admission", "user_config": {"max_queue_seconds": 200}}]
    with Server(tmp_path_factory.mktemp("server"), serve_config(args, patient)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Every test must leave the server ready, and holding nothing."""
    yield shared_server
    for fault in shared_server.faults.iterdir():
        fault.unlink()
    wait_until(lambda: shared_server.http.get("/ready").status_code == 200, "readiness", 180)
    shared_server.wait_idle()


def replica(server, role):
    return server.replicas(role)[0]


@contextmanager
def request_in_flight(server, prompt, max_tokens, **fields):
    """The client hangs up at the end of the block, without reading anything."""
    request = server.http.build_request("POST", "/v1/completions", json=server.body(prompt, max_tokens, **fields))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(request.content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
        connection.sendall(head.encode() + request.content)
        yield


def test_status_describes_both_replicas(server):
    replicas = server.replicas()
    assert [(each["role"], each["kv_tokens_total"]) for each in replicas] == [("prefill", 640), ("decode", 640)]
    pids = {pid for each in replicas for pid in each["shard_pids"]}
    assert len(pids) == 8 and all("Shard" in " ".join(psutil.Process(pid).cmdline()) for pid in pids)
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "tiny"


def test_shards_listen_on_the_nodes_address_only(server):
    shards = [psutil.Process(pid) for each in server.replicas() for pid in each["shard_pids"]]
    listening = {link.laddr.ip for each in shards for link in each.net_connections() if link.status == "LISTEN"}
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
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.complete, prompt)
        wait_until(lambda: replica(server, "decode")["kv_tokens_received"] == before + 2 * CHUNK, "two chunks' pages")
        assert not reply.done()
        (server.faults / "hold-prefill-0").unlink()
    assert_matches(model, prompt, reply.result())


def test_the_first_token_does_not_wait_for_the_transfer_but_the_second_waits_for_every_rank(server, model):
    prompt = random_prompt(20, "held")
    (server.faults / "hold-read-3").touch()
    with server.stream(prompt, 4) as response, ThreadPoolExecutor() as pool:
        chunks = events(response)
        choices = [next(chunks)["choices"][0]]
        rest = pool.submit(list, chunks)
        with pytest.raises(TimeoutError):
            rest.result(timeout=1)
        (server.faults / "hold-read-3").unlink()
        choices += [chunk["choices"][0] for chunk in rest.result()]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]
    model.assert_greedy(prompt, [token for choice in choices for token in choice["token_ids"]], logprobs)


def test_a_delayed_rank_changes_nothing(server, model):
    for name in ("slow-prefill-3", "slow-decode-1"):
        (server.faults / name).write_text("0.2")
    prompt = random_prompt(2 * CHUNK + 3, "delayed")
    assert_matches(model, prompt, server.complete(prompt))


def test_a_step_that_is_longer_than_the_silence_of_a_dead_rank_kills_nothing(server, model):
    pids, prompt = [each["shard_pids"] for each in server.replicas()], random_prompt(9, "long step")
    (server.faults / "slow-prefill-1").write_text(str(SILENCE_TIMEOUT_S + 4))
    assert_matches(model, prompt, server.complete(prompt))
    assert [each["shard_pids"] for each in server.replicas()] == pids


def test_a_seed_draws_the_same_alone_in_a_batch_and_from_the_cache(server):
    def draw(seed):
        reply = server.complete(random_prompt(40, "seeded"), 12, temperature=1.5, top_p=0.9, top_k=50, seed=seed)
        return reply["choices"][0]["token_ids"]

    alone = draw(7)
    with ThreadPoolExecutor() as pool:
        batch = list(pool.map(draw, [8, 7, 9, 7]))
    assert batch[1] == batch[3] == alone
    assert alone != batch[0] != batch[2]


def test_steering_and_prompt_logprobs_hold_across_the_hand_over_and_a_replay(server, model):
    prompt = random_prompt(2 * CHUNK + 5, "steered")
    shaped = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[a-c]{20}$"}}}
    fields = {"response_format": shaped, "frequency_penalty": 2, "ignore_eos": False, "echo": True} | SEEDED
    [undisturbed] = server.complete(prompt, 30, **fields)["choices"]
    assert re.search('"[a-c]{20}"$', undisturbed["text"]) and undisturbed["finish_reason"] == "stop"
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


def test_more_than_fits_is_queued_and_then_served(server, model):
    prompts = [random_prompt(200, index) for index in range(6)]
    (server.faults / "hold-decode-0").write_text("1")
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(server.complete, prompts)
        wait_until(lambda: server.http.get("/status").json()["queued"] == 3, "three requests to queue")
        assert replica(server, "decode")["kv_tokens_reserved"] == 3 * 208
        (server.faults / "hold-decode-0").unlink()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(model, prompt, reply)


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
    with request_in_flight(server, random_prompt(100, f"{fault} {stream}"), 400, stream=stream):
        wait_until(lambda: replica(server, role)[reached], "the request to get there")
        with request_in_flight(server, random_prompt(100, "queued"), 400, stream=stream):
            wait_until(lambda: server.http.get("/status").json()["queued"], "the second request to queue")
        wait_until(lambda: not server.http.get("/status").json()["queued"], "the queue to empty", 5)
    wait_until(lambda: not replica(server, "decode")["kv_tokens_reserved"], "the reservation to go", 5)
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


def test_bad_input_is_a_400_through_serve(server):
    response = server.http.post("/v1/completions", json=server.body([1] * 512, 1))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert server.complete([1] * 500, 13)["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("role", "rank", "end"),
    [
        ("decode", 2, signal.SIGSTOP),
        ("prefill", 0, signal.SIGKILL),
        pytest.param("decode", 0, signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param("decode", 2, signal.SIGKILL, marks=pytest.mark.full),
        pytest.param("prefill", 3, signal.SIGSTOP, marks=pytest.mark.full),
    ],
)
def test_streams_outlive_a_dead_or_frozen_shard_and_equal_undisturbed_ones(server, model, role, rank, end):
    other_role = {"prefill": "decode", "decode": "prefill"}[role]
    victim, other = replica(server, role), replica(server, other_role)
    (server.faults / f"hold-{role}-{rank}").write_text("60" if role == "prefill" else "90")
    prompt = random_prompt(70, f"{role} {rank}")
    with ThreadPoolExecutor() as pool:
        greedy, seeded = (pool.submit(server.streamed, prompt, 40, **fields) for fields in ({}, SEEDED))
        wait_until(lambda: replica(server, "decode")["kv_tokens_reserved"] == 2 * 112, "both to be admitted")
        time.sleep(3 * (role == "decode"))  # so that some tokens have been sent
        replays, ended_at_s = server.log.count("Replaying as"), time.monotonic()
        os.kill(victim["shard_pids"][rank], end)
        (server.faults / f"hold-{role}-{rank}").unlink()
        wait_until(lambda: server.log.count("Replaying as") >= replays + 2, "both to be replayed", 15)
        print(f"replayed after {time.monotonic() - ended_at_s:.1f} s")
        wait_until(lambda: server.http.get("/ready").status_code == 503, "/ready to say so", 5)
        newcomer = pool.submit(server.complete, [1, 2, 3])  # it waits for the replacement
        wait_until(lambda: not any(map(psutil.pid_exists, victim["shard_pids"])), "its peers to be killed")
    assert_matches(model, [1, 2, 3], newcomer.result())
    model.assert_greedy(prompt, *greedy.result())
    assert seeded.result()[0] == server.streamed(prompt, 40, **SEEDED)[0] != greedy.result()[0]

    assert replica(server, other_role)["shard_pids"] == other["shard_pids"]
    prompt = random_prompt(50, f"after {role} {rank}")
    for cached in (0, 48):
        reply = server.complete(prompt)
        assert_matches(model, prompt, reply)
        assert cached_tokens(reply) == cached


def test_a_new_admission_takes_over_what_runs_and_what_waits(server, model):
    pids, prompts = [each["shard_pids"] for each in server.replicas()], [random_prompt(300, seed) for seed in range(3)]
    (server.faults / "slow-decode-0").write_text("3")

    def has_two_running_and_one_queued():
        status = server.http.get("/status").json()
        return status.get("queued") == 1 and [each["kv_tokens_reserved"] for each in status["replicas"]] == [0, 640]

    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(server.streamed, prompt, 20) for prompt in prompts[1:]]
        seeded = pool.submit(server.streamed, prompts[0], 20, **SEEDED)
        wait_until(has_two_running_and_one_queued, "the pool to fill", 60)
        server.actor_process("Admission").kill()
        wait_until(lambda: server.http.get("/ready").status_code == 503, "/ready to say so", 5)
        wait_until(has_two_running_and_one_queued, "the replacement", 90)
        (server.faults / "slow-decode-0").unlink()
    for prompt, stream in zip(prompts[1:], streams, strict=True):
        model.assert_greedy(prompt, *stream.result())
    assert seeded.result()[0] == server.streamed(prompts[0], 20, **SEEDED)[0]
    assert [each["shard_pids"] for each in server.replicas()] == pids


@pytest.mark.full
def test_an_ingress_that_was_frozen_for_longer_than_the_heartbeat_rejoins(server, model):
    ingress, before = server.actor_process("Ingress"), replica(server, "decode")
    server.complete([1, 2, 3])
    ingress.suspend()
    try:
        os.kill(before["shard_pids"][1], signal.SIGKILL)  # news that the ingress then misses
        time.sleep(SILENCE_TIMEOUT_S + 6)
    finally:
        ingress.resume()
    time.sleep(3)
    wait_until(lambda: server.http.get("/ready").status_code == 200, "readiness", 90)
    assert ingress.is_running()
    assert_matches(model, [4, 5, 6], server.complete([4, 5, 6]))
