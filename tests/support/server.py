"""A real `glm-ray serve`, with its private Ray cluster, on a free loopback port."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from glm_ray.cli.serve.command import DRIVER_MODULE
from tests.support.client import Client, events, wait_until  # noqa: F401

ROOT = Path(__file__).parents[2]
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_REDEPLOY = """
import json, sys, ray
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema
ray.init(namespace="serve", log_to_driver=False)
_get_global_client().deploy_apps(ServeDeploySchema.model_validate(json.loads(sys.argv[1])))
"""
_SHUT_DOWN = """
import ray, time
from ray import serve
ray.init(namespace="serve", log_to_driver=False)
serve.shutdown()
for _ in range(300):
    left = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
    left += [group["name"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    if not left:
        break
    time.sleep(0.1)
print("left:", left)
"""


@contextlib.contextmanager
def repeating(request, clients):
    """Yields the growing list of what `request` has returned."""
    stop, results = threading.Event(), []

    def client(_):
        while not stop.is_set():
            results.append(request())

    with ThreadPoolExecutor(clients) as pool:
        running = pool.map(client, range(clients))
        try:
            yield results
        finally:
            stop.set()
        list(running)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _title(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def free_port():
    """Above Ray's own ports and below those that the OS hands out, which Ray might take while it starts."""
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def passed_in_a_network_of_its_own(request):
    """Runs the calling test again, in a network namespace that has only loopback, and returns True once it has passed.

    Inside such a network it returns False, and the test goes on. This is for tests that listen on all interfaces.
    """
    if psutil.net_if_addrs().keys() == {"lo"}:
        return False
    if subprocess.run(["env", *_ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    assert subprocess.run([*_ISOLATED, sys.executable, "-m", "pytest", request.node.nodeid], cwd=ROOT).returncode == 0
    return True


def serve_config(args, deployments=(), import_path="tests.support.faults:build"):
    application = {"name": "glm-ray", "import_path": import_path, "args": args, "deployments": list(deployments)}
    return {"applications": [application]}


def with_a_gpu(scratch):
    """The environment in which the shards of a server in `scratch` share a GPU that tests/support/nvml reads."""
    (scratch / "faults").mkdir(exist_ok=True)
    (scratch / "faults/gpu").touch()
    return {"PYTHONPATH": str(ROOT / "tests/support/nvml")}


class Server(Client):
    """A context manager. Without `with`, it is started and not waited for, and must be stopped."""

    def __init__(self, scratch, config, environment=None, cwd=ROOT, python=sys.executable, drain_timeout_s=0):
        super().__init__(scratch, port := free_port())
        self._config_path = path = scratch / "config.yaml"
        options = {"host": "127.0.0.1"} | config.get("http_options", {}) | {"port": port}
        path.write_text(yaml.safe_dump(config | {"http_options": options}))
        environment = os.environ | {"TEST_FAULTS": str(self.faults), "PYTHONUNBUFFERED": "1"} | (environment or {})
        search_path = [str(ROOT / "tests/support/start_up"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        flags = ["--verbose", "--log-file", scratch / "full.log", "--drain-timeout", str(drain_timeout_s)]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", "glm_ray", "serve", path, *flags],
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_until(lambda: "glm-ray is ready" in self.log or self.process.poll() is not None, "the start", 540)
            assert self.process.poll() is None, self.log[-6000:]
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            print(self.log[-6000:])

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(120)
        except subprocess.TimeoutExpired:
            self.process.terminate()  # a second signal ends it and its cluster at once
            self.process.wait()
            raise

    def processes(self):
        """All that it has started, and that still run."""
        started = psutil.Process(self.process.pid).children(recursive=True)
        return [process for process in started if is_alive(process.pid)]

    def process_titled(self, words):
        [process] = [process for process in self.processes() if words in _title(process)]
        return process

    def actor_process(self, deployment):
        return self.process_titled(f"glm-ray:{deployment}")

    def redeploy(self, deployments):
        """As `serve deploy` of the changed file would."""
        config = yaml.safe_load(self._config_path.read_text())
        config["applications"][0]["deployments"] = deployments
        subprocess.run([sys.executable, "-c", _REDEPLOY, json.dumps(config)], env=self.ray_environment(), check=True)

    def shut_down_serve(self):
        """The actors and placement groups that outlast it in the cluster."""
        output = subprocess.check_output([sys.executable, "-c", _SHUT_DOWN], env=self.ray_environment(), text=True)
        return output.rpartition("left: ")[2].strip()

    def ray_environment(self):
        """With the cluster's address, and the settings that keep it on loopback."""

        def address():
            titles = " ".join(_title(process) for process in self.processes())
            return re.search(r"raylet .*?--gcs-address=(127\.0\.0\.1:\d+)", titles)

        found = wait_until(address, "the cluster", 180)
        return self.process_titled(DRIVER_MODULE).environ() | {"RAY_ADDRESS": found[1]}


def placements_of(server, num_shards, timeout_s):
    """What its shards write under the fault `report-placement`, sorted. They go no further, so it is then stopped."""

    def written():
        return sorted(filter(None, (path.read_text() for path in server.faults.glob("placed-*"))))

    try:
        wait_until(lambda: len(written()) == num_shards, f"{num_shards} shards", timeout_s)
    finally:
        server.stop()
    return written()
