"""Takes all ranks of a replica through the phases of the start-up together, and watches that they make progress."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from glm_ray.config.model_config import DsaConfig
from glm_ray.config.parallel import FastPaths
from glm_ray.config.settings import Role, Settings
from glm_ray.config.stages import cut_into_stages
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits, StageReport
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.log import logger
from glm_ray.memory.context_parallel import choose_context_parallel_size, divided
from glm_ray.memory.sizing import smallest
from glm_ray.models.loader.download import DownloadProgress
from glm_ray.models.loader.stage_tensors import StageTensors
from glm_ray.replica.executor import ByStage, Executor, RankError, by_stage
from glm_ray.replica.fast_path_checks import STOPPED
from glm_ray.replica.hosts.stage_host import OpenedHost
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
    fast_paths: FastPaths
    stages: list[StageReport]


def gpu_ids(settings: Settings, opened: list[Opened]) -> ByStage[list[str]]:
    return ByStage([rank.gpu_id for rank in ranks if rank.gpu_id] for ranks in by_stage(settings, opened))


def _digest(facts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()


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
        self._hosts: list[OpenedHost] = await self._executor.call_hosts("open")
        self._config = self._hosts[0].config
        if other := next((host for host in self._hosts if host.config != self._config), None):
            raise DeploymentError(
                f"{self._id}: the config.json of {self._settings.model}, or a file beside it, differs between "
                f"{self._hosts[0].name} and {other.name}. Give every host the same files."
            )
        return await self._run_phase("open", self._config)

    async def plan(self, opened: list[Opened], agree: Agree) -> None:
        self._check_index_keys(opened, agree)
        footprints = {size: footprint for rank in opened for size, footprint in rank.footprints.items()}
        size = min(footprints)
        if len(footprints) > 1:
            memory = min((rank.memory for rank in opened), key=lambda memory: memory.total_bytes)
            linked_gpus = min(await self._executor.call_hosts("count_linked", gpu_ids(self._settings, opened)))
            size = choose_context_parallel_size(self._settings, footprints, memory, linked_gpus, self._role)
            if self._settings.mode == "disaggregated":  # replicas' GPUs may differ, and their pages should not
                pool = f" of {self._role}" if self._settings.has_unlike_pools else ""
                size = int(agree(f"context_parallel_size{pool}", str(size)))
            logger.info("%s: context_parallel_size is %d; NVLink joins %d of its GPUs", self._id, size, linked_gpus)
        self._settings = divided(self._settings, size)
        limits = smallest(await self._run_phase("plan", size, footprints[size]))
        self._wanted_paths = FastPaths.wanted(self._settings, limits.max_prefill_tokens)

    async def load(self, agree: Agree) -> Loaded:
        settings, config = self._settings, self._config
        rendezvous_paths = ByStage(host.rendezvous_path for host in self._hosts)
        fast_paths = await self._choose_fast_paths(rendezvous_paths)
        await self._connect(rendezvous_paths, fast_paths)
        if settings.context_parallel_size != 1:
            await self._connect_context_groups()
        logger.info("%s: the memory plan fits; fetching and loading %s", self._id, settings.model)
        stages = cut_into_stages(settings, config)
        tensors = ByStage(StageTensors.of(settings, config, self._role, stage) for stage in stages)
        folders = await self._download(tensors)
        await self._run_phase("load", folders)
        limits = smallest(await self._run_phase("join"))
        weights_id = checksum = _digest(await self._run_phase("weights_id"))
        if settings.has_unlike_pools:
            weights_id = await self._sample_weights(folders, tensors)
        ranks = await self._run_phase("allocate", limits, weights_id)
        if limits.num_host_pages:
            await self._run_phase("map_host_cache", ByStage(await self._executor.call_hosts("open_host_cache")))
            await self._executor.call_hosts("close_host_cache")
        self._check_weights(weights_id, checksum, agree)  # last, so that weights that failed a start bind no replica
        reports = [
            StageReport(host.address, stage.layers[0], stage.layers[-1])
            for host, stage in zip(self._hosts, stages, strict=True)
        ]
        return Loaded(limits, ranks, fast_paths, reports)

    def _check_index_keys(self, opened: list[Opened], agree: Agree) -> None:
        """They are the one part of a page whose format depends on the GPU."""
        if not isinstance(self._config, DsaConfig):
            return
        kinds = {str(rank.has_fp8) for rank in opened}
        cause = "DSA caches its index keys in FP8 only on GPUs with FP8"
        if len(kinds) > 1:
            raise DeploymentError(f"{self._id}: {cause}, and only some of its GPUs have it. Set accelerator_type.")
        if self._settings.mode == "disaggregated" and agree("has_fp8", *kinds) not in kinds:
            raise DeploymentError(
                f"{self._id} can't exchange KV pages with this deployment's first replica: {cause}, which only one of "
                "the two has. Give both pools such GPUs, or neither, with accelerator_type, or set mode: colocated."
            )

    def _check_weights(self, weights_id: str, checksum: str, agree: Agree) -> None:
        """KV transfers and replays both need every replica to have the first one's weights.

        The checksum covers every byte, but can be compared only between replicas that divide the weights alike.
        """
        settings = self._settings
        layout = f"{settings.pipeline_parallel_size} x {settings.tensor_parallel_size} shards"
        if agree("weights", weights_id) != weights_id or agree(f"weights in {layout}", checksum) != checksum:
            hosts = " or ".join(dict.fromkeys(host.name for host in self._hosts))
            raise DeploymentError(
                f"{self._id}: the weights or the config.json of {settings.model} on {hosts} "
                "differ from those that this deployment's first replica loaded. Give every host the same files. To "
                "serve new ones, run `glm-ray rollout --restart`."
            )

    async def _sample_weights(self, folders: ByStage[Path], tensors: ByStage[StageTensors]) -> str:
        """An id of the weights that is the same in every layout."""
        uses_draft_layer = self._settings.uses_draft_layer(self._config)
        samples = await self._executor.call_hosts("sample_weights", folders, tensors, uses_draft_layer)
        return _digest([self._config.model_dump_json(), *sorted(set().union(*samples))])

    async def _download(self, tensors: ByStage[StageTensors]) -> ByStage[Path]:
        self._report("finding the weights")
        folders = asyncio.ensure_future(self._executor.call_hosts("download", tensors))
        try:
            while not (await asyncio.wait([folders], timeout=_POLL_PERIOD_S))[0]:
                if begun := list(filter(None, await self._executor.call_hosts("download_progress"))):
                    self._report(f"downloading: {DownloadProgress(*map(sum, zip(*begun, strict=True)))}")
            return ByStage(folders.result())
        finally:
            folders.cancel()

    async def _choose_fast_paths(self, rendezvous_paths: ByStage[str]) -> FastPaths:
        """Those of the wanted ones that pass their check on every rank."""
        names = [name for name, is_wanted in self._wanted_paths._asdict().items() if is_wanted]
        if not names:
            return FastPaths()
        by_rank = await self._run_phase("check_fast_paths", names, rendezvous_paths, _CHECK_TIMEOUT_S)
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

    async def _connect(self, rendezvous_paths: ByStage[str], fast_paths: FastPaths) -> None:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await self._run_phase("connect", rendezvous_paths, fast_paths)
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
