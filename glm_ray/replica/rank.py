"""One rank, as its executor calls it: the phases of the start-up, and then the step loop."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn, TypeVar

from glm_ray.api.served_model import ServedModel
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import FastPaths, context_parallel_sizes
from glm_ray.config.settings import Role, Settings
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.fast_path_check import Check
from glm_ray.ipc.messages import Message
from glm_ray.ipc.power import GpuReading
from glm_ray.ipc.transport import WATCH_PERIOD_S, Endpoint
from glm_ray.kv_transfer.connector import KVConnector, Reader
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.memory.context_parallel import divided
from glm_ray.memory.sizing import Footprint, Memory
from glm_ray.power.energy import EnergyModel
from glm_ray.power.governor import Governor
from glm_ray.replica.fast_path_checks import run_checks
from glm_ray.replica.follower import BaseFollower, Follower
from glm_ray.replica.leader import Leader
from glm_ray.replica.pipeline.follower import EarlyStageFollower, LastStageFollower
from glm_ray.replica.pipeline.stages import Stages
from glm_ray.sampling.logits_processors import LogitsProcessors

Result = TypeVar("Result")


class Opened(NamedTuple):
    pid: int
    gpu_id: str | None
    memory: Memory
    footprints: dict[int, Footprint]  # by `context_parallel_size`. The ranks measure one each
    has_fp8: bool = True


class _StoppableEndpoint(Endpoint):
    """Each of a rank's loops waits for messages, so this is where all of them can be ended."""

    def __init__(self, host: str, secret: bytes, waits_for_silent_peers: bool, stopping: threading.Event) -> None:
        super().__init__(host, secret, waits_for_silent_peers)
        self._stopping = stopping

    def receive(self, timeout_s: float = WATCH_PERIOD_S) -> list[tuple[str, Message]]:
        if self._stopping.is_set():
            raise ConnectionAbortedError("the rank was stopped")
        return super().receive(timeout_s)


class Rank:
    """Its methods are called from several threads. All work with torch goes to one, which has selected the GPU.

    torch is imported on that thread too: a replica's own process imports this class, and has no use for torch.
    """

    waits_for_silent_peers = False
    check_program = "glm_ray.worker.fast_path_check"

    def __init__(
        self, settings: Settings, role: Role, rank: int, host: str, secret: bytes, gpu_index: int | None
    ) -> None:
        self._settings, self._role, self._rank = settings, role, rank
        self._host, self._secret, self._gpu_index = host, secret, gpu_index
        self._step_thread = ThreadPoolExecutor(1, "step")
        self._progress = "starting"
        self._may_work = threading.Event()  # a power budget clears it to pause the start-up
        self._may_work.set()
        self._stopping = threading.Event()
        self._failures: SimpleQueue[Exception] = SimpleQueue()

    def progress(self) -> str:
        return self._progress

    def set_may_work(self, may_work: bool) -> None:
        if may_work:
            self._may_work.set()
        else:
            self._may_work.clear()

    # The phases of the start-up, in their order.

    def open(self, config: ModelConfig) -> Opened:
        return self._on_step_thread(self._open, config)

    def plan(self, context_parallel_size: int, footprint: Footprint) -> Limits:
        self._on_step_thread(self._make_worker, divided(self._settings, context_parallel_size))
        self._on_step_thread(self._worker.plan, footprint)
        return self._worker.memory_plan.limits

    def check_fast_paths(self, names: list[str], rendezvous_path: str, timeout_s: float) -> dict[str, str]:
        """Why each of them that failed on this rank did so."""
        self._report(f"checking {' and '.join(names)}")
        self._may_work.wait()
        settings, layout = self._settings, self._worker.parallel_layout
        checks = [
            Check(
                fast_path=name,
                rank=self._worker.group.rank,
                tensor_parallel_size=layout.tensor_parallel_size,
                context_parallel_size=layout.context_parallel_size,
                hidden_size=self._config.hidden_size,
                dtype=settings.dtype,
                gpu_index=self._gpu_index,
                shares_gpu=settings.shards_per_gpu > 1,
                rendezvous_path=f"{rendezvous_path}-{name}",
                timeout_s=timeout_s,
            )
            for name in names
        ]
        return run_checks(checks, self.check_program)

    def connect(self, rendezvous_path: str, fast_paths: FastPaths) -> None:
        self._on_step_thread(self._worker.connect, rendezvous_path, fast_paths)

    def connect_context_group(self) -> None:
        self._on_step_thread(self._worker.connect_context_group)

    def load(self, folder: Path) -> None:
        self._on_step_thread(self._worker.load, folder)
        if self._rank == 0:
            vocabulary = ServedModel.read(self._settings, folder).vocabulary
            self._processors = LogitsProcessors(self._worker.config.vocab_size, vocabulary)
        self._report("waiting for the other ranks")

    def join(self) -> Limits:
        return self._on_step_thread(self._worker.join)

    def weights_id(self) -> str:
        """Of its stage."""
        return self._on_step_thread(lambda: self._worker.weights_id)

    def allocate(self, limits: Limits, weights_id: str) -> RankContact:
        """KV is taken only from replicas with the same `weights_id`."""
        return self._on_step_thread(self._allocate, limits, weights_id)

    def map_host_cache(self, path: str) -> None:
        self._on_step_thread(self._worker.map_host_cache, path)

    def run(self, ranks: list[RankContact], owner: str, gpus: list[GpuReading]) -> NoReturn:
        """Never returns: the replica keeps this call pending, and learns from it how the rank ended."""
        self._step_thread.submit(self._run_loop, self._endpoint, lambda: self._take_steps(ranks, owner, gpus))
        started_s, timeout_s = time.monotonic(), self._settings.step_timeout_s
        while time.monotonic() - max(started_s, self._endpoint.watched_at_s) < timeout_s:
            with suppress(Empty):
                raise self._failures.get(timeout=1)
        raise TimeoutError(f"a step of rank {self._rank} has not ended in step_timeout_s ({timeout_s:g})")

    def stop(self) -> None:
        """Ends its loops, for an executor that can't end its process."""
        self._stopping.set()
        self._may_work.set()
        self._step_thread.shutdown(wait=False, cancel_futures=True)

    def _on_step_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self._step_thread.submit(function, *arguments).result()

    def _report(self, progress: str) -> None:
        self._progress = progress

    def _new_endpoint(self) -> Endpoint:
        return _StoppableEndpoint(self._host, self._secret, self.waits_for_silent_peers, self._stopping)

    def _run_loop(self, endpoint: Endpoint, loop: Callable[[], None]) -> None:
        """A loop ends only by an error, which `run` then raises."""
        try:
            loop()
        except Exception as error:
            self._failures.put(error)
        # Not before: peers that saw the link break would report that, in place of the error itself.
        self._stopping.wait()
        endpoint.close()

    def _open(self, config: ModelConfig) -> Opened:
        import torch

        from glm_ray.kernels.runtime import devices
        from glm_ray.worker.gpu_device import gpu_id
        from glm_ray.worker.profile_run import measure

        settings, self._config = self._settings, config
        if self._gpu_index is None:
            self._device, gpu, memory = torch.device("cpu"), None, Memory.of_host()
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // settings.num_ranks))
        else:
            torch.cuda.set_device(self._gpu_index)
            self._device = torch.device("cuda", self._gpu_index)
            gpu, memory = gpu_id(self._device), Memory(torch.cuda.mem_get_info()[1])
        self._report("planning memory")
        sizes = context_parallel_sizes(settings, config)[self._rank :: settings.num_ranks]
        has_fp8 = devices.architecture(self._device).has_fp8
        footprints = {size: measure(divided(settings, size), config, has_fp8) for size in sizes}
        return Opened(os.getpid(), gpu, memory, footprints, has_fp8)

    def _make_worker(self, settings: Settings) -> None:
        from glm_ray.worker.worker import Worker

        self._worker = Worker(
            settings, self._config, self._role, self._rank, self._device, self._report, self._may_work.wait
        )

    def _allocate(self, limits: Limits, weights_id: str) -> RankContact:
        self._worker.allocate(limits)
        self._endpoint = self._new_endpoint()
        if self._settings.mode == "colocated":
            return RankContact(self._endpoint.address, None, None)

        from glm_ray.kv_transfer.ends import open_ends

        self._report("registering the KV pool with NIXL")
        worker = self._worker
        kv_format_id = f"{weights_id} {worker.kv_format_id}"
        self._ends = open_ends(
            worker.settings, self._role, self._rank, worker.stage_runner.cache, kv_format_id, self._host
        )
        server, reader = self._ends
        connector = self._start_connector(reader) if reader else None
        return RankContact(self._endpoint.address, server.source if server else None, connector)

    def _start_connector(self, reader: Reader) -> str:
        """Returns its address."""
        import torch

        endpoint = self._new_endpoint()
        connector = KVConnector(reader, endpoint, self._settings.step_timeout_s)

        def loop() -> None:
            if self._gpu_index is not None:
                torch.cuda.set_device(self._gpu_index)
            connector.run()

        threading.Thread(target=self._run_loop, args=(endpoint, loop), name="KV connector", daemon=True).start()
        return endpoint.address

    def _take_steps(self, ranks: list[RankContact], owner: str, gpus: list[GpuReading]) -> None:
        from glm_ray.kernels.runtime.launch import on_compilation

        worker, self._owner = self._worker, owner
        if self._gpu_index is not None:
            on_compilation(self._compiles_late)
        layout, addresses = worker.parallel_layout, [rank.address for rank in ranks]
        if self._rank > 0:
            self._new_follower(addresses).run()
            return
        energy = EnergyModel(worker.config, layout.tensor_parallel_size, worker.kv_bytes_per_token)
        has_stages = layout.pipeline_parallel_size > 1
        leader = Leader(
            self._endpoint,
            worker.new_scheduler(),
            worker.runner.launch,
            ranks,
            owner,
            Governor(energy, gpus) if gpus else None,
            processors=self._processors,
            leases=self._ends.server.leases if self._role == "prefill" and self._ends.server else None,
            copier=worker.host_copier,
            stages=Stages(self._endpoint, layout, addresses, worker.runner) if has_stages else None,
        )
        leader.run()

    def _new_follower(self, addresses: list[str]) -> BaseFollower:
        from glm_ray.worker.pipeline.stage_runner import StageRunner

        worker, leader = self._worker, addresses[0]
        layout, runner, copier = worker.parallel_layout, worker.stage_runner, worker.host_copier
        stage = layout.stage_of(self._rank)

        def same_rank_of(other_stage: int) -> str:
            return addresses[layout.ranks_of(other_stage)[worker.group.rank]]

        previous = same_rank_of(stage - 1) if stage else None
        if isinstance(runner, StageRunner):
            return EarlyStageFollower(self._endpoint, leader, previous, same_rank_of(stage + 1), runner.launch, copier)
        if previous:
            return LastStageFollower(self._endpoint, leader, previous, runner, copier)
        return Follower(self._endpoint, leader, runner.launch, copier)

    def _compiles_late(self, kernel: str) -> None:
        logger.warning("Rank %d compiles %s while serving: its start-up should have.", self._rank, kernel)
        counters = Counters()
        counters.add("late_compilations")
        self._endpoint.send(self._owner, counters.take())
        self._endpoint.flush()
