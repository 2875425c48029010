"""A replica of either pool: it starts its ranks, reports to Admission, and lives only as long as all of its ranks."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from typing import Any

from glm_ray.config.parallel import ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Counts, Drained, LastWords, Load, Progress, ReplicaReport, Scheduling, Starting
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.messages import Message
from glm_ray.ipc.power import Allowance, GpuReading, Power, Readings
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.transport import AsyncEndpoint
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.power.start_governor import StartGovernor
from glm_ray.replica.executor import Executor, RankDiedError, RankError
from glm_ray.replica.hosts.metering import Meters
from glm_ray.replica.startup import Agree, StartUp, gpu_ids

DRAIN_TIMEOUT_S = 60.0
LAST_WORDS_S = 0.1  # closing a link, or exiting, drops what has not left yet
_CAUSE_WAIT_S = 1.0  # if a rank has died, its executor says why a little after its link breaks


def _alone(fact: str, value: str) -> str:
    return value


class ReplicaStatus(Enum):
    STARTING = auto()
    READY = auto()
    STOPPED = auto()


class Replica:
    """For one event loop. `report` is there once it has started."""

    def __init__(
        self,
        replica_id: str,
        settings: Settings,
        role: Role,
        executor: Executor,
        host: str,
        secret: bytes,
        on_failure: Callable[[RankError], None],
    ) -> None:
        """`settings` are its pool's. If a rank fails after the start, it stops and then calls `on_failure`."""
        self.id, self.role, self.status = replica_id, role, ReplicaStatus.STARTING
        self.admission: str | None = None  # its address, while it is connected
        self._settings, self._executor, self._on_failure = settings, executor, on_failure
        self._endpoint = AsyncEndpoint(host, secret, self._handle)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._counters = Counters()
        self._start_governor: StartGovernor | None = None
        self._rank_addresses: list[str] = []
        self._progress = "starting"
        self._is_drained = False

    async def start(
        self,
        agree: Agree = _alone,
        on_progress: Callable[[str], None] | None = None,
        controls_power: bool = True,
    ) -> None:
        """Raises DeploymentError or RankError, and has then stopped.

        Without an Admission to allow it watts, turn `controls_power` off.
        """

        def report_progress(progress: str) -> None:
            self._progress = progress
            self._send_report()
            if on_progress:
                on_progress(progress)

        start_up = StartUp(self.id, self._settings, self.role, self._executor, report_progress)
        try:
            await self._start(start_up, agree, controls_power)
        except RankDiedError as error:
            self.stop()
            raise DeploymentError(f"{self.id}: a shard died while it was starting. {error}") from None
        except BaseException:
            self.stop()
            raise

    def register(self, admission: str) -> None:
        """Takes Admission's address: at the start, and again whenever Admission has been replaced."""
        self.admission = admission
        self._send_report()

    async def drain(self) -> None:
        """Waits for its requests to finish. What is still running at the deadline is replayed elsewhere."""
        if self.status is not ReplicaStatus.READY:
            return
        self.report.draining = True
        self._send_report()
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while self._has_requests() and time.monotonic() < deadline_s:
            await asyncio.sleep(0.1)

    def stop(self) -> None:
        if self.status is not ReplicaStatus.STOPPED:
            self._stop_ranks()
            self._endpoint.close()

    def _stop_ranks(self) -> None:
        self.status = ReplicaStatus.STOPPED
        for task in self._tasks:
            task.cancel()
        self._executor.stop()

    async def _start(self, start_up: StartUp, agree: Agree, controls_power: bool) -> None:
        started_s = time.monotonic()
        opened = await start_up.open()
        found = Meters(self.id, self._executor, gpu_ids(self._settings, opened))
        meters = found if await found.open() and controls_power else None
        await start_up.plan(opened, agree)
        async with self._within_the_power_budget(meters):
            loaded = await start_up.load(agree)
        limits = loaded.limits
        logger.info(
            "%s: ready after %.0f s, with KV for %d tokens (%d on the host), max_model_len %d and %d tokens per chunk",
            *(self.id, time.monotonic() - started_s, limits.pool_tokens, limits.host_tokens),
            *(limits.max_model_len, limits.max_prefill_tokens),
        )
        pids = [rank.pid for rank in opened]
        self.report = ReplicaReport(self.id, self.role, loaded.ranks[0].address, pids, limits, Load())
        self.report.fast_paths, self.report.stages = loaded.fast_paths, loaded.stages
        if meters:
            await meters.restart()  # a GPU's idle draw is higher once it has been used
        await self._begin_serving(loaded.ranks, meters)

    async def _begin_serving(self, ranks: list[RankContact], meters: Meters | None) -> None:
        gpus = await meters.first_reading() if meters else []
        if meters and gpus:
            self.report.load.power = Power(gpus)
            self._in_background(meters.keep_reading(self._send_readings))
        self._rank_addresses = [rank.address for rank in ranks]
        for address in self._rank_addresses:  # the link's heartbeats tell a frozen rank from one in a long step
            self._endpoint.send(address, Hello())
        self._in_background(self._run_ranks(ranks, gpus))
        self.status = ReplicaStatus.READY
        self._send_report()

    @asynccontextmanager
    async def _within_the_power_budget(self, meters: Meters | None) -> AsyncIterator[None]:
        """Until a replica is ready it paces its ranks from here. Afterwards its rank 0 does."""
        if not meters or not (idle_gpus := await meters.first_reading()):
            yield
            return
        governor = self._start_governor = StartGovernor(idle_gpus)

        async def set_may_work(may_work: bool) -> None:
            with suppress(RankError):  # the phase that is under way reports it
                await self._executor.call("set_may_work", may_work)

        def pace(gpus: list[GpuReading]) -> None:
            governor.read(gpus)
            self._in_background(set_may_work(governor.may_work))
            if self.admission:
                self._endpoint.send(self.admission, Starting(self.role, governor.report()))

        await set_may_work(False)
        pacing = self._in_background(meters.keep_reading(pace))
        try:
            yield
        finally:
            pacing.cancel()
            self._start_governor = None

    async def _run_ranks(self, ranks: list[RankContact], gpus: list[GpuReading]) -> None:
        try:
            await self._executor.call("run", ranks, self._endpoint.address, gpus)
        except RankError as error:
            self._fail(error)
        except DeploymentError as error:
            self._fail(RankError(str(error)))

    def _fail(self, error: RankError) -> None:
        """The other ranks would wait in a collective. With them gone, every peer hears at once."""
        if self.status is ReplicaStatus.STOPPED:
            return
        if self.admission:
            self._endpoint.send(self.admission, LastWords(f"{self.id}: a shard failed. {error}"))
            self._endpoint.flush()
        self._stop_ranks()
        asyncio.get_running_loop().call_later(LAST_WORDS_S, self._endpoint.close)
        self._on_failure(error)

    def _name_rank(self, rank: int) -> str:
        if len(self.report.stages) == 1:
            return f"Rank {rank}"
        stage = ParallelLayout.from_settings(self._settings).stage_of(rank)
        return f"Rank {rank}, of stage {stage} on {self.report.stages[stage].host},"

    def _has_requests(self) -> bool:
        """Admission may have granted some that have not reached rank 0 yet."""
        may_get_more = self.admission is not None and not self._is_drained
        return self.status is ReplicaStatus.READY and (may_get_more or self.report.load.running > 0)

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that inherited its caller's context would be cancelled with the caller's request."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _send_readings(self, gpus: list[GpuReading]) -> None:
        self._endpoint.send(self.report.address, Readings(gpus))

    def _send_report(self) -> None:
        if self.admission and self.status is ReplicaStatus.STARTING:
            self._endpoint.send(self.admission, Progress(self.id, [self._progress]))
        elif self.admission and self.status is ReplicaStatus.READY:
            self._endpoint.send(self.admission, self.report)
            if self._counters:
                self._endpoint.send(self.admission, self._counters.take())

    def _handle(self, sender: str, message: Message) -> None:
        match message:
            case Load():
                self.report.load = message
                self._send_report()
            case Counts():
                self._counters.merge(message)
                self._send_report()
            case Allowance() if self._start_governor:
                self._start_governor.allow(message)
            case Scheduling() if self.status is ReplicaStatus.READY:
                self._endpoint.send(self.report.address, message)
            case Drained():
                self._is_drained = True
            case PeerLost() if sender == self.admission:
                self.admission = None
            case PeerLost() if sender in self._rank_addresses:
                error = RankError(f"{self._name_rank(self._rank_addresses.index(sender))} no longer answers.")
                asyncio.get_running_loop().call_later(_CAUSE_WAIT_S, self._fail, error)
