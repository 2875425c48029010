"""A benchmark's client, in several processes."""

import asyncio
import errno
import os
import signal
import sys
import time

import psutil
import pytest

from glm_ray.tools.bench.senders import processes_for
from tests.support.commands import finish, invoke, start
from tests.support.server import wait_until


@pytest.fixture
def burst(vllm, bench):
    def run(requests, *options, status=0):
        options = ["--requests", requests, "--output-tokens", 5, "--rounds", 1, *options]
        return bench("burst", vllm, *options, status=status)["cells"][0]

    return run


def senders_of(process):
    return [child for child in process.children() if "glm_ray.tools.bench.senders" in child.cmdline()]


def test_they_share_a_burst_evenly_with_its_key_and_clock(vllm, burst, monkeypatch):
    vllm.key, vllm.first_token_s, owners = "secret", 0.5, []

    def find_owner(_):
        senders = senders_of(psutil.Process())
        owners.extend(
            sender for sender in senders if vllm.ports[-1] in {link.laddr.port for link in sender.net_connections()}
        )

    vllm.before_reply = find_owner
    monkeypatch.setenv("GLM_RAY_API_KEY", "secret")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("glm_ray.tools.bench.senders._STREAMS_PER_PROCESS", 3)
    started_s, cell = time.perf_counter(), burst(9)
    assert (cell["status"], cell["notes"], cell["parameters"]["processes"]) == ("reconciled", [], 3)
    assert 45 / (time.perf_counter() - started_s) < cell["figures"]["total_tokens_per_s"][0] < 45 / 0.5
    assert [owners.count(owner) for owner in set(owners)] == [6] * 3
    assert not any(owner.is_running() for owner in owners)


def test_a_failed_request_is_named(vllm, burst):
    vllm.before_reply = lambda number: "the engine died" if number == 3 else None
    cell = burst(2, "--processes", 2, status=1)
    assert cell["status"] == "failed request" and "the engine died" in cell["notes"][0]


def test_the_current_folder_and_a_noisy_import_do_no_harm(burst, tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit(3)")
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('one line\\nand a half', end='', flush=True)")
    monkeypatch.setattr("sys.path", [os.path.abspath(folder) for folder in sys.path])
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(tmp_path)
    assert burst(2, "--processes", 2)["status"] == "reconciled"


def test_one_that_cannot_start_gets_one_line(vllm, tmp_path, monkeypatch):
    async def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(asyncio, "create_subprocess_exec", refuse)
    result = invoke("bench", "burst", vllm.url, "--processes", 2, "-o", tmp_path / "run.json")
    assert result.exit_code == 1 and "Too many open files" in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("kind", [pytest.param("decode", marks=pytest.mark.full), "mixed"])
@pytest.mark.parametrize(
    ("target", "sent", "status"),
    [("sender", signal.SIGKILL, 1), ("command", signal.SIGINT, 130), ("command", signal.SIGKILL, -9)],
)
def test_an_interruption_leaves_no_process_and_no_traceback(vllm, tmp_path, kind, target, sent, status):
    vllm.token_s = 0.1
    options = ["--concurrency", 4, "--prompt-tokens", 32, "--output-tokens", 3000, "--processes", 2]
    command = start("bench", kind, vllm.url, *options, "-o", tmp_path / "run.json")
    wait_until(lambda: len(vllm.bodies) >= 4, "the requests")
    senders = senders_of(psutil.Process(command.pid))
    (senders[0] if target == "sender" else command).send_signal(sent)
    output = finish(command, status)  # it ends when all that can write to it have
    assert len(senders) == 2 and ("own processes ended, with status -9" in output) == (target == "sender")


@pytest.mark.parametrize("processes", [1, 2])
def test_their_processor_time_decides_the_note(vllm, burst, monkeypatch, processes):
    vllm.first_token_s = 1.0
    assert burst(2, "--processes", processes)["notes"] == []
    vllm.first_token_s = 0.2
    monkeypatch.setattr("glm_ray.tools.bench.bench._SATURATED", 0)
    cell = burst(400, "--processes", processes)  # enough work for a coarse clock
    assert cell["status"] == "reconciled" and "The client may be the limit" in cell["notes"][0]


@pytest.mark.parametrize(("streams", "cores", "processes"), [(256, 16, 1), (257, 16, 2), (4096, 16, 8), (1024, 1, 1)])
def test_they_grow_with_the_streams_and_leave_cores_for_the_server(monkeypatch, streams, cores, processes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert processes_for(streams) == processes
