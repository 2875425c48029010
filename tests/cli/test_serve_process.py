"""The command's own process: signals, output and clean-up. Its children are stand-ins, so no Ray starts."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.commands import finish, read_until
from tests.support.server import ROOT, free_port, wait_until

_COMMAND = """
from glm_ray.cli.main import app
from glm_ray.cli.serve import command
command.PREPARE_MODULE = command.DRIVER_MODULE = "tests.cli.stand_in_child"
app()
"""


@pytest.fixture
def serve(tmp_path):
    """serve(*flags, files=...) starts it in a process group of its own, as a shell does."""
    processes = []

    def start(*flags, files=(), **variables):
        for name in files:
            (tmp_path / name).touch()
        command = [sys.executable, "-c", _COMMAND, "serve", tmp_path, "--port", str(free_port()), *flags]
        environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)} | variables
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
        processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, **options))
        return processes[-1]

    yield start
    for name in ("loading", "streaming"):
        (tmp_path / name).unlink(missing_ok=True)
    for process in processes:
        process.terminate()
        process.wait()


def facts(folder):
    return json.loads((folder / "facts.json").read_text())


def assert_nothing_is_left(folder):
    alive = [psutil.Process(pid) for pid in facts(folder)["pids"] if psutil.pid_exists(pid)]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not Path(facts(folder)["job"]["ray_folder"]).exists()


def test_it_shows_progress_and_warnings_and_drains_on_a_terminals_ctrl_c(serve, tmp_path):
    process = serve(files=["streaming"])
    output = read_until(process, "glm-ray is ready at http://127.0.0.1:1234/v1")
    assert "decode-0: loading layer 1 of 2\n" in output and "Warning: a planted warning\n" in output
    log = Path(output.splitlines()[0].removeprefix("The full log is "))
    assert "mere chatter" in log.read_text() and "mere chatter" not in output and "\x1b" not in output
    [curl] = [shlex.split(line) for line in output.splitlines() if line.startswith("  curl")]
    assert curl[1] == "http://127.0.0.1:1234/v1/chat/completions" and json.loads(curl[-1])["model"] == "it's"

    job, environment = facts(tmp_path)["job"], facts(tmp_path)["environment"]
    assert job["config"]["applications"][0]["args"]["tensor_parallel_size"] == 2
    assert environment["HOME"] == environment["TMPDIR"] == job["ray_folder"] and environment["UCX_NET_DEVICES"] == "lo"

    os.killpg(process.pid, signal.SIGINT)
    read_until(process, "open requests: 1")
    assert process.poll() is None
    (tmp_path / "streaming").unlink()
    assert finish(process, 0).endswith("glm-ray has stopped.\n") and (tmp_path / "drained").exists()
    assert_nothing_is_left(tmp_path)


def test_a_second_signal_stops_it_at_once(serve, tmp_path):
    process = serve("--verbose", files=["streaming"])
    assert "mere chatter" in read_until(process, "glm-ray is ready")
    process.terminate()
    read_until(process, "open requests: 1")
    time.sleep(0.2)  # any sooner, and it counts as the same signal
    process.terminate()
    finish(process, 128 + signal.SIGTERM)
    assert not (tmp_path / "drained").exists()
    assert_nothing_is_left(tmp_path)


def test_a_signal_during_the_start_ends_it_cleanly(serve, tmp_path):
    process = serve(files=["loading"])
    read_until(process, "loading layer 1")
    process.terminate()
    assert "is ready" not in finish(process, 0)
    assert_nothing_is_left(tmp_path)


def test_it_drains_though_the_reader_of_its_output_has_gone(serve, tmp_path):
    process = serve()
    read_until(process, "glm-ray is ready")
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0 and (tmp_path / "drained").exists()


@pytest.mark.parametrize(
    ("fault", "causes"), [("fail", ["glm-ray failed: A planted cause.\n"]), ("crash", ["a planted crash", "status 7"])]
)
def test_a_failed_start_exits_with_its_cause(serve, tmp_path, fault, causes):
    output = finish(serve(files=[fault]), 1)
    assert all(cause in output for cause in causes)
    assert_nothing_is_left(tmp_path)


def test_with_an_address_it_changes_no_link_and_winds_down_even_during_the_start(serve, tmp_path):
    process = serve("--address", "auto", files=["loading"], GLM_RAY_API_KEY="hush")
    read_until(process, "loading layer 1")
    job, environment = facts(tmp_path)["job"], facts(tmp_path)["environment"]
    changed = {name for name, value in environment.items() if os.environ.get(name) != value}
    assert not changed & {"HOME", "TMPDIR", "UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in changed and not (tmp_path / "prepared").exists()
    assert job["config"]["applications"][0]["runtime_env"] == {"env_vars": {"GLM_RAY_API_KEY": "hush"}}
    process.terminate()
    read_until(process, "Stopping once")
    (tmp_path / "loading").unlink()
    wait_until((tmp_path / "drained").exists, "the child to wind down")
    assert "hush" not in finish(process, 0)
