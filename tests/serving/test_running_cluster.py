"""A stand-in for KubeRay: a head from `ray start` with a token and no GPU, the manifest's Serve config sent once to
its REST API, and a worker that joins later and claims two GPUs."""

import contextlib
import os
import secrets
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from glm_ray.api.http.keys import KEYS_VARIABLE
from glm_ray.cli.serve.private_ray import private_environment
from tests.support.client import Client, wait_until
from tests.support.server import ROOT, free_port, serve_config

PROGRAMS = Path(sysconfig.get_path("scripts"))
MANIFEST = yaml.safe_load((ROOT / "configs/kuberay/rayservice.yaml").read_text())["spec"]
_DEMAND = """
import os
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
groups = get_cluster_resource_state(GcsClient(os.environ["RAY_ADDRESS"])).pending_gang_resource_requests
print([sum(bundle.resources_bundle.get("GPU", 0) for bundle in group.requests) for group in groups])
"""


class Head:
    def __init__(self, scratch, model):
        self.scratch, self._model = scratch, model
        self._gcs_port, self._dashboard_port, self._http_port, token = (
            *(free_port() for _ in range(3)),
            secrets.token_hex(),
        )
        self.environment = os.environ | private_environment(scratch)
        self.environment |= {"RAY_AUTH_MODE": MANIFEST["rayClusterConfig"]["authOptions"]["mode"]}
        self.environment |= {"RAY_AUTH_TOKEN": token, "RAY_CLOUD_INSTANCE_ID": "a-pod"}
        self.environment |= {"RAY_ADDRESS": f"127.0.0.1:{self._gcs_port}", "RAY_TMPDIR": str(scratch)}
        self.environment |= {"TEST_FAULTS": str(scratch), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support/start_up'}"}
        self.environment |= {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
        self._api = httpx.Client(
            base_url=f"http://127.0.0.1:{self._dashboard_port}",
            headers={"X-Ray-Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )

    def command(self):
        options = MANIFEST["rayClusterConfig"]["headGroupSpec"]["rayStartParams"] | {
            "port": self._gcs_port,
            "dashboard-port": self._dashboard_port,
            "dashboard-agent-listen-port": 0,
            "ray-client-server-port": free_port(),
            "object-store-memory": 100 * 2**20,
        }
        return [PROGRAMS / "ray", "start", "--head", "--block", *(f"--{key}={value}" for key, value in options.items())]

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self._api.get("/api/serve/applications/").is_success

    def submit(self, variables=None, **args):
        config = yaml.safe_load(MANIFEST["serveConfigV2"])
        config |= {"http_options": {"host": "127.0.0.1", "port": self._http_port}, "proxy_location": "HeadOnly"}
        [application] = config["applications"]
        application["args"] |= {"model": self._model, "tensor_parallel_size": 1} | args
        application |= {"import_path": "tests.support.faults:build", "runtime_env": {"env_vars": variables or {}}}
        self._api.put("/api/serve/applications/", json=config).raise_for_status()

    def application(self):
        return self._api.get("/api/serve/applications/").json()["applications"]["glm-ray"]

    def refusal(self, words):
        wait_until(lambda: words in self.application()["message"], f"a refusal with {words!r}", 90)
        return self.application()

    def demand(self):
        """The GPUs of each placement group that Ray's autoscaler is told of."""
        return yaml.safe_load(subprocess.check_output([sys.executable, "-c", _DEMAND], env=self.environment))

    def ingress_logs(self):
        return "".join(path.read_text() for path in self.scratch.glob("ray/session_latest/logs/worker-*.err"))


@pytest.fixture
def head(checkpoint):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # pytest's is too long for a socket
        head = Head(Path(scratch), str(checkpoint().folder))
        with subprocess.Popen(head.command(), env=head.environment, cwd=ROOT) as process:
            try:
                wait_until(head.is_up, "the head", 120)
                yield head
            finally:
                process.terminate()


@pytest.mark.full
def test_gpu_workers_may_come_after_the_config_and_every_node_needs_the_key(head, checkpoint):
    head.submit()
    refused = head.refusal("require_api_key is true, but there is no API key")
    assert (refused["status"], refused["deployments"]) == ("DEPLOY_FAILED", {})

    command = [PROGRAMS / "serve", "run", "glm_ray.app:build", f"model={checkpoint().folder}"]
    run = subprocess.run(
        command, env=head.environment | {KEYS_VARIABLE: "one"}, capture_output=True, text=True, timeout=90
    )
    assert "setting it only for `serve run` has no effect" in run.stdout + run.stderr

    (head.scratch / "report-placement").touch()
    head.submit({KEYS_VARIABLE: "one"}, device="auto")
    wait_until(lambda: "Waiting for GPU workers to join. This deployment needs 2 GPUs" in head.ingress_logs(), "it", 90)
    wait_until(lambda: head.demand() == [1, 1], "the autoscaler to see both replicas")
    assert head.application()["status"] == "DEPLOYING"

    worker = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "0,1", KEYS_VARIABLE: "one"}
    command = [sys.executable, "-m", "tests.support.second_node"]
    with subprocess.Popen(command, cwd=ROOT, env=head.environment | worker, stdin=subprocess.PIPE):
        wait_until(lambda: len(list(head.scratch.glob("placed-*"))) == 2, "a shard of each pool on a GPU", 120)
        head.submit(require_api_key="auto")
        assert "but there is no API key on" in head.refusal(f"{KEYS_VARIABLE} is set for")["message"]


@pytest.mark.full
def test_serve_run_says_once_where_it_takes_requests(head, checkpoint):
    config = serve_config({"model": str(checkpoint().folder), "tensor_parallel_size": 1, "mode": "colocated"})
    config["applications"][0]["args"]["device"] = "cpu"
    config["applications"][0]["route_prefix"] = "/team"
    config["http_options"] = {"host": "127.0.0.1", "port": (port := free_port())}
    (path := head.scratch / "team.yaml").write_text(yaml.safe_dump(config))
    url, log = f"http://127.0.0.1:{port}/team/v1", head.scratch / "serve-run.log"
    command, environment = [PROGRAMS / "serve", "run", path], head.environment | {"PYTHONUNBUFFERED": "1"}
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            wait_until(lambda: "takes requests" in log.read_text(), "the announcement", 180)
            reply = httpx.post(f"{url}/completions", json=Client.body([1, 2, 3]), timeout=60, trust_env=False)
            assert reply.status_code == 200 and log.read_text().count("takes requests") == 1
            assert f"glm-ray takes requests at {url}, after " in log.read_text()
        finally:
            process.terminate()
