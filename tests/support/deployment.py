"""A whole deployment without Ray, on a loopback port. It starts in about a second.

The routes, the client, Admission's controller and the replicas are the real ones, on one event loop of this process,
and they talk over their real links. This file stands in for actors/ alone: it connects them, and replaces a replica
that has failed.
"""

import asyncio
import itertools
import logging
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import pytest
import uvicorn

from glm_ray.admission.controller import Controller
from glm_ray.admission.metrics import Metrics
from glm_ray.api.client import EngineClient
from glm_ray.api.http.keys import ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config import hardware
from glm_ray.config.settings import AdmissionSettings, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc import transport
from glm_ray.log import logger
from glm_ray.models.loader.locating import locate
from glm_ray.power import telemetry
from glm_ray.replica.executor import LOOPBACK, InProcessExecutor
from glm_ray.replica.process_executor import ProcessExecutor, start_python
from glm_ray.replica.replica import Replica, ReplicaStatus
from tests.support.client import Client
from tests.support.comparison import SMALL_SIZES
from tests.support.faults import FaultyRank
from tests.support.forks import fork_rank
from tests.support.nvml import pynvml

_TICK_S = 0.1  # as in actors/
_RETRY_DELAY_S = 0.5


def small(model, **args):
    """The `args` that serve a test checkpoint at TP1, with small pages and chunks."""
    return SMALL_SIZES | {"model": str(model.folder), "tensor_parallel_size": 1} | args


class Deployment(Client):
    """A context manager, which raises the cause if the start fails.

    `replicas` is a count by role. A replica's only rank is on threads of this process, unless `child_processes` is set
    so that a test can kill it. With `simulated_gpu`, all ranks share the GPU of tests/support/nvml.
    """

    def __init__(
        self,
        scratch,
        args,
        *,
        replicas=None,
        ingresses=1,
        child_processes=False,
        simulated_gpu=False,
        silence_timeout_s=transport.SILENCE_TIMEOUT_S,
    ):
        settings = Settings.parse(args)
        self._model = ServedModel.read(settings, locate(settings, weights=False))
        self._replica_counts = replicas or dict.fromkeys(settings.roles, 1)
        host = hardware.Node(int(settings.device == "cuda"), psutil.virtual_memory().total)
        self._settings = hardware.resolve(settings, self._model.config, [host], self._replica_counts, logger.warning)
        self._num_ingresses, self._has_simulated_gpu = ingresses, simulated_gpu
        self._has_child_processes, self._sizes_host_cache = child_processes, "host_cache_gib" in args
        self._silence_timeout_s, self._secret = silence_timeout_s, transport.new_secret()
        self._replicas, self._replica_numbers = {}, itertools.count()
        self._clients, self._tasks = [], []
        self._http_server, self._first_facts = None, {}
        self._may_replace = threading.Event()
        self._may_replace.set()
        self._listener = socket.create_server((LOOPBACK, 0))
        super().__init__(scratch, self._listener.getsockname()[1])

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.enter_context(self._listener)
            cleanup.callback(self.http.close)
            self._patch_this_process(cleanup.enter_context(pytest.MonkeyPatch.context()))
            cleanup.enter_context(_logging_to(self.log_path))
            self._loop = cleanup.enter_context(_loop_on_a_thread())
            self._parts = ExitStack()  # of what must be stopped on the loop
            cleanup.callback(lambda: self._run(self._stop()))
            self._run(self._start())
            self.wait_ready()
            if self._sizes_host_cache:  # on a GPU, `auto` takes many seconds to pin
                self.wait_pinned()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def configure(self, **user_config):
        """Replaces Admission's `user_config`, on its loop as Serve does: that sends messages to the replicas."""

        async def reconfigure():
            self._admission.controller.settings = AdmissionSettings.parse(user_config)

        self._run(reconfigure())

    def replace_admission(self):
        """The old one's links break, as they do when its process dies. Returns when the new one is ready."""
        settings = self._admission.controller.settings
        self._loop.call_soon_threadsafe(self._admission.stop)
        self.wait_not_ready()
        self._run(self._start_admission(settings))
        self.wait_ready()

    def drain(self, replica_id):
        """Begins to take a replica away, as Serve does when a pool shrinks."""

        async def leave(replica):
            await replica.drain()
            replica.stop()

        self._loop.call_soon_threadsafe(self._in_background, leave(self._replicas[replica_id]))

    @contextmanager
    def replacing_no_replica(self):
        """A replica that fails is replaced only after the block, so that a test can look at the gap."""
        self._may_replace.clear()
        try:
            yield
        finally:
            self._may_replace.set()

    def _patch_this_process(self, patch):
        patch.setenv("TEST_FAULTS", str(self.faults))
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setattr(transport, "SILENCE_TIMEOUT_S", self._silence_timeout_s)
        if self._has_simulated_gpu:
            (self.faults / "gpu").touch()
            patch.setattr(telemetry, "pynvml", pynvml)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _in_background(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        return task

    async def _start(self):
        await self._start_admission(AdmissionSettings())
        self._parts.callback(lambda: self._admission.stop())
        self._in_background(self._keep_connected())
        applications = itertools.cycle([self._new_ingress() for _ in range(self._num_ingresses)])

        async def in_turns(scope, receive, send):
            await next(applications)(scope, receive, send)

        # httpx drops a connection that has been idle for 5 s, and must not race with the server to do so.
        config = uvicorn.Config(in_turns, lifespan="off", log_config=None, access_log=False, timeout_keep_alive=60)
        self._http_server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._http_server.serve([self._listener]))
        roles = [role for role, count in self._replica_counts.items() for _ in range(count)]
        await asyncio.gather(*(self._in_background(self._start_replica(role)) for role in roles))

    async def _stop(self):
        if self._http_server:
            self._http_server.should_exit = self._http_server.force_exit = True
            await self._serving
        for task in self._tasks:
            task.cancel()
        self._parts.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _start_admission(self, settings):
        expects_decode = self._replica_counts["decode"] > 0
        self._admission = _Admission(self._settings.roles, self._secret, expects_decode)
        self._admission.controller.settings = settings

    def _new_ingress(self):
        endpoint = transport.AsyncEndpoint(LOOPBACK, self._secret, lambda *sent: client.handle(*sent))
        self._parts.callback(endpoint.close)
        self._clients.append(client := EngineClient(endpoint.send))
        keys, overview = ApiKeys(self._settings, LOOPBACK), _Overview(lambda: self._admission)
        return create_app(self._model, client, overview, keys, self._settings.share_cache_between_keys)

    async def _keep_connected(self):
        while True:
            address = self._admission.address
            for client in self._clients:
                if address and client.admission is None:
                    client.connect(address)
                client.report()
            for replica in self._replicas.values():
                if address and replica.admission is None and replica.status is not ReplicaStatus.STOPPED:
                    replica.register(address)
            await asyncio.sleep(_TICK_S)

    async def _start_replica(self, role):
        replica_id, executor = f"{role}-{next(self._replica_numbers)}", self._new_executor(role)

        def on_failure(error):
            logger.error("%s: a shard failed. %s", replica_id, error.details)
            self._in_background(self._replace_replica(role))

        replica = Replica(replica_id, self._settings.for_pool(role), role, executor, LOOPBACK, self._secret, on_failure)
        self._replicas[replica_id] = replica
        self._parts.callback(replica.stop)
        await replica.start(self._first_facts.setdefault)

    async def _replace_replica(self, role):
        while True:
            if self._may_replace.is_set():
                try:
                    return await self._start_replica(role)
                except DeploymentError as error:
                    logger.error("A replacement failed to start. %s", error)
            await asyncio.sleep(_RETRY_DELAY_S)

    def _new_executor(self, role):
        pool = self._settings.for_pool(role)
        if pool.num_ranks == 1 and not self._has_child_processes:
            return InProcessExecutor(pool, role, self._secret, FaultyRank)
        new_rank = partial(_new_rank_in_a_child, self.log_path, self._silence_timeout_s)
        start_process = fork_rank if self._settings.device == "cpu" else start_python  # CUDA doesn't survive a fork
        return ProcessExecutor(pool, role, self._secret, new_rank, start_process)


class _Admission:
    def __init__(self, roles, secret, expects_decode):
        self._endpoint = transport.AsyncEndpoint(LOOPBACK, secret, lambda *sent: self.controller.handle(*sent))
        self.controller = Controller(roles, self._endpoint.send, time.monotonic, expects_decode)
        self.address, self.started_at_s = self._endpoint.address, time.time()
        self._ticks = asyncio.create_task(self._tick())

    def stop(self):
        self.address = None
        self._ticks.cancel()
        self._endpoint.close()

    async def _tick(self):
        while True:
            self.controller.tick()
            await asyncio.sleep(_TICK_S)


class _Overview:
    def __init__(self, current_admission):
        self._current_admission = current_admission

    async def status(self):
        return self._current_admission().controller.status()

    async def metrics(self, model_name, shows_keys):
        admission = self._current_admission()
        counts, status = admission.controller.counters.counts, await self.status()
        return Metrics(counts, status, admission.started_at_s, model_name, shows_keys).text()


def _new_rank_in_a_child(log_path, silence_timeout_s, *arguments):
    logger.addHandler(logging.FileHandler(log_path))
    logger.setLevel(logging.INFO)
    transport.SILENCE_TIMEOUT_S = silence_timeout_s
    return FaultyRank(*arguments)


@contextmanager
def _logging_to(path):
    handler, level = logging.FileHandler(path), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        handler.close()


@contextmanager
def _loop_on_a_thread():
    async def run():
        started.set_result((asyncio.get_running_loop(), stopping := asyncio.Event()))
        await stopping.wait()

    started = Future()
    (thread := threading.Thread(target=asyncio.run, args=(run(),), name="deployment", daemon=True)).start()
    loop, stopping = started.result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()
