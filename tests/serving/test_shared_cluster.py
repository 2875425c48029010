"""What only Ray can show, on one small cluster: the proxy, and Serve replacing, scaling and stopping the actors.

Each test leaves the cluster as it found it, but for the last, which shuts it down. What needs no Ray is checked in
tests/deployment.
"""

import itertools
import os
import signal
import time

import openai
import psutil
import pytest

from glm_ray.ipc.transport import SILENCE_TIMEOUT_S
from tests.support.checkpoints import random_prompt
from tests.support.client import wait_until
from tests.support.comparison import assert_matches
from tests.support.deployment import small
from tests.support.server import Server, is_alive, repeating, serve_config

KEY = "key-for-no-log"
PATIENT = {"max_queue_seconds": 200}  # a request may have to wait for a replacement to load


def deployments(user_config=None, decode_replicas=1):
    admission = {"name": "Admission", "user_config": PATIENT | (user_config or {})}
    return [admission, {"name": "Decode", "num_replicas": decode_replicas}]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint()


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cluster")
    (scratch / "keys").write_text(KEY)
    args = small(model, served_model_name=["tiny", "old"], api_key_file=str(scratch / "keys"), allowed_origins="*")
    with Server(scratch, serve_config(args, deployments())) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture
def server(cluster):
    yield cluster
    cluster.recover()


def shard_pid(server, role):
    [replica] = server.replicas(role)
    [pid] = replica["shard_pids"]
    return pid


def held_stream(server, prompt):
    """A stream of 40 tokens that stops after about 20, until the file hold-decode-0 is removed."""
    (server.faults / "hold-decode-0").write_text(str(len(prompt) + 20))
    stream = server.start_stream(prompt, 40)
    wait_until(lambda: len(stream.token_ids) > 10, "some tokens to be sent")
    return stream


def test_each_shard_is_an_actor_that_listens_on_its_nodes_address_only(server):
    shards = [psutil.Process(shard_pid(server, role)) for role in ("prefill", "decode")]
    assert all("Shard" in " ".join(shard.cmdline()) for shard in shards)
    listening = {link.laddr.ip for shard in shards for link in shard.net_connections() if link.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_keys_replies_and_errors_pass_through_the_proxy(server, model):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    messages = [{"role": "user", "content": "A question-for-no-log?"}]
    two_tokens = {"max_tokens": 2, "extra_body": {"ignore_eos": True}}  # If the first ended it, no KV would move.
    assert sdk.chat.completions.create(model="old", messages=messages, **two_tokens).model == "tiny"
    with pytest.raises(openai.AuthenticationError):
        sdk.with_options(api_key="wrong-for-no-log").models.list()
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
        sdk.chat.completions.create(model="tiny", messages=100 * messages)
    assert_matches(model, prompt := random_prompt(100), server.complete(prompt))
    wait_until(lambda: server.replicas("decode")[0]["kv_tokens_received"] > 100, "the transfer to show")
    assert server.status()["model"] == "tiny"
    preflight = {"Origin": "https://chat.example.com", "Access-Control-Request-Method": "POST", "x-api-key": ""}
    assert server.http.options("/v1/messages", headers=preflight).headers["Access-Control-Allow-Origin"] == "*"
    assert "API keys are required" in server.log and "for-no-log" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_passes_through_the_proxy(server, stream):
    (server.faults / "hold-decode-0").write_text("9")
    cancelled = server.counter("cancelled_requests")
    with server.unread_request([1, 2, 3], 400, stream=stream):
        wait_until(lambda: server.replicas("decode")[0]["kv_tokens_reserved"], "the request to be admitted")
    wait_until(lambda: not server.replicas("decode")[0]["kv_tokens_reserved"], "the reservation to go")
    wait_until(lambda: server.counter("cancelled_requests") == cancelled + 1, "the count")


def test_an_upload_that_is_cut_off_is_cancelled_and_not_refused(server):
    wait_until(lambda: not server.status()["in_progress"], "no request to be open")
    cancelled, refused = server.counter("cancelled_requests"), server.counter("refusals")
    with server.unread_request([1, 2, 3], 4, unsent_bytes=9):
        wait_until(lambda: server.status()["in_progress"], "the upload to show")
    wait_until(lambda: server.counter("cancelled_requests") == cancelled + 1, "the count")
    assert server.counter("refusals") == refused


def test_a_stream_outlives_a_killed_shard_and_a_killed_replica_takes_its_shard_along(server, model):
    """Both at once, so that the two replacements load side by side."""
    prefill_pid, decode_pid = shard_pid(server, "prefill"), shard_pid(server, "decode")
    stream = held_stream(server, prompt := random_prompt(50, "killed"))
    server.actor_process("Prefill").kill()
    os.kill(decode_pid, signal.SIGKILL)
    (server.faults / "hold-decode-0").unlink()
    server.wait_not_ready()
    model.assert_greedy(prompt, *stream.result())
    assert not is_alive(prefill_pid) and shard_pid(server, "decode") != decode_pid
    assert "a shard failed" in server.status()["last_failure"] and "Replaying" in server.log


def test_a_stream_and_the_last_good_user_config_outlive_a_killed_admission(server, model):
    def budget_watts():
        return server.status().get("power", {}).get("budget_watts")

    server.redeploy(deployments({"power_budget_watts": 300}))
    wait_until(lambda: budget_watts() == 300, "the change")
    server.redeploy(deployments({"power_budget_watts": "plenty"}))
    wait_until(lambda: "keeps its previous user_config" in server.log, "the error")
    assert budget_watts() == 300

    pids = shard_pid(server, "prefill"), shard_pid(server, "decode")
    stream = held_stream(server, prompt := random_prompt(50, "admission"))
    server.actor_process("Admission").kill()
    server.wait_not_ready()
    server.wait_ready()
    assert budget_watts() == 300 and server.replicas("decode")[0]["kv_tokens_reserved"]
    (server.faults / "hold-decode-0").unlink()
    model.assert_greedy(prompt, *stream.result())
    assert (shard_pid(server, "prefill"), shard_pid(server, "decode")) == pids

    server.redeploy([])
    wait_until(lambda: budget_watts() is None, "a deleted user_config to give way to the defaults")
    server.redeploy(deployments())


def test_a_pool_grows_and_shrinks_alone_and_drops_nothing(server, model):
    seeds, prefill_pid, replays = itertools.count(), shard_pid(server, "prefill"), server.log.count("Replaying")

    def request():
        prompt = random_prompt(30, f"load {next(seeds)}")
        return prompt, *server.streamed(prompt, 25)

    def running():
        return [replica["running"] for replica in server.replicas("decode")]

    first_pid = shard_pid(server, "decode")
    (server.faults / "slow-decode-0").write_text("0.1")  # so that the load leaves the cores to the starting replica
    with repeating(request, 3) as runs:
        server.redeploy(deployments(decode_replicas=2))
        wait_until(lambda: len(running()) == 2 and all(running()), "both replicas to work", 180)
        assert first_pid in [replica["shard_pids"][0] for replica in server.replicas("decode")]
        server.redeploy(deployments(decode_replicas=1))
        wait_until(lambda: len(running()) == 1, "one to leave", 90)
        (server.faults / "slow-decode-0").unlink()
    for run in runs:
        model.assert_greedy(*run)
    assert shard_pid(server, "prefill") == prefill_pid
    assert server.log.count("Replaying") == replays


def test_a_killed_ingress_is_replaced_and_what_it_held_is_freed(server, model):
    (server.faults / "slow-decode-0").write_text("0.2")  # left alone, the request would run for 80 s
    with server.unread_request([1, 2, 3], 400):
        wait_until(lambda: server.replicas("decode")[0]["running"], "the request to run")
        server.actor_process("Ingress").kill()
        server.wait_ready()
        server.wait_idle()
    (server.faults / "slow-decode-0").unlink()
    assert_matches(model, [1, 2, 3], server.complete([1, 2, 3]))


def test_a_stalled_proxy_is_left_alone_and_a_killed_one_is_back_within_15_s(server):
    (first := server.process_titled("ray::ProxyActor")).suspend()
    time.sleep(5)  # for more health checks than a dead one has to fail
    first.resume()
    assert server.is_ready() and server.process_titled("ray::ProxyActor") == first

    first.kill()
    killed_s = time.monotonic()
    wait_until(lambda: not is_alive(first.pid), "its end")
    server.wait_ready()
    outage_s = time.monotonic() - killed_s
    print(f"The proxy was back after {outage_s:.1f} s.")
    assert outage_s < 15 and server.process_titled("ray::ProxyActor") != first
    assert server.complete([1, 2, 3])["usage"]["completion_tokens"] == 6


@pytest.mark.full
def test_a_frozen_shard_is_killed_and_its_stream_goes_on(server, model):
    pid, stream = shard_pid(server, "decode"), held_stream(server, prompt := random_prompt(50, "frozen"))
    os.kill(pid, signal.SIGSTOP)
    (server.faults / "hold-decode-0").unlink()
    model.assert_greedy(prompt, *stream.result())
    assert not is_alive(pid)


@pytest.mark.full
def test_an_ingress_that_was_frozen_for_longer_than_the_heartbeat_rejoins(server, model):
    ingress, pid = server.actor_process("Ingress"), shard_pid(server, "decode")
    server.complete([1, 2, 3])
    ingress.suspend()
    try:
        os.kill(pid, signal.SIGKILL)  # news that the ingress then misses
        time.sleep(SILENCE_TIMEOUT_S + 6)
    finally:
        ingress.resume()
    wait_until(lambda: server.replicas("decode"), "the replacement", 180)
    server.wait_ready()
    assert_matches(model, [4, 5, 6], server.complete([4, 5, 6]))
    assert server.actor_process("Ingress") == ingress


def test_shutting_serve_down_leaves_no_actor_and_no_placement_group(cluster):
    pids = [shard_pid(cluster, role) for role in ("prefill", "decode")]
    assert cluster.shut_down_serve() == "[]"
    wait_until(lambda: not any(map(is_alive, pids)), "the shards to end")
