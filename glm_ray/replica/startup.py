"""Takes all ranks of a replica through the phases of the start-up together, and watches that they make progress."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from glm_ray.config.model_files import read_config
from glm_ray.config.parallel import FastPaths
from glm_ray.config.settings import Role, Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.kv_cache.host.shared_memory import new_shared_file
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided
from glm_ray.memory.sizing import smallest
from glm_ray.models.loader.download import DownloadProgress
from glm_ray.models.loader.locating import locate
from glm_ray.power.telemetry import count_linked, survey_gpus
from glm_ray.replica.executor import Executor, RankError
from glm_ray.replica.fast_path_checks import STOPPED
from glm_ray.replica.rank import Opened

_POLL_PERIOD_S = 0.5
_LOG_PERIOD_S = 5.0
_STALL_TIMEOUT_S = 1200.0  # compiling one FlashInfer module reports nothing for minutes
_CONNECT_TIMEOUT_S = 120.0
_CHECK_TIMEOUT_S = 120.0  # of a fast path: most of it goes on importing torch and connecting
_NCCL_ADVICE = (
    " On a PCIe host the usual cause is that ACS or the IOMMU blocks traffic between GPUs. NCCL_P2P_DISABLE=1 goes "
    "around that, more slowly. To mend the host, turn ACS off and boot with iommu=pt. NCCL_DEBUG=INFO says more."
)


# Takes a fact's name and this replica's value, and returns the value of the deployment's first replica.
Agree = Callable[[str, str], str]


class Loaded(NamedTuple):
    limits: Limits
    ranks: list[RankContact]
    weights_id: str
    fast_paths: FastPaths


class StartUp:
    """Call `open`, `plan` and `load` in that order. Only the last makes the GPUs work."""

    def __init__(
        self, replica_id: str, settings: Settings, role: Role, executor: Executor, report: Callable[[str], None]
    ) -> None:
        """`report` is told what the ranks are doing, whenever that changes."""
        self._id, self._settings, self._executor, self._report = replica_id, settings, executor, report
        self._role, self._logged_at_s = role, time.monotonic()
        self._wanted_paths = FastPaths()

    async def open(self) -> list[Opened]:
        logger.info("%s: starting %d shards", self._id, self._settings.num_ranks)
        self._report("starting")
        config = read_config(await asyncio.to_thread(locate, self._settings, weights=False))
        return await self._run_phase("open", config)

    async def plan(self, opened: list[Opened], agree: Agree) -> None:
        footprints = {size: footprint for rank in opened for size, footprint in rank.footprints.items()}
        size = min(footprints)
        if len(footprints) > 1:
            memory = min((rank.memory for rank in opened), key=lambda memory: memory.total_bytes)
            gpus = {gpu.id: gpu for gpu in await asyncio.to_thread(survey_gpus)}
            linked_gpus = count_linked([gpus[rank.gpu_id] for rank in opened if rank.gpu_id in gpus])
            size = choose_context_parallel_size(self._settings, footprints, memory, linked_gpus, self._role)
            if self._settings.mode == "disaggregated":  # replicas' GPUs may differ, and their pages should not
                pool = f" of {self._role}" if self._settings.has_unlike_pools else ""
                size = int(agree(f"context_parallel_size{pool}", str(size)))
            logger.info("%s: context_parallel_size is %d; NVLink joins %d of its GPUs", self._id, size, linked_gpus)
        self._settings = divided(self._settings, size)
        limits = smallest(await self._run_phase("plan", size, footprints[size]))
        self._wanted_paths = FastPaths.wanted(self._settings, limits.max_prefill_tokens)
        page_bytes = str(footprints[size].page_bytes)
        is_like = self._settings.mode == "disaggregated" and not self._settings.has_unlike_pools
        if is_like and agree("page_bytes", page_bytes) != page_bytes:
            raise DeploymentError(
                f"{self._id}: its KV pages differ in size from those of this deployment's first replica. DSA's do if "
                "only one of the two has GPUs with FP8. Give both pools GPUs of one kind, or set mode: colocated."
            )

    async def load(self, rendezvous_path: Path) -> Loaded:
        fast_paths = await self._choose_fast_paths(str(rendezvous_path))
        await self._connect(str(rendezvous_path), fast_paths)
        if self._settings.context_parallel_size != 1:
            await self._connect_context_groups()
        logger.info("%s: the memory plan fits; fetching and loading %s", self._id, self._settings.model)
        self._report("finding the weights")
        folder = await self._download()
        await self._run_phase("load", folder)
        limits = smallest(await self._run_phase("join"))
        weights_id = " ".join(dict.fromkeys(await self._run_phase("weights_id")))
        ranks = await self._run_phase("allocate", limits, "" if self._settings.has_unlike_pools else weights_id)
        if limits.num_host_pages:
            with new_shared_file() as path:
                await self._run_phase("map_host_cache", path)
        return Loaded(limits, ranks, weights_id, fast_paths)

    async def _download(self) -> Path:
        loop, needs_weights = asyncio.get_running_loop(), self._settings.load_format != "dummy"

        def on_progress(progress: DownloadProgress) -> None:
            loop.call_soon_threadsafe(self._report, f"downloading: {progress}")

        return await asyncio.to_thread(locate, self._settings, weights=needs_weights, on_progress=on_progress)

    async def _choose_fast_paths(self, rendezvous_path: str) -> FastPaths:
        """Those of the wanted ones that pass their check on every rank."""
        names = [name for name, is_wanted in self._wanted_paths._asdict().items() if is_wanted]
        if not names:
            return FastPaths()
        by_rank = await self._run_phase("check_fast_paths", names, rendezvous_path, _CHECK_TIMEOUT_S)
        passed = {}
        for name in names:
            causes = {rank: failed[name] for rank, failed in enumerate(by_rank) if name in failed}
            passed[name] = not causes
            if causes:
                told = " ".join(f"On rank {rank}: {cause}." for rank, cause in causes.items() if cause != STOPPED)
                logger.warning("%s: %s is off, because its check failed. %s", self._id, name, told)
            else:
                logger.info("%s: %s agrees with the plain all-reduce, and is on", self._id, name)
        return FastPaths(**passed)

    async def _connect(self, rendezvous_path: str, fast_paths: FastPaths) -> None:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await self._run_phase("connect", rendezvous_path, fast_paths)
        except (TimeoutError, RankError) as error:
            cause = str(error) or f"It had not ended after {_CONNECT_TIMEOUT_S:.0f} s."
            advice = _NCCL_ADVICE if self._settings.device == "cuda" else ""
            raise DeploymentError(f"{self._id}: the ranks' first all-reduce failed. {cause}{advice}") from None

    async def _connect_context_groups(self) -> None:
        size, timeout_s = self._settings.context_parallel_size, self._settings.step_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self._run_phase("connect_context_group")
        except (TimeoutError, RankError) as error:
            cause = str(error) or f"It had not ended in step_timeout_s ({timeout_s:g})."
            raise DeploymentError(
                f"{self._id}: the preflight of context_parallel_size: {size} failed. {cause} To serve without dividing "
                "the cache, set context_parallel_size: 1."
            ) from None

    async def _run_phase(self, phase: str, *arguments: Any) -> list[Any]:
        """A phase may take any time, as long as some rank makes progress."""
        results = asyncio.ensure_future(self._executor.call(phase, *arguments))
        progress: list[str] = []
        changed_at_s = time.monotonic()
        try:
            while not (await asyncio.wait([results], timeout=_POLL_PERIOD_S))[0]:
                latest = await self._ask_progress() or progress
                if latest != progress:
                    progress, changed_at_s = latest, time.monotonic()
                    self._show(progress)
                elif time.monotonic() - changed_at_s > _STALL_TIMEOUT_S:
                    raise DeploymentError(f"{self._id} made no progress for {_STALL_TIMEOUT_S:.0f} s: {progress}")
            return results.result()
        finally:
            results.cancel()

    async def _ask_progress(self) -> list[str]:
        """Empty if a rank doesn't answer. If it has died, the phase's own call says so."""
        with suppress(TimeoutError, RankError):
            async with asyncio.timeout(_LOG_PERIOD_S):
                return await self._executor.call("progress")
        return []

    def _show(self, progress: list[str]) -> None:
        summary = "; ".join(dict.fromkeys(progress))
        self._report(summary)
        if time.monotonic() - self._logged_at_s >= _LOG_PERIOD_S:
            self._logged_at_s = time.monotonic()
            logger.info("%s: %s", self._id, summary)
