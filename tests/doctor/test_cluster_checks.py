"""The checks of `doctor --cluster`, on loopback and without Ray. tests/serving has them on real nodes."""

import asyncio
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from glm_ray.tools.doctor.cluster.checks import check_cluster
from glm_ray.tools.doctor.cluster.ends import AllReduceEnd, Read, TransferEnd
from glm_ray.tools.doctor.cluster.gpu_links import check_nccl, check_transfers
from glm_ray.tools.doctor.cluster.nodes import NodeError
from glm_ray.tools.doctor.cluster.own_links import LinkEnd, Speed, check_links
from glm_ray.tools.doctor.cluster.survey import Survey, own_release
from tests.support.commands import invoke
from tests.support.server import free_port

RELEASES = {"glm-ray": own_release(), "torch": "2.13.0", "NIXL": "1.5.2", "Python": "3.11.7"}
CALL_S = 0.02


class Calls:
    def __init__(self, call):
        self.call = call


class ScriptedNode:
    """Its processes answer as a healthy node's with RDMA would, but for `answers`, which are by method."""

    def __init__(self, name, num_gpus=8, is_free=True, **answers):
        self.name = self.address = name
        self.num_gpus, self._is_free, self.on_gpu = num_gpus, is_free, []
        self._answers = {
            (Survey, "releases"): RELEASES,
            (LinkEnd, "address"): name,
            (LinkEnd, "measure"): answers.get("speed", Speed(1e9, 1e-4)),
            (TransferEnd, "read"): Read(2e10, False, "mlx5_0"),
            (AllReduceEnd, "measure"): answers.get("all_reduce", 2e10),
        }
        self._by_method = answers

    async def reserve_gpu(self):
        return self._is_free

    @contextmanager
    def process(self, kind, *_, on_gpu=False):
        async def call(method, *arguments):
            await asyncio.sleep(CALL_S)
            usual = set(arguments[0]) if method == "greet" else self._answers.get((kind, method))
            if isinstance(answer := self._by_method.get(method, usual), NodeError):
                raise answer
            return answer

        if on_gpu:
            self.on_gpu.append(kind)
        yield Calls(call)


def lines_of(checks):
    async def collect():
        return [finding async for findings in checks for finding in findings]

    findings = asyncio.run(collect())
    assert all(finding.advice for finding in findings if finding.status in ("warning", "FAILED"))
    return [f"{finding.status} {finding.check}: {finding.text}" for finding in findings]


def faults(*nodes, device="auto"):
    return [line for line in lines_of(check_cluster(nodes, device, 10)) if not line.startswith("ok")]


def test_a_hundred_nodes_take_no_more_rounds_than_three():
    nodes, started_s = [ScriptedNode(f"n{number}") for number in range(100)], time.monotonic()
    lines = lines_of(check_cluster(nodes, "auto", 10))
    assert time.monotonic() - started_s < 99 * CALL_S  # which one call to each pair in turn would take
    assert all(line.startswith("ok") for line in lines)
    for check in ("links", "NIXL transfer", "NCCL"):
        assert sum(line.startswith(f"ok {check}: n") for line in lines) == 99


def test_each_release_is_named_with_its_nodes_and_another_glm_ray_is_left_out():
    old = ScriptedNode("c", releases=RELEASES | {"glm-ray": "0.0.9", "NIXL": "none"})
    assert faults(ScriptedNode("a"), ScriptedNode("b"), old) == [
        f"FAILED glm-ray: {own_release()} on a and b; 0.0.9 on c; this command is {own_release()}",
        "FAILED NIXL: 1.5.2 on a and b; none on c",
        "skipped the rest: for c, where links need what has failed",
    ]


def test_nodes_that_agree_with_each_other_must_also_agree_with_the_command():
    nodes = [ScriptedNode(name, releases=RELEASES | {"glm-ray": "0.0.9"}) for name in "ab"]
    assert faults(*nodes)[0] == f"FAILED glm-ray: 0.0.9 on a and b; this command is {own_release()}"


@pytest.mark.parametrize("method", ["releases", "address", "greet", "answer", "source", "read"])
def test_a_node_that_fails_at_any_point_is_named_and_the_others_are_still_checked(method):
    nodes = [*map(ScriptedNode, "abc"), ScriptedNode("d", **{method: NodeError("d gave no result")})]
    lines = lines_of(check_cluster(nodes, "auto", 10))
    [failure] = [line for line in lines if line.startswith("FAILED")]
    assert failure.endswith("d gave no result")
    for start in ("ok links: a to b", "ok NIXL transfer: b to c", "ok NCCL: a and b"):
        assert any(line.startswith(start) for line in lines)


def test_a_gpu_that_is_not_free_is_never_used():
    head, busy, *free = nodes = [ScriptedNode("head", 0), ScriptedNode("a", is_free=False), *map(ScriptedNode, "bc")]
    lines = lines_of(check_cluster(nodes, "auto", 10))
    assert [node.on_gpu for node in (head, busy, *free)] == [[], [], *[[TransferEnd, AllReduceEnd]] * 2]
    assert [line.partition("transfer: ")[2] for line in lines if "NIXL transfer" in line] == [
        "b to c: 20 GB/s, and 20 GB/s back, in GPU memory, not over TCP",
        "c to a: 20 GB/s, and 20 GB/s back, in host memory, not over TCP",
    ]
    assert lines[-1] == "skipped NCCL: no GPU is free on a"
    assert faults(*nodes, device="cuda") == ["FAILED NCCL: no GPU is free on a"]


def test_device_cpu_leaves_free_gpus_alone():
    nodes = [*map(ScriptedNode, "ab")]
    assert faults(*nodes, device="cpu") == ["skipped NCCL: --device cpu uses no GPU"]
    assert not any(node.on_gpu for node in nodes)


def test_one_node_with_gpus_sends_no_kv_and_one_node_has_no_links():
    assert faults(ScriptedNode("head", 0), ScriptedNode("a"))[0].endswith("but a has GPUs, so KV stays there")
    assert faults(ScriptedNode("a"))[0].startswith("skipped the rest: there is one node")


def test_tcp_is_a_warning_with_the_time_of_a_long_prompt():
    assert faults(*map(ScriptedNode, "ab"), ScriptedNode("c", read=Read(1e9, True, "no RDMA device"))) == [
        "warning KV between hosts: KV would travel over TCP. At one rank's 1 GB/s, 100,000 tokens of GLM-5.2 (9.3 GB) "
        "take 9.3 s. On b: mlx5_0. On c: no RDMA device."
    ]


@pytest.mark.parametrize(
    ("answers", "warning"),
    [
        ({"speed": Speed(1e7, 1e-4)}, "links: a to b: 1 GB/s, and 0.01 GB/s back; a round trip takes 0.10 ms, which"),
        ({"read": Read(1e9, False, "mlx5_0")}, "NIXL transfer: a to b: 1 GB/s, and 20 GB/s back, in GPU memory, not"),
        ({"all_reduce": NodeError("b gave no result")}, "NCCL: a and b: b gave no result"),
    ],
)
def test_what_only_slows_a_server_is_a_warning(answers, warning):
    [line] = faults(ScriptedNode("a"), ScriptedNode("b", **answers))
    assert line.startswith(f"warning {warning}")


class ThreadNode:
    """Its ends are real, and run in this process. A mute one's messages are lost."""

    address = "127.0.0.1"

    def __init__(self, name, is_mute=False):
        self.name, self._is_mute = name, is_mute

    @contextmanager
    def process(self, kind, *arguments):
        end = kind(*arguments)
        if self._is_mute:
            end._endpoint.send = lambda *_: None
        yield Calls(lambda method, *values: asyncio.to_thread(getattr(end, method), *values))


def test_a_link_that_works_one_way_is_named_with_its_direction():
    *failures, measured = lines_of(check_links([ThreadNode("a"), ThreadNode("b"), ThreadNode("c", is_mute=True)], 2))
    assert [line.partition(", at tcp://127.0.0.1:")[0] for line in failures] == [
        "FAILED links: c can't reach a",
        "FAILED links: c can't reach b",
    ]
    assert " links: a to b: " in measured and "GB/s back; a round trip takes" in measured


_end = None


def _make(kind, *arguments):
    global _end
    os.environ.update(NCCL_HOSTID=str(os.getpid()), UCX_NET_DEVICES="lo")  # so that NCCL lets two ranks share a GPU
    _end = kind(*arguments)


def _call(method, *arguments):
    return getattr(_end, method)(*arguments)


class ProcessNode:
    """Its ends are real, and take `device` for their GPU. It notes where they listen."""

    address = "127.0.0.1"

    def __init__(self, name, device):
        self.name, self._device, self.listens_on = name, device, set()

    @contextmanager
    def process(self, kind, host, _, *arguments, on_gpu):
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _make, (kind, host, self._device, *arguments)) as pool:
            child = psutil.Process(pool.submit(os.getpid).result())
            try:
                yield Calls(lambda *call: asyncio.wrap_future(pool.submit(_call, *call)))
                self.listens_on |= {port.laddr.ip for port in child.net_connections() if port.status == "LISTEN"}
            finally:
                child.kill()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_real_ends_measure_and_listen_only_on_the_nodes_address(device):
    """On the CPU, gloo stands in for NCCL. Two processes of one host have a better way than TCP."""
    nodes = [ProcessNode(name, device) for name in "ab"]
    [all_reduce] = lines_of(check_nccl(nodes, 120))
    assert all_reduce.startswith("ok NCCL: a and b: an all-reduce")
    transfer, verdict = lines_of(check_transfers(nodes, nodes))
    assert "not over TCP" in transfer and verdict.startswith("ok KV between hosts")
    assert [node.listens_on for node in nodes] == [{"127.0.0.1"}] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--address", "auto"], "add --cluster"),
        (["--cluster", "--address", "127.0.0.1"], "the head's host and port"),
        (["--cluster", "--address", f"127.0.0.1:{free_port()}"], "Can't join a Ray cluster at 127.0.0.1:"),
    ],
    ids=["no --cluster", "no port", "no head"],
)
def test_bad_options_are_explained(options, words):
    result = invoke("doctor", *options)
    assert result.exit_code == 1 and words in result.output
