"""A replica of the Prefill or the Decode deployment: it owns its shards, and lives only as long as all of them."""

import asyncio
import os
import signal
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from glm_ray.actors.autoscaling import DEMAND
from glm_ray.actors.runtime import first_stored, in_background, keep_connected, link_secret
from glm_ray.actors.shard import Shard
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Counts, Drained, LastWords, Load, ReplicaReport, Starting
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.messages import Message
from glm_ray.ipc.power import Allowance, GpuReading, Power, Readings
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.memory.sizing import smallest
from glm_ray.models.loader.locating import locate
from glm_ray.power.start_governor import StartGovernor
from glm_ray.power.telemetry import READ_PERIOD_S, Meter, open_meter

DRAIN_TIMEOUT_S = 60.0
_PROGRESS_PERIOD_S = 5.0
_STALL_TIMEOUT_S = 1200.0  # compiling one FlashInfer module reports nothing for minutes
_CAUSE_WAIT_S = 1.0  # if a rank has died, Ray says why a little after its link breaks
_CONNECT_TIMEOUT_S = 120.0
_NCCL_ADVICE = (
    " On a PCIe host the usual cause is that ACS or the IOMMU blocks traffic between GPUs. NCCL_P2P_DISABLE=1 goes "
    "around that, more slowly. To mend the host, turn ACS off and boot with iommu=pt. NCCL_DEBUG=INFO says more."
)
_READING_TIMEOUT_S = 5.0
_CPU_SHARE = 0.01  # a bundle can't be empty, and ten actors must fit on two cores


def bundles(settings: Settings) -> list[dict[str, float]]:
    """The replica's own actor, then each shard."""
    gpu = {"GPU": _gpu_share(settings)} if settings.device == "cuda" else {}
    return [{"CPU": _CPU_SHARE}] + [{"CPU": _CPU_SHARE} | gpu] * settings.tensor_parallel_size


def _gpu_share(settings: Settings) -> float:
    """Rounded down to Ray's resolution."""
    return 10_000 // settings.shards_per_gpu / 10_000 if settings.device == "cuda" else 0


class PoolReplica:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, role: Role, admission: DeploymentHandle, shard_class: type[Shard], build_id: str
    ) -> None:
        self._id = f"{role}-{serve.get_replica_context().replica_id.unique_id}"
        self._scratch = tempfile.TemporaryDirectory(prefix="glm-ray-")  # NCCL's monitor keeps reading its store
        self._shards = [
            _start_shard(shard_class, settings, role, rank) for rank in range(settings.tensor_parallel_size)
        ]
        self._role, self._admission_handle = role, admission
        self._admission: str | None = None
        self._is_ready = self._is_drained = False
        self._counters = Counters()
        self._gpu_ids: list[str] = []
        self._pids: dict[str, int] = {}  # by each rank's address
        self._start_governor: StartGovernor | None = None
        self._endpoint = AsyncEndpoint(ray.util.get_node_ip_address(), link_secret(), self._handle)
        self._tasks = [in_background(keep_connected(admission, lambda: self._admission is not None, self._register))]
        try:
            self._report, ranks = await self._start(settings, build_id)
        except (RayTaskError, DeploymentError) as error:
            self._stop()
            cause = getattr(error, "cause", None)
            raise cause if isinstance(cause, DeploymentError) else error from None
        except RayActorError as error:
            self._stop()
            raise DeploymentError(f"{self._id}: a shard died while it was starting. {_why(error)}") from None
        meter = Meter(self._gpu_ids)  # a new one, since a GPU's idle draw is higher once it has been used
        gpus = await self._first_reading(meter) if self._gpu_ids else []
        self._report.load.power = Power(gpus) if gpus else None
        self._pids = dict(zip((rank.address for rank in ranks), self._report.shard_pids, strict=True))
        for address in self._pids:  # the link's heartbeats tell a frozen rank from one in a long step
            self._endpoint.send(address, Hello())
        self._tasks.append(in_background(self._run(ranks, gpus)))
        if gpus:
            self._tasks.append(in_background(_keep_reading(meter, self._pass_on)))
        self._is_ready = True
        self._send_report()

    async def __del__(self) -> None:
        if self._is_ready:
            await self._drain()
        self._stop()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve can't see the pools' load, since requests don't pass through it."""
        return {DEMAND: await self._admission_handle.demand.remote(self._report.role)}

    async def _drain(self) -> None:
        """What is still running at the end is replayed elsewhere."""
        self._report.draining = True
        self._send_report()
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while (
            self._report.load.running or (self._admission and not self._is_drained)
        ) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.1)

    async def _start(self, settings: Settings, build_id: str) -> tuple[ReplicaReport, list[RankContact]]:
        started_s = time.monotonic()
        logger.info("%s: starting %d shards", self._id, len(self._shards))
        config = read_config(await asyncio.to_thread(locate, settings, weights=False))
        opened = await self._on_all("open", config)
        gpu_ids = [each.gpu_id for each in opened if each.gpu_id]
        meter = await asyncio.to_thread(open_meter, gpu_ids, settings.power_limit_ceiling_watts) if gpu_ids else None
        self._gpu_ids = gpu_ids if meter else []
        await self._on_all("plan", opened[0].footprint)
        async with self._within_the_budget(meter):
            rendezvous_path = str(Path(self._scratch.name, "rendezvous"))
            await self._connect(settings, rendezvous_path)
            logger.info("%s: the memory plan fits; fetching and loading %s", self._id, settings.model)
            folder = await asyncio.to_thread(locate, settings, weights=settings.load_format != "dummy")
            await self._on_all("load", folder)
            limits = smallest(await self._on_all("join", rendezvous_path))
            ranks = await self._on_all("allocate", limits)
        await self._check_weights(settings, build_id)  # last, so that weights that failed a start bind no other
        logger.info(
            "%s: ready after %.0f s, with KV for %d tokens, max_model_len %d and %d rows per chunk",
            *(self._id, time.monotonic() - started_s, limits.num_pages * limits.page_size),
            *(limits.max_model_len, limits.max_prefill_tokens),
        )
        pids = [each.pid for each in opened]
        return ReplicaReport(self._id, self._role, ranks[0].address, pids, limits, Load()), ranks

    @asynccontextmanager
    async def _within_the_budget(self, meter: Meter | None) -> AsyncIterator[None]:
        """Until a replica is ready its actor paces it, and then its rank 0 does."""
        if not meter or not (first_gpus := await self._first_reading(meter)):
            yield
            return
        governor = self._start_governor = StartGovernor(first_gpus)

        def pace(gpus: list[GpuReading]) -> None:
            governor.read(gpus)
            for shard in self._shards:
                shard.set_may_work.remote(governor.may_work)
            if self._admission:
                self._endpoint.send(self._admission, Starting(self._role, governor.report()))

        await self._on_all("set_may_work", False)
        pacing = in_background(_keep_reading(meter, pace))
        try:
            yield
        finally:
            pacing.cancel()
            self._start_governor = None

    async def _connect(self, settings: Settings, rendezvous_path: str) -> None:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await self._on_all("connect", rendezvous_path)
        except (TimeoutError, RayTaskError, RayActorError) as error:
            cause = _why(error) or f"It had not ended after {_CONNECT_TIMEOUT_S:.0f} s."
            advice = _NCCL_ADVICE if settings.device == "cuda" else ""
            raise DeploymentError(f"{self._id}: the ranks' first all-reduce failed. {cause}{advice}") from None

    async def _check_weights(self, settings: Settings, build_id: str) -> None:
        """KV transfers and replays both need every replica to have the first one's."""
        weights_id = (await self._on_all("weights_id"))[0].encode()
        if first_stored(f"weights of {build_id}", weights_id) != weights_id:
            raise DeploymentError(
                f"{self._id}: the weights or the config.json of {settings.model} on {socket.gethostname()} differ from "
                "those that this deployment's first replica loaded. Give every host the same files. To serve new "
                "ones, run `glm-ray rollout --restart`."
            )

    async def _first_reading(self, meter: Meter) -> list[GpuReading]:
        """It comes before any request, and so shows the idle draw."""
        deadline_s = time.monotonic() + _READING_TIMEOUT_S
        while not (gpus := await asyncio.to_thread(meter.read)):
            if time.monotonic() > deadline_s:
                logger.warning("%s: NVML's energy counter stands still, so it has no power control.", self._id)
                break
            await asyncio.sleep(READ_PERIOD_S)
        return gpus

    def _pass_on(self, gpus: list[GpuReading]) -> None:
        self._endpoint.send(self._report.address, Readings(gpus))

    async def _on_all(self, phase: str, *arguments: Any) -> list[Any]:
        """A phase may take any time, as long as some shard makes progress."""
        results = asyncio.gather(*(getattr(shard, phase).remote(*arguments) for shard in self._shards))
        progress: list[str] = []
        changed_at_s = time.monotonic()
        while not (await asyncio.wait([results], timeout=_PROGRESS_PERIOD_S))[0]:
            asked = asyncio.gather(*(shard.progress.remote() for shard in self._shards), return_exceptions=True)
            answered, _ = await asyncio.wait([asked], timeout=_PROGRESS_PERIOD_S)
            latest = [each for each in asked.result() if isinstance(each, str)] if answered else progress
            if latest != progress:
                progress, changed_at_s = latest, time.monotonic()
                logger.info("%s: %s", self._id, "; ".join(dict.fromkeys(progress)))
            elif time.monotonic() - changed_at_s > _STALL_TIMEOUT_S:
                raise DeploymentError(f"{self._id} made no progress for {_STALL_TIMEOUT_S:.0f} s: {progress}")
        return results.result()

    async def _run(self, ranks: list[RankContact], gpus: list[GpuReading]) -> None:
        try:
            await asyncio.gather(*(shard.run.remote(ranks, self._endpoint.address, gpus) for shard in self._shards))
        except Exception as error:
            self._exit(_why(error), str(error))

    def _exit(self, cause: str, details: str | None = None) -> None:
        """The other ranks would wait in a collective. With them gone, every peer hears at once."""
        logger.error(
            "%s: a shard failed, so the replica exits and Serve starts another. %s", self._id, details or cause
        )
        if self._admission:
            self._endpoint.send(self._admission, LastWords(f"{self._id}: a shard failed. {cause}"))
            self._endpoint.flush()
        for pid in self._pids.values():  # Ray's own way needs a process to run, and a frozen one holds its GPU's memory
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._stop()
        os._exit(1)

    def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._pids = {}  # their end is no failure
        for shard in self._shards:
            ray.kill(shard)
        self._scratch.cleanup()

    def _register(self, admission: str) -> None:
        self._admission = admission
        self._send_report()

    def _send_report(self) -> None:
        if self._admission and self._is_ready:
            self._endpoint.send(self._admission, self._report)
            if self._counters:
                self._endpoint.send(self._admission, self._counters.take())

    def _handle(self, sender: str, message: Message) -> None:
        if isinstance(message, Load):
            self._report.load = message
            self._send_report()
        elif isinstance(message, Counts):
            self._counters.merge(message)
            self._send_report()
        elif isinstance(message, Allowance) and self._start_governor:
            self._start_governor.allow(message)
        elif isinstance(message, Drained):
            self._is_drained = True
        elif isinstance(message, PeerLost) and sender == self._admission:
            self._admission = None
        elif isinstance(message, PeerLost) and sender in self._pids:
            cause = f"Rank {list(self._pids).index(sender)} no longer answers."
            asyncio.get_running_loop().call_later(_CAUSE_WAIT_S, self._exit_if_running, cause)

    def _exit_if_running(self, cause: str) -> None:
        if self._pids:
            self._exit(cause)


async def _keep_reading(meter: Meter, take: Callable[[list[GpuReading]], None]) -> None:
    """Here, and not in a shard, so that no step waits for NVML. A read that hangs counts as lost telemetry."""
    while True:
        reading = asyncio.ensure_future(asyncio.to_thread(meter.read))
        while not (await asyncio.wait([reading], timeout=_READING_TIMEOUT_S))[0]:
            take([])
        take(reading.result())
        await asyncio.sleep(READ_PERIOD_S)


def _why(error: Exception) -> str:
    """On one line. Ray puts a traceback before a shard's own error, and the actor's ids before a death's cause."""
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {' '.join(str(error.cause).split())}"
    return str(error).strip().rpartition("\n")[2]


def _start_shard(shard_class: type[Shard], settings: Settings, role: Role, rank: int) -> Any:
    # Peer-to-peer copies need to see the other GPUs, so Ray must not hide them.
    environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if settings.device == "cuda" else {}
    actor_class: Any = ray.remote(shard_class)
    group: Any = ray.util.get_current_placement_group()
    return actor_class.options(
        num_cpus=0,
        num_gpus=_gpu_share(settings),
        max_concurrency=2,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank + 1),
        runtime_env={"env_vars": environment} if environment else None,
    ).remote(settings, role, rank)
