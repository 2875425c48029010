"""A replica of 2 stages x TP2 on Ray nodes that share no network stack, process or file. Only `make test-full` runs it.

The head has no CPU to give, so it holds only Serve, Admission and the ingress, and loses nothing with a stage's node.
"""

import json
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save
from tokenizers import Tokenizer

from glm_ray.config.settings import Settings
from glm_ray.models.loader import demo
from glm_ray.models.loader.locating import locate
from tests.support.checkpoints import TOLERANCE
from tests.support.client import Client, wait_until
from tests.support.hub import REPOSITORY, Hub
from tests.support.network import BRIDGE_ADDRESS, Network, passed_in_namespaces
from tests.support.ray_hosts import RayHosts
from tests.support.server import is_alive, serve_config

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

PORT, PROMPT, MAX_TOKENS = 8000, "The capital of France is", 20
SERVES_OWN = ("ServeController", "ProxyActor")  # they stay on a cluster that the command did not start
ARGS = {"mode": "colocated", "pipeline_parallel_size": 2, "tensor_parallel_size": 2, "require_api_key": False}
ARGS |= {"device": "cpu", "dtype": "float32", "max_model_len": 256, "max_total_tokens": 1024, "host_cache_gib": 0.1}
# As docs/deploying.md advises. Otherwise Ray may wait minutes for the lost node to take the replacement.
HEAD_VARIABLES = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_grpc_client_keepalive_timeout_ms": "20000",
}
ON_THE_HEAD = {"ray_actor_options": {"num_cpus": 0, "resources": {"head": 0.01}}}
DEPLOYMENTS = [
    {"name": "Decode", "placement_group_strategy": "STRICT_SPREAD"},  # on the CPU, both stages would fit one node
    {"name": "Admission"} | ON_THE_HEAD,
    {"name": "Ingress"} | ON_THE_HEAD,
]


def passed_with_the_demo_at_hand(request):
    """The namespaces have no way out, so the download comes first."""
    if not try_to_load_from_cache(demo.SOURCE, "model.safetensors"):
        locate(Settings(model="demo"), weights=True)
    return passed_in_namespaces(request)


def demo_source():
    return Path(try_to_load_from_cache(demo.SOURCE, "model.safetensors")).parent


def demo_in_a_file_for_each_layer(scratch):
    """`model: demo` is one file, which each host makes for itself."""
    demo.rewrite(demo_source(), folder := scratch / "demo")
    parts = defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts[re.match(r"(?:model\.)?(layers\.\d+|\w+)", name)[1] + ".safetensors"][name] = tensor
    index = {"weight_map": {name: file for file, tensors in parts.items() for name in tensors}}
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    files |= {file: save(tensors, {"format": "pt"}) for file, tensors in parts.items()}
    return files | {"model.safetensors.index.json": json.dumps(index).encode()}


def held_by(host):
    """Its temporary files, its shared memory and its processes, but for Ray's idle workers and Serve's own actors."""
    held = {*map(str, host.temporary.rglob("*")), *host.shared_memory()}
    held -= set(map(str, host.temporary.glob("torchinductor_*")))  # an empty folder, which torch's imports make
    for process in host.processes():
        with suppress(psutil.NoSuchProcess):
            if not any(word in (title := " ".join(process.cmdline())) for word in ("ray::IDLE", *SERVES_OWN)):
                held.add(f"process {process.pid}: {title[:80]}")
    return held


class Deployment(Client):
    """`glm-ray serve --address` on the head of a cluster with two more nodes."""

    def __init__(self, scratch, network, hub, model):
        self.cluster, self._network, self._hub, self._held_before = RayHosts(network), network, hub, {}
        head = self.add_node("head", HEAD_VARIABLES, CPU=0, head=1)
        self.add_node("alpha")
        self.add_node("beta")
        super().__init__(scratch, PORT, head.address)
        config = serve_config(ARGS | {"model": model}, DEPLOYMENTS, "glm_ray.app:build")
        config |= {"http_options": {"host": head.address, "port": PORT}, "proxy_location": "HeadOnly"}
        (head.home / "config.yaml").write_text(yaml.safe_dump(config))
        with self.log_path.open("w") as log:
            command = [sys.executable, "-m", "glm_ray", "serve", "config.yaml", "--address", "auto"]
            self._command = head.start(*command, stdout=log, stderr=subprocess.STDOUT)
        wait_until(lambda: "glm-ray is ready" in self.log or self._command.poll() is not None, "the start", 400)
        assert self._command.poll() is None, self.log

    def add_node(self, name, variables=None, **resources):
        variables = self._hub.environment(Path(f"/tmp/{name}-cache")) | (variables or {})
        host = self.cluster.add_node(name, variables, **resources)
        self._held_before[host] = held_by(host)
        return host

    def stage_hosts(self):
        [replica] = self.replicas()
        by_address = {host.address: host for host in self._network.hosts}
        hosts = [by_address[stage["host"]] for stage in replica["stages"]]
        assert [len(host.processes("ray::Shard")) for host in hosts] == [2, 2]
        return hosts

    def assert_a_stream_outlives(self, fault, what):
        expected_ids, expected_logprobs = self.streamed(PROMPT, MAX_TOKENS)
        [replica], hosts = self.replicas(), self.stage_hosts()
        shards = [shard for host in hosts for shard in host.processes("ray::Shard")]
        scratch = {host: set(host.temporary.glob("glm-ray-*")) for host in hosts}
        assert all(scratch.values())

        stream = self.start_stream(PROMPT, MAX_TOKENS)
        wait_until(lambda: len(stream.token_ids) >= 4, "the first tokens")
        fault_s = time.monotonic()
        fault()
        wait_until(lambda: replica["id"] not in [other["id"] for other in self.replicas()], "the replica to end")
        ended_s, tokens_before = time.monotonic() - fault_s, len(stream.token_ids)
        wait_until(lambda: not any(is_alive(shard.pid) for shard in shards), "its shards to end")
        freed_s = time.monotonic() - fault_s
        wait_until(lambda: len(stream.token_ids) > tokens_before, "the stream to go on", 400)
        print(
            f"After {what} at token {tokens_before}, the replica ended in {ended_s:.1f} s, its shards were gone in "
            f"{freed_s:.1f} s, and the stream went on after {time.monotonic() - fault_s:.0f} s."
        )
        token_ids, logprobs = stream.result()
        assert token_ids == expected_ids and logprobs == pytest.approx(expected_logprobs, abs=TOLERANCE)
        assert "Paris" in Tokenizer.from_file(str(demo_source() / "tokenizer.json")).decode(token_ids)
        assert ended_s < 20 and freed_s < 25
        assert not [path for host in hosts if host.has_power for path in scratch[host] if path.exists()]
        self.wait_idle()

    def assert_it_leaves_nothing(self):
        def left():
            hosts = [host for host in self._network.hosts if host.has_power]
            actors = [actor for actor in self.cluster.actors() if actor not in SERVES_OWN]
            held = [f"{host.name}: {item}" for host in hosts for item in held_by(host) - self._held_before[host]]
            return held + actors + self.cluster.placement_groups()

        assert left()
        [command] = self.cluster.head.processes("-m glm_ray serve")
        command.send_signal(signal.SIGTERM)
        assert self._command.wait(120) == 0, self.log
        with suppress(AssertionError):
            wait_until(lambda: not left(), "the cluster to empty", 30)
        assert left() == []
        assert not any(host.attempts_to_leave() for host in self._network.hosts if host.has_power)


@contextmanager
def deployed(scratch, model, files):
    with Network(scratch) as network, Hub(demo.SOURCE if model == "demo" else model, BRIDGE_ADDRESS) as hub:
        hub.push(files)
        deployment = Deployment(scratch, network, hub, model)
        yield deployment
        deployment.assert_it_leaves_nothing()


@pytest.mark.parametrize("stage", [0, 1], ids=["first stage", "last stage, with the replica's actor"])
def test_a_stream_of_the_demo_outlives_a_stages_node(request, tmp_path, stage):
    if passed_with_the_demo_at_hand(request):
        return
    with deployed(tmp_path, "demo", demo_source()) as deployment:
        hosts, spare = deployment.stage_hosts(), deployment.add_node("spare")
        deployment.assert_a_stream_outlives(hosts[stage].cut_power, f"the loss of stage {stage}'s node")
        assert set(deployment.stage_hosts()) == {hosts[1 - stage], spare}


def test_each_node_downloads_only_its_stage_and_a_frozen_rank_on_the_far_one_is_killed(request, tmp_path):
    if passed_with_the_demo_at_hand(request):
        return
    with deployed(tmp_path, REPOSITORY, demo_in_a_file_for_each_layer(tmp_path)) as deployment:
        first, last = deployment.stage_hosts()
        weights = [
            {path.stem for path in host.folder.glob("*-cache/hub/*/snapshots/*/*.safetensors")}
            for host in (deployment.cluster.head, first, last)
        ]
        assert weights == [
            set(),
            {"embed_tokens", *(f"layers.{layer}" for layer in range(15))},
            {*(f"layers.{layer}" for layer in range(15, 30)), "norm", "lm_head"},
        ]
        deployment.assert_a_stream_outlives(first.processes("ray::Shard")[-1].suspend, "a rank of stage 0 froze")
