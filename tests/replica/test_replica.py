import asyncio
import subprocess
import sys
import threading
import time

import psutil
import pytest

from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Drained, LastWords, Progress, ReplicaReport
from glm_ray.ipc.requests import Request, Submit, Token
from glm_ray.ipc.transport import AsyncEndpoint, new_secret
from glm_ray.replica import startup
from glm_ray.replica.executor import LOOPBACK, InProcessExecutor, RankError, local_gpu_index
from glm_ray.replica.rank import Rank
from glm_ray.replica.replica import Replica, ReplicaStatus
from tests.support.comparison import SMALL_SIZES

SECRET = new_secret()


class Surroundings:
    """One endpoint that plays both Admission and an ingress."""

    def __init__(self, folder, rank_class=Rank, **args):
        fixed = {"model": str(folder), "mode": "colocated", "tensor_parallel_size": 1}
        settings = Settings.parse(SMALL_SIZES | fixed | args)
        self.messages, self.failures = [], []
        self.endpoint = AsyncEndpoint(LOOPBACK, SECRET, lambda _, message: self.messages.append(message))
        executor = InProcessExecutor(settings, "decode", SECRET, rank_class)
        self.replica = Replica("decode-a", settings, "decode", executor, LOOPBACK, SECRET, self.failures.append)
        self.replica.register(self.endpoint.address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replica.stop()
        self.endpoint.close()

    def received(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]

    def submit(self, max_tokens):
        self.endpoint.send(self.replica.report.address, Submit(Request("a", [1, 2, 3], max_tokens)))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def breaking_steps(fault):
    class Broken(Rank):
        def allocate(self, limits, weights_id):
            contact = super().allocate(limits, weights_id)
            self._worker.runner.launch = lambda *_: fault()
            return contact

    return Broken


def test_it_reports_its_start_serves_and_leaves_no_thread(checkpoint):
    async def scenario():
        with Surroundings(checkpoint().folder) as around:
            await around.replica.start()
            around.submit(4)
            await until(lambda: len(around.received(Token)) == 4)
            assert ["finding the weights"] in [message.phases for message in around.received(Progress)]
            assert around.received(ReplicaReport)[0].limits.page_size == SMALL_SIZES["page_size"]
            return around.received(Token)

    before = set(threading.enumerate())
    tokens = asyncio.run(scenario())
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    checkpoint().assert_greedy([1, 2, 3], [token.token_id for token in tokens], [token.logprob for token in tokens])


def test_draining_waits_for_admission_and_for_running_requests(checkpoint):
    async def scenario():
        with Surroundings(checkpoint().folder) as around:
            await around.replica.start()
            draining = asyncio.ensure_future(around.replica.drain())
            await until(lambda: any(report.draining for report in around.received(ReplicaReport)))
            around.submit(100)  # granted before Admission had heard
            await until(lambda: around.replica.report.load.running)
            assert not draining.done()
            around.endpoint.send(around.replica._endpoint.address, Drained())
            await draining
            assert not around.replica.report.load.running
            await until(lambda: len(around.received(Token)) == 100)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError: division by zero"), (lambda: time.sleep(3), "step_timeout_s (1)")],
    ids=["raises", "hangs"],
)
def test_a_step_that_fails_stops_the_replica_and_admission_hears_why(checkpoint, fault, cause):
    async def scenario():
        with Surroundings(checkpoint().folder, breaking_steps(fault), step_timeout_s=1) as around:
            await around.replica.start()
            around.submit(1)
            await until(lambda: around.received(LastWords))
            assert cause in around.received(LastWords)[0].reason
            [failure] = around.failures
            assert cause in str(failure) and "Traceback" in failure.details
            assert around.replica.status is ReplicaStatus.STOPPED

    asyncio.run(scenario())


class Unreachable(Rank):
    def connect(self, rendezvous_path, fast_paths):
        raise OSError("a planted fault")


class Stalled(Rank):
    def plan(self, context_parallel_size, footprint):
        self._stopping.wait()


class Crashing(Rank):
    def load(self, folder):
        raise KeyError("a planted fault")


@pytest.mark.parametrize(
    ("rank_class", "first_weights", "error", "message"),
    [
        (Unreachable, None, DeploymentError, "first all-reduce failed. OSError: a planted fault"),
        (Stalled, None, DeploymentError, "made no progress"),
        (Crashing, None, RankError, "KeyError: 'a planted fault'"),
        (Rank, "other", DeploymentError, "differ from those that this deployment's first replica loaded"),
    ],
)
def test_a_failed_start_names_its_cause_and_stops(checkpoint, monkeypatch, rank_class, first_weights, error, message):
    if rank_class is Stalled:
        monkeypatch.setattr(startup, "_STALL_TIMEOUT_S", 0.1)

    async def scenario():
        with Surroundings(checkpoint().folder, rank_class) as around:
            with pytest.raises(error, match=message):
                await around.replica.start(lambda fact, value: first_weights or value)
            assert around.replica.status is ReplicaStatus.STOPPED and not around.received(ReplicaReport)

    asyncio.run(scenario())


def test_one_process_refuses_to_hold_several_ranks():
    with pytest.raises(ValueError, match="one process holds one rank"):
        InProcessExecutor(Settings(model="demo", tensor_parallel_size=2), "decode", SECRET)


def test_without_ray_ranks_take_the_gpus_in_order():
    settings = Settings(model="demo", device="cuda", shards_per_gpu=2)
    assert [local_gpu_index(settings, rank) for rank in range(4)] == [0, 0, 1, 1]


def test_a_shard_finds_its_gpu_among_the_visible_ones():
    from glm_ray.actors.shard import gpu_index

    cases = [(3, None), ("6", "4,6"), (4, "4,6"), ("GPU-b", "GPU-a,GPU-b")]
    assert [gpu_index(assigned, visible) for assigned, visible in cases] == [3, 1, 0, 1]


def test_a_child_does_not_outlive_a_parent_that_is_killed():
    script = """
import asyncio
from glm_ray.config.settings import Settings
from glm_ray.replica.process_executor import ProcessExecutor
executor = ProcessExecutor(Settings(model="demo", tensor_parallel_size=1), "decode", b"")
print(asyncio.run(executor.call("progress")), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"['starting']\n"
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    asyncio.run(until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE))
