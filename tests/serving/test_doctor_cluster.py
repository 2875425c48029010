"""`glm-ray doctor --cluster` on Ray nodes in separate namespaces. Only `make test-full` runs it."""

import re
import sys
import time

import pytest

from tests.support.client import wait_until
from tests.support.network import Network, passed_in_namespaces
from tests.support.ray_hosts import RayHosts
from tests.support.server import ROOT

pytestmark = pytest.mark.full

HOLD_A_GPU = "ray.util.placement_group([{'GPU': 1, 'busy': 1}], name='held', lifetime='detached').wait(30)"


def doctor(host, *options, status, **variables):
    """Its output, with single spaces and without the hosts' addresses."""
    command = [sys.executable, "-m", "glm_ray", "doctor", "--cluster", *options]
    output = host.output(*command, status=status, variables=variables)
    print(output)
    assert "Traceback" not in output
    return re.sub(r" \(10\.77\.0\.\d+\)", "", re.sub(" +", " ", output))


def rates(output, start):
    return tuple(map(float, re.search(rf"{start}: ([\d.]+) GB/s, and ([\d.]+) GB/s back", output).groups()))


def test_it_measures_each_direction_of_a_link_and_says_that_kv_would_use_tcp(request, tmp_path):
    if passed_in_namespaces(request):
        return
    with Network(tmp_path) as network:
        cluster = RayHosts(network)
        head = cluster.add_node("head")
        assert "skipped the rest there is one node" in doctor(head, status=0)
        worker = cluster.add_node("worker")
        worker.shell("tc qdisc add dev eth0 root tbf rate 160mbit burst 256k latency 100ms")  # 0.02 GB/s

        output = doctor(worker, status=0)
        for start in ("warning links head to worker", "ok NIXL transfer head to worker"):
            there, back = rates(output, start)
            assert there > 0.03 and 0.012 < back < 0.021
        assert "ok links 2 nodes reach each other" in output and "skipped NCCL it needs two nodes with GPUs" in output
        seconds = re.search(r"warning KV between hosts KV would travel over TCP\. .* take ([\d.]+) s", output)[1]
        assert float(seconds) == pytest.approx(9.25 / back, rel=0.01)

        assert "token" in doctor(head, status=1, RAY_AUTH_TOKEN="another").lower()
        assert cluster.actors() == []
        assert [host.attempts_to_leave() for host in network.hosts] == [0, 0]


def test_it_takes_only_free_gpus_and_gives_them_back(request, tmp_path):
    """Ray is told of GPUs that torch can't find, so a check that got one says so."""
    if passed_in_namespaces(request):
        return
    with Network(tmp_path) as network:
        cluster, no_gpu = RayHosts(network), {"CUDA_VISIBLE_DEVICES": "99"}
        head = cluster.add_node("head", no_gpu, GPU=1)
        cluster.add_node("busy", no_gpu, GPU=1, busy=1)
        cluster.add_node("free", no_gpu, GPU=1)
        assert cluster.evaluate(HOLD_A_GPU)

        output = doctor(head, status=1)
        for start in ("FAILED NIXL transfer head to free", "warning NCCL head and free"):
            assert re.search(rf"{start}: on (head|free), RuntimeError: Ray counts a GPU there, but torch", output)
        assert re.search(r"ok NIXL transfer free to busy: .* in host memory", output)
        assert "skipped NCCL no GPU is free on busy" in output
        assert (cluster.placement_groups(), cluster.actors()) == (["held"], [])


def test_another_release_a_blocked_link_and_a_frozen_node_are_each_named(request, tmp_path):
    if passed_in_namespaces(request):
        return
    with Network(tmp_path) as network:
        cluster = RayHosts(network)
        head, alpha = cluster.add_node("head"), cluster.add_node("alpha")
        beta = cluster.add_node("beta")
        old = cluster.add_node("old", {"PYTHONPATH": f"/tmp/old:{ROOT / 'tests/support/start_up'}:{ROOT}"})
        (package := old.folder / "old/glm_ray").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "version.py").write_text("VERSION = '0.0.9'")
        alpha.shell(f"ip route add prohibit {beta.address}")

        output = doctor(head, "--timeout", "45", status=1)
        assert re.search(r"FAILED glm-ray .* on head, alpha and beta; 0\.0\.9 \(source \w+\) on old;", output)
        assert "FAILED links alpha can't reach beta, at tcp://" in output and "ok NIXL transfer head to alpha" in output
        assert "FAILED NIXL transfer alpha to beta" in output
        assert output.endswith("Failed: glm-ray, links, NIXL transfer.\n")

        old.cut_power()
        beta.cut_power()
        wait_until(lambda: cluster.evaluate("sum(node['Alive'] for node in ray.nodes())") == 2, "Ray to notice", 120)
        for process in alpha.processes("raylet/raylet"):
            process.suspend()
        started_s = time.monotonic()
        output = doctor(head, "--timeout", "15", status=1)
        assert time.monotonic() - started_s < 45
        assert "warning node old has left the cluster" in output
        assert "FAILED node alpha gave no result in 15 s (--timeout)" in output
