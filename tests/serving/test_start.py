"""`glm-ray serve` on a real Ray cluster, from its first line to its exit."""

import http.client
import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from glm_ray.cli.serve.command import DRIVER_MODULE
from tests.support import otlp
from tests.support.client import Client, wait_until
from tests.support.commands import finish, read_until
from tests.support.comparison import SMALL_SIZES
from tests.support.server import (
    ROOT,
    Server,
    free_port,
    is_alive,
    passed_in_a_network_of_its_own,
    placements_of,
    serve_config,
)

READY = "glm-ray is ready"


@contextmanager
def serving(folder, *words, environment=os.environ):
    """In a process group of its own, as from a shell, and in a folder whose one file must not shadow a library."""
    (folder / "work").mkdir()
    (folder / "work/tokenizers.py").write_text("raise ImportError")
    search_path = os.pathsep.join([str(ROOT), str(ROOT / "tests/support/start_up")])
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "glm_ray", "serve", *map(str, words), "--device", "cpu"],
        cwd=folder / "work",
        env=dict(environment) | {"PYTHONPATH": search_path, "XDG_STATE_HOME": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )
    try:
        yield process
    finally:
        while process.poll() is None:  # the second signal ends it and its cluster at once
            process.terminate()
            psutil.wait_procs([psutil.Process(process.pid)], timeout=1)


@contextmanager
def request_that_stays_open(port, path="/v1/completions"):
    """Its body's last byte is sent at the end of the block, and it must then be answered."""
    body = json.dumps(Client.body([1, 2, 3])).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, body[:-1], {"Content-Length": str(len(body))})
        yield
        connection.send(body[-1:])
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 6


def is_loopback(address):
    return ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def test_a_model_is_served_on_loopback_until_sigterm_drains_it_and_nothing_is_left(checkpoint, tmp_path):
    client = Client(tmp_path, port := free_port())
    with serving(tmp_path, checkpoint().folder, "--port", port, "--max-num-seqs", 2) as process:
        output = read_until(process, READY)
        assert f"{READY} at {client.url}/v1 " in output and "Check: it fits on cpu in float32: colocated, TP1" in output
        assert re.search(r"^decode-\w+: (?!ready).*^decode-\w+: ready", output, re.MULTILINE | re.DOTALL), output
        log = Path(output.splitlines()[0].removeprefix("The full log is "))
        assert "ServeController" in log.read_text() and "ServeController" not in output

        [curl] = [shlex.split(line) for line in output.splitlines() if line.startswith("  curl")]
        assert client.http.post(curl[1], content=curl[-1]).json()["choices"][0]["message"]["role"] == "assistant"
        assert json.loads(read_until(process, '"request_id"').splitlines()[-1])["route"] == "/v1/chat/completions"

        processes = psutil.Process(process.pid).children(recursive=True)
        for started in filter(lambda found: is_alive(found.pid), processes):
            addresses = [end for link in started.net_connections() for end in (link.laddr, link.raddr) if end]
            assert all(map(is_loopback, addresses)), (started.cmdline(), addresses)
        [driver] = [started for started in processes if is_alive(started.pid) and DRIVER_MODULE in started.cmdline()]
        scratch = Path(driver.environ()["HOME"])

        with request_that_stays_open(port):
            wait_until(lambda: client.status()["in_progress"] == 1, "the request to open")
            streams = [client.start_stream([1, 2, 3], 200) for _ in range(3)]  # one of them is queued
            wait_until(lambda: client.status()["in_progress"] + client.counter("requests") >= 5, "the streams")
            os.killpg(process.pid, signal.SIGTERM)
            client.wait_not_ready()
            refused = client.http.post("/v1/completions", json=client.body([1]))
            assert refused.status_code == 503 and "shutting down" in refused.text
            assert [len(stream.result()[0]) for stream in streams] == [200] * 3
        assert finish(process, 0).endswith("glm-ray has stopped.\n")
    assert not any(is_alive(started.pid) for started in processes)
    assert not scratch.exists() and os.listdir(tmp_path / "work") == ["tokenizers.py"]


@pytest.mark.full
def test_both_sdks_ids_lead_to_a_line_of_the_output_and_to_a_trace(checkpoint, tmp_path):
    client = Client(tmp_path, port := free_port())
    (keys := tmp_path / "keys").write_text("sk-secret #: name=ci max_requests=1")
    words = checkpoint().folder, "--host", "127.0.0.1", "--port", port, "--api-key-file", keys
    fields = {"model": str(checkpoint().folder), "messages": [{"role": "user", "content": "a secret"}], "max_tokens": 2}
    with otlp.receiving() as receiver:
        only_at_the_end = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        with serving(tmp_path, *words, environment=os.environ | receiver.variables | only_at_the_end) as process:
            log = Path(read_until(process, READY).splitlines()[0].removeprefix("The full log is "))
            chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="sk-secret").chat.completions.create(**fields)
            messages = anthropic.Anthropic(base_url=client.url, api_key="sk-secret").messages
            message = messages.create(**fields, extra_headers={"X-Request-Id": "job-7"})
            ids = [chat._request_id, message._request_id]
            assert (chat.id, message.id, ids[1]) == (f"chatcmpl-{ids[0]}", "msg_job-7", "job-7")
            lines = [json.loads(read_until(process, '"request_id"').splitlines()[-1]) for _ in ids]
            assert [(line["request_id"], line["key_name"]) for line in lines] == [(id_, "ci") for id_ in ids]
            assert client.counter("key_requests") == 0
            client.http.headers["x-api-key"] = "sk-secret"
            assert client.counter("key_requests") == 2
            process.terminate()
            assert "secret" not in finish(process, 0) + log.read_text()
    assert [otlp.attributes(span)["glm_ray.request_id"] for span in receiver.spans if not span.parent_span_id] == ids


@pytest.mark.full
def test_with_an_address_it_drains_and_removes_its_own_application_and_leaves_the_others(checkpoint, tmp_path):
    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1, "mode": "colocated"}
    flags = [checkpoint().folder, "--tensor-parallel-size", 1, "--mode", "colocated", "--name", "second"]
    with Server(tmp_path, serve_config(args)) as first:
        environment, [replica] = first.ray_environment(), first.replicas()
        flags += ["--route-prefix", "/second", "--address", environment["RAY_ADDRESS"]]
        with serving(tmp_path, *flags, environment=environment) as process:
            assert f"{READY} at {first.url}/second/v1" in read_until(process, READY)
            [[shard_pid]] = [found["shard_pids"] for found in first.http.get("/second/status").json()["replicas"]]
            with request_that_stays_open(first.http.base_url.port, "/second/v1/completions"):
                wait_until(lambda: first.http.get("/second/status").json()["in_progress"], "the request to open")
                os.killpg(process.pid, signal.SIGINT)
                wait_until(lambda: first.http.get("/second/ready").status_code == 503, "/ready to fail")
            finish(process, 0)
        wait_until(lambda: not is_alive(shard_pid), "its shard to end")
        assert "/second" not in first.http.get("/-/routes").json()
        assert first.is_ready() and [found["id"] for found in first.replicas()] == [replica["id"]]


def cause_of_failure(tmp_path, config, environment=None):
    """These configs have the tests' builder, so it is the builder that refuses them, as under `serve run`."""
    server = Server(tmp_path, config, environment)
    try:
        assert server.process.wait(400) == 1
    finally:
        server.stop()
    cause = server.log.rpartition("glm-ray failed: ")[2]
    assert "Traceback" not in cause and not (tmp_path / "faults/loading").exists()
    return cause


@pytest.mark.full
def test_the_builder_counts_the_gpus_of_the_configured_replicas(checkpoint, tmp_path):
    config = serve_config({"model": str(checkpoint().folder)}, [{"name": "Decode", "num_replicas": 2}])
    eight_gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 8}', "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    cause = cause_of_failure(tmp_path, config, eight_gpus)
    assert "needs 12 GPUs" in cause and "has 8" in cause


@pytest.mark.full
def test_a_replica_that_this_host_can_never_place_fails_the_start(checkpoint, tmp_path):
    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1, "mode": "colocated"}
    config = serve_config(args, [{"name": "Ingress", "ray_actor_options": {"num_cpus": 4096}}])
    assert "Ingress of glm-ray needs 4096" in cause_of_failure(tmp_path, config)


@pytest.mark.full
def test_the_builder_refuses_to_listen_beyond_loopback_with_no_key(checkpoint, tmp_path, request):
    if passed_in_a_network_of_its_own(request):
        return
    config = serve_config(SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 1})
    cause = cause_of_failure(tmp_path, config | {"http_options": {"host": "0.0.0.0"}})
    assert "HTTP listens on '0.0.0.0', beyond loopback, but there is no API key" in cause


@pytest.mark.full
def test_a_ranks_failure_comes_through_serve_as_its_plain_cause(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/fail-connect-1").touch()
    args = SMALL_SIZES | {"model": str(checkpoint().folder), "tensor_parallel_size": 2, "mode": "colocated"}
    assert "first all-reduce failed. OSError: a planted fault" in cause_of_failure(tmp_path, serve_config(args))


@pytest.mark.full
def test_each_shard_gets_its_own_gpu_and_still_sees_the_others(checkpoint, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/report-placement").touch()
    config = serve_config({"model": str(checkpoint().folder), "tensor_parallel_size": 2})
    server = Server(tmp_path, config, {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}', "CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    placements = placements_of(server, num_shards=4, timeout_s=300)
    assert placements == [f"STRICT_PACK 4,5,6,7 {index}" for index in range(4)] and server.process.returncode == 0
