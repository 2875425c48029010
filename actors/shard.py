"""One tensor-parallel rank, as a Ray actor."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple, NoReturn

import ray

from glm_ray.actors.runtime import link_secret
from glm_ray.api.served_model import ServedModel
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.settings import Role, Settings
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.power import GpuReading
from glm_ray.ipc.transport import Endpoint
from glm_ray.kv_transfer.connector import KVConnector
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.memory.sizing import Footprint
from glm_ray.power.energy import EnergyModel
from glm_ray.power.governor import Governor
from glm_ray.replica.leader import Leader, run_follower
from glm_ray.sampling.logits_processors import LogitsProcessors


class Opened(NamedTuple):
    pid: int
    gpu_id: str | None
    footprint: Footprint | None  # from rank 0, for all


class Shard:
    """Ray calls it from several threads. All work with torch goes to one, which has selected the GPU.

    torch is imported there too: the replica's actor imports this class, and has no use for torch.
    """

    def __init__(self, settings: Settings, role: Role, rank: int) -> None:
        self._settings, self._role, self._rank = settings, role, rank
        self._host, self._secret = ray.util.get_node_ip_address(), link_secret()
        self._gpu = ray.get_gpu_ids()[0] if settings.device == "cuda" else None
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._progress = "starting"
        self._may_work = threading.Event()  # during start-up, under a power budget
        self._may_work.set()
        self._failures: SimpleQueue[Exception] = SimpleQueue()

    def progress(self) -> str:
        return self._progress

    def set_may_work(self, may_work: bool) -> None:
        if may_work:
            self._may_work.set()
        else:
            self._may_work.clear()

    def open(self, config: ModelConfig) -> Opened:
        return self._step_thread.submit(self._open, config).result()

    def plan(self, footprint: Footprint) -> None:
        self._step_thread.submit(self._worker.plan, footprint).result()

    def connect(self, rendezvous_path: str) -> None:
        self._step_thread.submit(self._worker.connect, rendezvous_path).result()

    def load(self, folder: Path) -> None:
        self._step_thread.submit(self._worker.load, folder).result()
        if self._rank == 0:
            self._processors = LogitsProcessors(
                self._worker.config.vocab_size, ServedModel.read(self._settings, folder).vocabulary
            )
        self._report("waiting for the other ranks")

    def join(self, rendezvous_path: str) -> Limits:
        return self._step_thread.submit(self._worker.join, rendezvous_path).result()

    def weights_id(self) -> str:
        return self._step_thread.submit(lambda: self._worker.weights_id).result()

    def allocate(self, limits: Limits) -> RankContact:
        return self._step_thread.submit(self._allocate, limits).result()

    def run(self, ranks: list[RankContact], owner: str, gpus: list[GpuReading]) -> NoReturn:
        """Never returns: the replica keeps this call pending, and learns from it how the shard ended."""
        self._step_thread.submit(self._guard, lambda: self._run(ranks, owner, gpus))
        started_s, timeout_s = time.monotonic(), self._settings.step_timeout_s
        while time.monotonic() - max(started_s, self._endpoint.watched_at_s) < timeout_s:
            with suppress(Empty):
                raise self._failures.get(timeout=1)
        raise TimeoutError(f"a step of rank {self._rank} has not ended in step_timeout_s ({timeout_s:g})")

    def _report(self, progress: str) -> None:
        self._progress = progress

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self._failures.put(error)

    def _open(self, config: ModelConfig) -> Opened:
        import torch

        from glm_ray.worker.gpu_device import gpu_id, gpu_index
        from glm_ray.worker.profile_run import measure
        from glm_ray.worker.worker import Worker

        if self._gpu is None:
            device = torch.device("cpu")
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self._settings.tensor_parallel_size))
        else:
            device = torch.device("cuda", gpu_index(self._gpu, os.environ.get("CUDA_VISIBLE_DEVICES")))
        self._worker = Worker(self._settings, config, self._role, self._rank, device, self._report, self._may_work.wait)
        self._report("planning memory")
        footprint = measure(self._settings, config) if self._rank == 0 else None
        return Opened(os.getpid(), None if self._gpu is None else gpu_id(device), footprint)

    def _allocate(self, limits: Limits) -> RankContact:
        self._worker.allocate(limits)
        self._endpoint = Endpoint(self._host, self._secret)
        if self._settings.mode == "colocated":
            return RankContact(self._endpoint.address, None, None)

        from glm_ray.kv_transfer.nixl_transport import PageReader, PageServer

        self._report("registering the KV pool with NIXL")
        cache, layout, source = self._worker.runner.cache, self._worker.layout, None
        if self._role == "prefill" or cache.same_pages_on_all_ranks:
            self._server = PageServer(cache, layout, self._host)
            source = self._server.source
        if self._role == "prefill":
            return RankContact(self._endpoint.address, source, None)
        self._reader, inbox = PageReader(cache, layout, self._host), Endpoint(self._host, self._secret)
        connector = KVConnector(self._reader, inbox, self._settings.step_timeout_s)
        threading.Thread(target=self._guard, args=(lambda: self._move(connector),), name="mover", daemon=True).start()
        return RankContact(self._endpoint.address, source, inbox.address)

    def _move(self, connector: KVConnector) -> None:
        import torch

        if self._gpu is not None:
            torch.cuda.set_device(self._worker.device)
        connector.run()

    def _run(self, ranks: list[RankContact], owner: str, gpus: list[GpuReading]) -> None:
        from glm_ray.kernels.runtime.launch import on_compilation

        runner, self._owner = self._worker.runner, owner
        if self._gpu is not None:
            on_compilation(self._compiles_late)
        if self._rank > 0:
            run_follower(self._endpoint, ranks[0].address, runner.launch)
            return
        scheduler = self._worker.new_scheduler()
        energy = EnergyModel(self._worker.config, len(ranks), runner.cache.pages.shape[1] / runner.limits.page_size)
        governor = Governor(energy, gpus) if gpus else None
        leases = self._server.leases if self._role == "prefill" else None
        Leader(
            self._endpoint, scheduler, runner.launch, ranks, owner, governor, processors=self._processors, leases=leases
        ).run()

    def _compiles_late(self, kernel: str) -> None:
        logger.warning("Rank %d compiles %s while serving: its start-up should have.", self._rank, kernel)
        counters = Counters()
        counters.add("late_compilations")
        self._endpoint.send(self._owner, counters.take())
        self._endpoint.flush()
