"""`glm-ray rollout` on a real cluster, beside a neighbour. Each test starts from what the last one left.

tests/rollout checks the behaviour, on a fake cluster. The first test here checks that the fake is true to Ray.
"""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml

from glm_ray.cli.serve.private_ray import private_environment
from glm_ray.config.hardware import Node
from glm_ray.tools.rollout.configs import as_serve_stores
from tests.support.checkpoints import random_prompt
from tests.support.cluster_readings import comparable_config, readings
from tests.support.commands import finish, read_until, start
from tests.support.comparison import SMALL_SIZES
from tests.support.fake_cluster import FakeCluster
from tests.support.hub import REPOSITORY, Hub
from tests.support.neighbour import NEIGHBOUR_WITH_TWO_GPUS
from tests.support.rollouts import roll_out
from tests.support.server import ROOT, Server, events, repeating, serve_config, wait_until, with_a_gpu

FIRST_CHANGES = {"max_num_seqs": 7, "require_api_key": False}


def config(deployments=(), **args):
    args = SMALL_SIZES | {"model": REPOSITORY, "tensor_parallel_size": 1, "mode": "colocated"} | args
    logging = {"log_level": 20, "additional_log_standard_attrs": ["name", "thread", "process", "module"]}
    return serve_config(args, deployments, "glm_ray.app:build") | {"logging_config": logging}


@pytest.fixture(scope="module")
def hub(checkpoint):
    with Hub() as hub:
        hub.push(checkpoint().folder)
        yield hub


def first_config():
    both = config()
    both["applications"].append(NEIGHBOUR_WITH_TWO_GPUS)
    return both


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    """Its cluster claims to have eight GPUs, which only the neighbour asks for."""
    scratch = tmp_path_factory.mktemp("server")
    gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 8}', "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    environment = hub.environment(scratch / "huggingface") | with_a_gpu(scratch) | gpus
    with Server(scratch, first_config(), environment) as server:
        wait_until(lambda: server.http.get("/neighbour").status_code == 200, "the neighbour")
        yield server


@pytest.fixture(autouse=True)
def the_neighbour_loses_no_request_and_keeps_its_process(server):
    pid = server.http.get("/neighbour").text
    with repeating(lambda: server.http.get("/neighbour"), 2) as replies:
        yield
    assert {(reply.status_code, reply.text) for reply in replies} == {(200, pid)}


@pytest.fixture
def environment(server, hub, tmp_path):
    """With the variables that the server's log gives for a rollout."""
    [advised] = re.findall(r"^  env (.*) \S+ rollout CONFIG$", server.log, re.MULTILINE)
    variables = dict(assignment.split("=") for assignment in shlex.split(advised))
    return os.environ | private_environment(tmp_path) | variables | hub.environment(tmp_path / "huggingface")


@pytest.fixture
def rollout(environment, tmp_path):
    """rollout(*options, deployments, **args) starts one, whose config leaves the neighbour out."""
    processes = []

    def begin(*options, deployments=(), stdin=subprocess.DEVNULL, **args):
        path = tmp_path / f"config-{len(processes)}.yaml"
        path.write_text(yaml.safe_dump(config(deployments, **args)))
        options = (*options, "-o", path.with_suffix(".json"))
        processes.append(process := start("rollout", path, *options, env=environment, cwd=tmp_path, stdin=stdin))
        process.record = lambda: json.loads(path.with_suffix(".json").read_text())
        return process

    yield begin
    for process in processes:
        process.kill()
        process.wait()


def pids(server):
    return [replica["shard_pids"] for replica in server.replicas()]


def routes(server):
    return server.http.get("/-/routes").json()


def shards(server):
    found = set()
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found |= {process.pid} if "".join(process.cmdline()).startswith("ray::Shard") else set()
    return found


@contextmanager
def undisturbed(server):
    """What ran before serves throughout, from the same processes, and nothing is left of the candidate."""
    before = pids(server), routes(server), shards(server)
    with repeating(lambda: (time.sleep(0.5), server.complete([1, 2, 3], 2)), 1) as replies:
        yield
    assert replies and (pids(server), routes(server)) == before[:2]
    wait_until(lambda: shards(server) == before[2], "the candidate's shards to end")


def comparable(record):
    """Without what depends on timing, on process ids, or on the model's weights."""
    steps = [step["text"] for step in record["steps"] if not step["text"].startswith("Replicas that are up")]
    return {key: record[key] for key in ("outcome", "error", "is_restored", "method")} | {
        "configs": [comparable_config(record[key]) for key in ("previous", "candidate")],
        "steps": [step.replace(repr(record["smoke_text"]), "TEXT") for step in steps],
        "neighbour": record["neighbours_after"]["neighbour"] | {"processes": None},
    }


def test_a_rollout_goes_as_it_does_on_the_fake_cluster(
    server, rollout, environment, hub, checkpoint, tmp_path, monkeypatch
):
    """It stops at its prompt, where it holds the lock, because `require_api_key: false` must be confirmed."""
    keyboard, terminal = pty.openpty()
    with repeating(lambda: (time.sleep(0.5), server.complete([1, 2, 3], 2)), 1) as replies:
        real = rollout(stdin=terminal, **FIRST_CHANGES)
        read_until(real, "THIS CHANGES WHO HAS ACCESS")
        assert f"pid {real.pid}" in finish(rollout(), 1)
        os.write(keyboard, b"y\n")
        assert "Go ahead? [y/N]" in finish(real, 0)
    os.close(keyboard), os.close(terminal)
    assert replies and [replica["max_num_seqs"] for replica in server.replicas()] == [7]
    wait_until(lambda: shards(server) == set(*pids(server)), "the old shards to end")
    command = [sys.executable, "-m", "tests.support.cluster_readings"]
    real_readings = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT).splitlines()[-1])

    fake = FakeCluster()
    fake.install(monkeypatch, checkpoint().folder)
    fake.node, fake.refs = Node(gpus=8, memory_bytes=2**36), hub.refs
    fake.serve_run(*(as_serve_stores(entry, first_config()) for entry in first_config()["applications"]))
    result = roll_out(fake, config(**FIRST_CHANGES), answer=True, folder=tmp_path)
    assert comparable(real.record()) == comparable(result.record)
    assert routes(server) == fake.routes() == {"/": "glm-ray-rollout", "/neighbour": "neighbour"}
    assert real_readings == readings(fake)


@pytest.mark.full
def test_a_gap_is_announced_waits_for_what_was_accepted_and_answers_503_until_the_old_commit_is_back(
    server, rollout, hub, checkpoint
):
    """The branch that this version was started from has moved since."""
    old_commit, old_reply = hub.refs["main"], server.complete([1, 2, 3], 8)["choices"]
    new_commit = hub.push(checkpoint("channel").folder)
    before, old, count = routes(server), shards(server), 3 * server.replicas()[0]["max_num_seqs"]
    shard = psutil.Process(*pids(server)[0])
    process = rollout("--stop-first", "--inference-timeout", 0.001, max_num_seqs=3)
    assert f'args.revision: "main@{old_commit}" -> "main@{new_commit}"' in read_until(process, "THERE WILL BE A GAP")

    def keep_asking(index):
        """Returns when its last accepted request ended."""
        ended_s = 0
        while (reply := server.http.post("/v1/completions", json=server.body([index + 1], 64))).status_code == 200:
            assert reply.json()["usage"]["completion_tokens"] == 64
            ended_s = time.monotonic()
        assert "being replaced" in reply.text
        return ended_s

    with ThreadPoolExecutor(count) as pool:
        endings_s = pool.map(keep_asking, range(count))
        read_until(process, "The gap begins")
        shard.suspend()  # briefly: a rank that stays silent is replaced
        time.sleep(2)
        shard.resume()
        resumed_s = time.monotonic()
        assert max(endings_s) > resumed_s
    with repeating(lambda: (time.sleep(0.1), server.http.post("/v1/completions", json=server.body([1])))[1], 1) as seen:
        read_until(process, "Deploying")
        wait_until(lambda: not shards(server) & old, "the old shards to end")
        assert "did not answer within --inference-timeout" in finish(process, 1)
    assert "being replaced" in seen[0].text and {reply.status_code for reply in seen} <= {200, 503}
    assert routes(server) == before and 3 * server.replicas()[0]["max_num_seqs"] == count and server.complete([1])
    assert server.complete([1, 2, 3], 8)["choices"] == old_reply
    assert f"It keeps commit {old_commit}" in finish(rollout("--dry-run", **FIRST_CHANGES), 0)
    hub.push(checkpoint().folder)


@pytest.mark.full
def test_a_rollout_under_load_drops_no_request(server, rollout):
    def stream():
        prompt = random_prompt(20, str(time.monotonic()))
        with server.stream(prompt, 30) as response:
            assert response.status_code == 200, response.read()
            chunks = [chunk for chunk in events(response) if not time.sleep(0.05)]
        return sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)

    def quick():
        time.sleep(0.01)
        return server.http.post("/tokenize", json={"prompt": "a"}).status_code

    def slow_body():
        yield b'{"max_tokens": 2, '
        deadline_s = time.monotonic() + 300
        while not has_moved.wait(0.2):
            assert time.monotonic() < deadline_s
            yield b" " * 8192  # a body that stalls gets a 408
        time.sleep(4)
        yield b'"prompt": [1]}'

    has_moved = threading.Event()
    with repeating(stream, 2) as lengths, repeating(quick, 2) as statuses, ThreadPoolExecutor() as pool:
        upload = pool.submit(server.http.post, "/v1/completions", content=slow_body())
        first = rollout("--bench-concurrency", 2, "--neighbour", f"{server.url}/neighbour", max_num_seqs=9)
        read_until(first, "has the route /")
        has_moved.set()
        finish(first, 0)
    assert upload.result().status_code == 200
    assert (set(lengths), set(statuses)) == ({30}, {200})
    assert [replica["max_num_seqs"] for replica in server.replicas()] == [9]
    record = first.record()
    assert (record["version"], record["outcome"], record["method"]) == (1, "succeeded", "side by side")
    assert record["bench"]["status"] == "reconciled"
    assert record["neighbours_before"] == record["neighbours_after"] and len(record["neighbours_after"]) == 2
    wait_until(lambda: shards(server) == set(*pids(server)), "the old shards to end")


@pytest.mark.full
def test_a_candidate_that_is_killed_while_loading_fails_within_seconds(server, rollout):
    with undisturbed(server):
        old, process = shards(server), rollout(max_num_seqs=5)
        shard = psutil.Process(*wait_until(lambda: shards(server) - old, "the candidate's shard", 180))
        wait_until(lambda: any("libtorch" in each.path for each in shard.memory_maps()), "it to begin", 60)
        shard.kill()
        killed_s = time.monotonic()
        assert "a shard died while it was starting" in read_until(process, "Restoring")
        assert time.monotonic() - killed_s < 15
        finish(process, 1)
    assert (process.record()["outcome"], process.record()["is_restored"]) == ("failed", True)


@pytest.mark.full
def test_a_killed_rollout_frees_the_lock_and_ctrl_c_restores(server, rollout):
    with undisturbed(server):
        killed = rollout(max_num_seqs=5)
        read_until(killed, "Replicas that are up")
        killed.kill()
        assert killed.record()["outcome"] == "unfinished"
        interrupted = rollout(max_num_seqs=6)
        assert "Deleting" in read_until(interrupted, "Replicas that are up")
        interrupted.send_signal(signal.SIGINT)
        assert "what ran before is restored" in finish(interrupted, 1)
    assert interrupted.record()["outcome"] == "interrupted"


@pytest.mark.full
def test_a_change_of_user_config_restarts_nothing(server, rollout):
    """The rollout under load has left max_num_seqs at 9."""
    admission = {"name": "Admission", "user_config": {"power_budget_watts": 900}}
    with undisturbed(server):
        process = rollout(deployments=[admission], max_num_seqs=9)
        finish(process, 0)
    assert process.record()["method"] == "live"
    assert server.http.get("/status").json()["power"]["budget_watts"] == 900


@pytest.mark.full
def test_after_a_rollout_is_killed_in_its_gap_the_next_one_says_so_and_opens_the_route(server, rollout):
    killed = rollout("--stop-first")
    read_until(killed, "Deploying")
    killed.kill()
    interrupted = rollout()
    assert "THE ROUTE IS CLOSED" in read_until(interrupted, "Deploying")
    interrupted.send_signal(signal.SIGINT)
    assert "no model serves its route" in finish(interrupted, 1) and server.http.get("/ready").status_code == 503
    finish(rollout(max_num_seqs=3), 0)
    assert routes(server) == {"/": "glm-ray", "/neighbour": "neighbour"} and server.replicas()[0]["max_num_seqs"] == 3
