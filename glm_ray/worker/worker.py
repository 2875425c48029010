"""One rank's start-up, in the phases that a replica takes all its ranks through together.

`plan` and `load` have no collective in them, so ranks may take as long as they like and finish far apart. `connect`
comes between the two, so that a host whose ranks can't reach each other fails before the download.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from glm_ray.config.model_config import DsaConfig, ModelConfig
from glm_ray.config.parallel import FastPaths, ParallelLayout
from glm_ray.config.settings import Role, Settings
from glm_ray.config.stages import cut_into_stages
from glm_ray.distributed.exchanges import ExchangeStream
from glm_ray.distributed.group import Group
from glm_ray.distributed.peer_all_reduce import PeerAllReduce
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.ahead import compiling_ahead
from glm_ray.kernels.runtime.dispatch import backend_for
from glm_ray.kv_cache.host.copier import HostCopier
from glm_ray.memory import sizing
from glm_ray.memory.host import read_host_memory
from glm_ray.memory.remedies import Placing, check_host_cache, refusal
from glm_ray.models.cost import ModelCost
from glm_ray.models.families import build_model, build_tower
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.read_ahead import ReadAhead
from glm_ray.models.loader.reader import Checksum, TensorReader
from glm_ray.models.loader.sources import Dummy, Safetensors
from glm_ray.models.loader.stage_tensors import layer_of
from glm_ray.models.step_time import StepTime
from glm_ray.scheduler.budget import StepTarget
from glm_ray.scheduler.drafting import Drafter
from glm_ray.scheduler.images import ImageScheduler
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.spec_decode.draft_length import DraftLength
from glm_ray.worker import gpu_device, preflight
from glm_ray.worker.context_check import check_divided_attention
from glm_ray.worker.dummy_steps import dummy_step
from glm_ray.worker.image_encoder import ImageEncoder
from glm_ray.worker.model_runner import ModelRunner
from glm_ray.worker.profile_run import ProfileRun, measure
from glm_ray.worker.runners import Runner, new_runner

_PROBE_TOKENS = 1024


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()


class Worker:
    """Call the phases, from `plan` to `map_host_cache`, in the order in which they stand, and all from one thread.

    `settings` has a real device and dtype, not `auto`. `report` is told of each piece of progress, and
    `wait_for_power` blocks while the power budget has no room for more work.
    """

    def __init__(
        self,
        settings: Settings,
        config: ModelConfig,
        role: Role,
        rank: int,
        device: torch.device,
        report: Callable[[str], None],
        wait_for_power: Callable[[], object] | None = None,
    ) -> None:
        self.settings, self.config, self.role, self.device = settings, config, role, device
        self.parallel_layout = ParallelLayout.from_settings(settings)
        self.stage = cut_into_stages(settings, config)[self.parallel_layout.stage_of(rank)]
        self._rank = rank
        self._report, self._wait_for_power = report, wait_for_power
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(device)  # first, since importing FlashInfer already makes CUDA calls
        has_fp8 = devices.architecture(device).has_fp8
        self.context = RankContext.of(settings, config, rank, backend_for(device), device, has_fp8)
        self.group.pace = self._pace
        self.host_copier: HostCopier | None = None
        self._vision = settings.vision(config) if settings.takes_prompts(role) else None
        self._own_vision = self._vision if self.stage.is_first else None  # if this rank holds the tower
        self._encoder: ImageEncoder | None = None

    @property
    def group(self) -> Group:
        return self.context.group

    @property
    def runner(self) -> ModelRunner:
        """On the last or only stage."""
        assert isinstance(self.stage_runner, ModelRunner)
        return self.stage_runner

    def measure(self, settings: Settings) -> sizing.Footprint:
        """What the model would need on this rank's device."""
        return measure(settings, self.config, self.context.has_fp8)

    def plan(self, footprint: sizing.Footprint) -> None:
        """Refuses a deployment that doesn't fit. It needs no weights."""
        self._footprint = footprint.in_pool(self.settings, self.role)
        check_host_cache(self.settings, footprint, read_host_memory())
        memory = self._memory_before_loading()
        self.memory_plan = sizing.make_plan(self.settings, self.role, footprint, memory)
        if not self.memory_plan.fits:
            placing = Placing.on_one_host(self.settings, torch.cuda.device_count(), self.role)
            raise refusal(self.settings, footprint, memory, self.measure, placing)

    def connect(self, rendezvous_path: str, fast_paths: FastPaths) -> None:
        """All ranks must be given the same `fast_paths`."""
        self._report("trying an all-reduce")
        if self._on_gpu and self.settings.shards_per_gpu > 1:
            gpu_device.share_gpu_between_ranks(self.group.rank)
        if fast_paths.overlap_all_reduce:
            self.group.exchanges = ExchangeStream(self.device)
        self.group.connect(rendezvous_path, self.device, self.settings.step_timeout_s)
        if fast_paths.peer_all_reduce:
            self.group.peer_all_reduce = PeerAllReduce(self.device, self.context.dtype)

    def connect_context_group(self) -> None:
        """Only for a divided cache. It also checks that attention over the links is right."""
        self._report("checking attention over the divided cache")
        context_group = self.context.context_group
        context_group.connect_within(self.group, self.settings.step_timeout_s)
        joined: RankContext[Any] = replace(self.context, context_group=replace(context_group, joined=True))
        check_divided_attention(joined, sizing.page_size(self.settings))

    def load(self, folder: Path) -> None:
        settings, vision = self.settings, self._own_vision
        draft_layer = (
            self.config.num_hidden_layers if self.stage.is_last and settings.uses_draft_layer(self.config) else None
        )
        is_dummy = settings.load_format == "dummy"
        source = Dummy(self.config, self.device) if is_dummy else Safetensors(folder, draft_layer)
        paths = source.paths if isinstance(source, Safetensors) else []
        read_ahead = ReadAhead(paths, self.stage.layers.stop, self.group)
        checksum = Checksum(self.device)
        self._checksum = checksum.value  # the reader adds each tensor to it, in place
        reader = TensorReader(
            source, self.device, self.context.dtype, partial(self._before_tensor, read_ahead), checksum
        )
        with self._explaining_out_of_memory("loading"), closing(read_ahead):
            with self._compiling_meanwhile() if self._on_gpu else nullcontext():
                self._model = build_model(self.context, reader, draft_layer is not None, vision, self.stage)
                if vision:
                    # Decode replicas have no tower, and their checksum must be the same.
                    tower = build_tower(self.context, replace(reader, checksum=None), vision)
                    self._encoder = ImageEncoder(tower, vision, self.group, self._model.image_embeddings)
            if self._on_gpu:
                probe = self._new_probe()
                for num_tokens in preflight.powers_of_two(probe.limits.max_model_len):
                    self._report(f"trying the kernels with {num_tokens} tokens")
                    preflight.run_alone(probe, dummy_step([num_tokens]))

    def join(self) -> Limits:
        """Meet the other ranks, and return the sizes that this one can hold.

        If more memory is in use by now than was planned, `auto` sizes shrink. Sizes that the operator has set stay,
        and the excess comes out of the headroom, so that a long load is not thrown away for a few MiB.
        """
        self._report("meeting the other ranks")
        self.group.join()
        self.context.context_group.join()
        self._checksums = self._checksum.repeat(self.group.size)
        self.group.gather_rows(self._checksums)
        if self._on_gpu:
            probe = self._new_probe()
            preflight.run_alone(probe, dummy_step([probe.limits.max_model_len]))  # NCCL allocates on first use
            del probe
            memory = gpu_device.read_memory(self.settings, sizing.loaded_bytes(self.settings, self._footprint))
            if (plan := sizing.make_plan(self.settings, self.role, self._footprint, memory)).fits:
                self.memory_plan = plan
        return self.memory_plan.limits

    def allocate(self, limits: Limits) -> None:
        """Make the KV pool, the graphs and the scratch, and run the preflight in them."""
        self._report("allocating the KV pool")
        with self._explaining_out_of_memory("the preflight"):
            self.stage_runner = self._new_runner(limits)
            if self._on_gpu:
                self._warm_up(self.stage_runner)
            preflight.check_logits(self.stage_runner, self.settings.model)
        self.group.pace = None

    def map_host_cache(self, path: str) -> None:
        """`path` is from `new_shared_file`. The memory is pinned afterwards, in the background."""
        cache, num_pages = self.stage_runner.cache, self.stage_runner.limits.num_host_pages
        self.host_copier = HostCopier(cache, path, num_pages, self.group.rank, self.settings.step_timeout_s)

    def new_scheduler(self) -> Scheduler:
        settings, limits, drafter = self.settings, self.runner.limits, None
        if settings.speculative_tokens and self.role == "decode":
            max_copied_tokens = 0 if settings.speculative_method == "mtp" else settings.speculative_tokens
            drafter = Drafter(DraftLength(settings, self.config), max_copied_tokens)
        step_time = StepTime.estimate(self.config, self.group.size, self.kv_bytes_per_token)
        images = None
        if self._vision:
            images = ImageScheduler(self._vision, limits, partial(ModelCost(self.config).block_tokens, self._vision))
        return Scheduler(
            limits, drafter, target=StepTarget(step_time), images=images, num_stages=settings.pipeline_parallel_size
        )

    @property
    def kv_bytes_per_token(self) -> float:
        """On one rank of every stage together."""
        limits = self.stage_runner.limits
        return limits.page_bytes / limits.page_size * self.settings.pipeline_parallel_size

    @property
    def weights_id(self) -> str:
        """A hash of config.json and of the tensors that its stage's ranks have loaded, wherever those came from."""
        return _digest(self.config.model_dump_json(), self._checksums.tolist())

    @property
    def kv_format_id(self) -> str:
        """A hash of all that two replicas must share, besides their weights, for one to take the other's pages."""
        settings, config = self.settings, self.config
        has_fp8_index_keys = isinstance(config, DsaConfig) and self.context.quantises_activations
        dtypes = settings.dtype, settings.kv_cache_dtype, has_fp8_index_keys
        return _digest(settings.device, dtypes, sizing.page_size(settings), settings.uses_draft_layer(config))

    def _warm_up(self, runner: Runner) -> None:
        limits = runner.limits
        self._report("capturing CUDA graphs")
        if self.role == "decode":
            runner.capture_decode_graphs()
        if self.settings.takes_prompts(self.role):
            runner.capture_chunk_graphs()
        torch.cuda.empty_cache()  # what the captures' own stream cached is of no use to any step
        # This block is freed at once, but torch caches it and cuts each step's tensors from it. Between steps it is
        # whole again, so no order of requests can fragment it.
        num_samples = sizing.max_samples(self.settings, self.role, limits.max_num_seqs)
        arena_bytes = sizing.arena_bytes(self._footprint.scratch, limits.max_prefill_tokens, num_samples)
        torch.empty(arena_bytes, dtype=torch.uint8, device=self.device)
        if exchanges := self.group.exchanges:
            scratch = self._footprint.scratch
            exchanges.cache_memory(sizing.exchange_arena_bytes(scratch, limits.max_prefill_tokens, num_samples))
        self._report("preflight with prompt log-probabilities and logits processors")
        preflight.score_and_resample(runner, self.config.vocab_size)
        for progress, step in preflight.all_steps(limits, self.role, self._own_vision):
            self._report(progress)
            self._pace()
            preflight.run_alone(runner, step)

    def _memory_before_loading(self) -> sizing.Memory:
        if not self._on_gpu:
            return sizing.Memory.of_host()
        gpu_device.wait_for_budget(self.settings)
        return gpu_device.read_memory(self.settings, sizing.RUNTIME_BYTES)

    @contextmanager
    def _compiling_meanwhile(self) -> Iterator[None]:
        """While the body runs, a profile run finds the kernels that steps will launch, and threads compile them.

        A replica's ranks share their host's cores and its cache of kernels, so each takes only some of the steps.
        """
        limits, group = self.memory_plan.limits, self.group
        steps = preflight.steps_to_compile(limits, self.role)[group.rank :: group.size]
        threads = max(2, len(os.sched_getaffinity(0)) // group.size)

        def profile_run() -> None:
            profile = ProfileRun(self.settings, self.config, self.context.has_fp8, self.stage)
            profile.overlap(group.exchanges is not None)
            profile.run(limits, steps)

        with compiling_ahead(self.device, threads, profile_run):
            yield
            self._report("compiling kernels")

    @contextmanager
    def _explaining_out_of_memory(self, phase: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise DeploymentError(
                f"The plan fitted, but rank {self._rank} ran out of memory in {phase}. Another process may have "
                "taken some, or the checkpoint has fewer quantised tensors than its config implies. Lower "
                f"gpu_memory_fraction or max_total_tokens. {str(error).splitlines()[0]}"
            ) from None

    def _pace(self) -> None:
        """Wait until the power budget allows more work.

        It first waits for the GPU, or launches would run far ahead of it and a pause would come too late. During a
        capture nothing runs, and no wait is allowed.
        """
        if not self._wait_for_power:
            return
        if self.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.current_stream().synchronize()
        self._wait_for_power()

    def _before_tensor(self, read_ahead: ReadAhead, name: str) -> None:
        self._pace()
        if (layer := layer_of(name)) is None:
            self._report("loading")
            return
        read_ahead.reach(layer)
        if self.config.is_draft(layer):
            self._report("loading the draft layer")
        else:
            self._report(f"loading layer {layer + 1} of {self.config.num_hidden_layers}")

    def _new_runner(self, limits: Limits) -> Runner:
        return new_runner(self.context, self._model, self.parallel_layout, limits, self._encoder)

    def _new_probe(self) -> Runner:
        """A runner for one short sequence and with no KV pool, to run the model before the sizes are agreed."""
        limits = self.memory_plan.limits
        num_tokens = min(_PROBE_TOKENS, limits.max_prefill_tokens, limits.max_model_len)
        return self._new_runner(
            Limits(
                limits.page_size, num_pages=0, max_model_len=num_tokens, max_prefill_tokens=num_tokens, max_num_seqs=1
            )
        )
