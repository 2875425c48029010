"""A rank's start-up on a GPU, run on meta tensors, with stand-ins for CUDA's own calls."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from benchmarks.memory import worst_requests
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.images import Pixels, PromptImage
from glm_ray.ipc.requests import LogitsProcessing, Request
from glm_ray.kernels.interface import FP8
from glm_ray.kernels.runtime.architectures import ARCHITECTURES
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.triton import batched_gemm
from glm_ray.memory.sizing import GIB, RUNTIME_BYTES, arena_bytes, loaded_bytes
from glm_ray.models.loader.sources import Shapes
from glm_ray.replica.engine import Engine
from glm_ray.sampling.logits_processors import LogitsProcessors
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.worker import gpu_device, worker
from glm_ray.worker.allocations import META, Allocations
from glm_ray.worker.model_runner import ModelRunner
from glm_ray.worker.pending_output import PendingOutput
from tests.support.engines import gpu_config
from tests.support.families import FAMILIES, full_unless
from tests.support.hopper import pretend_architecture


@pytest.fixture
def gpu(checkpoint, monkeypatch):
    """A GPU of 4 GiB. `gpu.start(family, **settings)` gives a worker that has planned and loaded."""
    gpu = SimpleNamespace(used_bytes=GIB // 2)

    def start(family="glm4_moe", tower=None, **values):
        folder = checkpoint("block", **gpu_config(family), **{"tower": tower} if tower else {}).folder
        fixed = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "tensor_parallel_size": 1}
        settings, config = Settings(model="m", mode="colocated", **fixed, **values), read_config(folder)
        rank = worker.Worker(settings, config, "decode", 0, META, lambda _: None)
        gpu.footprint = rank.measure(settings)
        rank._on_gpu = True
        rank.plan(gpu.footprint)
        rank.load(folder)
        return rank

    def blank_samples(pending):
        count, accepted = len(pending._samples.tensors[0]), pending._accepted
        return ModelRunnerOutput(
            [0] * count, [0.0] * count, None, None, None if accepted is None else [0] * len(accepted)
        )

    gpu.start = start
    with Allocations():
        torch.empty(1, device="meta")  # torch looks at its own functions on first use, and must see the real ones
    for name in ("synchronize", "graph_pool_handle", "Stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (4 * GIB - gpu.used_bytes, 4 * GIB))
    monkeypatch.setattr(worker, "Dummy", lambda config, _: Shapes(config))
    monkeypatch.setattr(PendingOutput, "wait", blank_samples)
    monkeypatch.setattr(gpu_device, "_PREDECESSOR_TIMEOUT_S", 0)
    with Allocations() as gpu.allocations:
        yield gpu


def recorder(variants):
    def record(launcher, grid, tensors, constants, integers=(), warps=4, stages=3):
        # Kernels assume that the last dimension is contiguous, except one that is told its weights' strides.
        packed = tensors[::2] if launcher is batched_gemm._batched_gemm else tensors
        assert all(tensor is None or tensor.numel() < 2 or tensor.stride(-1) == 1 for tensor in packed)
        kinds = [
            None if tensor is None else (tensor.dtype, tensor.storage_offset() * tensor.itemsize % 16)
            for tensor in tensors
        ]
        variants.add((launcher, constants, warps, stages, *kinds))

    return record


@pytest.mark.parametrize("family", FAMILIES)
def test_after_the_preflight_a_flood_needs_no_new_kernel_and_no_more_scratch(gpu, monkeypatch, family):
    variants, peaks, launch = set(), [], ModelRunner.launch

    def measured_launch(runner, step):
        before = gpu.allocations.peak_bytes = gpu.allocations.live_bytes
        pending = launch(runner, step)
        peaks.append((gpu.allocations.peak_bytes - before, len(step.slots), min(step.lengths), step.top_logprobs))
        return pending

    rank = gpu.start(family, max_prefill_tokens=3000, max_num_seqs=24, max_total_tokens=8192)
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    monkeypatch.setattr(ModelRunner, "launch", measured_launch)
    rank.allocate(limits := rank.join())
    assert (24, 2048, 20) in [shape[1:] for shape in peaks]
    warmed, worst_bytes, scheduler = set(variants), max(peaks)[0], Scheduler(limits)
    Engine(scheduler, rank.runner.launch).generate(worst_requests(limits, 300))
    assert scheduler.preemptions and variants == warmed and max(peaks)[0] <= 1.05 * worst_bytes


def test_after_the_preflight_a_flood_of_images_needs_no_new_kernel_and_stays_within_the_arena(gpu, monkeypatch):
    variants, sizes = set(), [(8, 8), (1, 64), (3, 7), (5, 1), (2, 2)] * 3
    wide_tower = {"intermediate_size": 8192}  # so that it needs more scratch than any chunk
    rank = gpu.start("glm5_next", wide_tower, max_prefill_tokens=64, max_num_seqs=4, max_total_tokens=2048)
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    rank.allocate(rank.join())
    warmed, before = set(variants), gpu.allocations.live_bytes
    gpu.allocations.peak_bytes = before
    engine = Engine(rank.new_scheduler(), rank.runner.launch)
    for index, (rows, columns) in enumerate(sizes):
        engine.add(Request(str(index), [1] * 70, 1, images=[PromptImage(2, rows, columns, bytes([index]))]))
    while engine.scheduler.live:
        engine.step()
        while engine.wanted_pixels:
            wanted = engine.wanted_pixels.pop()
            rows, columns = sizes[wanted.digest[0]]
            engine.supply(Pixels(wanted.request_id, wanted.digest, bytes(rows * columns * 28 * 28 * 3)))
    scratch, peak_bytes = gpu.footprint.scratch, gpu.allocations.peak_bytes - before
    assert variants == warmed and engine.scheduler.images.num_encoded == len(sizes)
    assert arena_bytes(replace(scratch, image_bytes=0), 64, 4) < peak_bytes <= arena_bytes(scratch, 64, 4)


@pytest.mark.parametrize("family", [full_unless(family == "glm5_next", family) for family in FAMILIES])
def test_without_fp8_no_kernel_gets_any_and_the_planned_scratch_holds(gpu, monkeypatch, family):
    variants = set()
    pretend_architecture(monkeypatch, ARCHITECTURES[80])
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    rank = gpu.start(family, max_prefill_tokens=512, max_num_seqs=4, max_total_tokens=8192)
    rank.allocate(limits := rank.join())
    before = gpu.allocations.peak_bytes = gpu.allocations.live_bytes
    Engine(Scheduler(limits), rank.runner.launch).generate([Request("long", [1] * 2000, 2)])
    assert gpu.allocations.peak_bytes - before <= gpu.footprint.scratch.peak_bytes(512, 1)
    assert variants and [variant for variant in variants if (FP8, 0) in variant[4:]] == []


def test_logits_processors_and_scoring_need_no_new_kernel_and_stay_within_the_arena(gpu, monkeypatch):
    variants = set()
    rank = gpu.start(max_prefill_tokens=512, max_num_seqs=100, max_total_tokens=65536)
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    rank.allocate(limits := rank.join())
    warmed, before = set(variants), gpu.allocations.live_bytes
    gpu.allocations.peak_bytes = before
    logits_processing = LogitsProcessing(1, 1, 1.1, dict.fromkeys(range(301), 1.0), 5)
    requests = [
        Request(str(index), [1] * (1 + index % 9), 12, logits_processing=logits_processing, prompt_logprobs=20)
        for index in range(100)
    ]
    Engine(Scheduler(limits), rank.runner.launch, processors=LogitsProcessors(301)).generate(requests)
    scratch = gpu.footprint.scratch
    assert variants == warmed and scratch.extras_bytes >= 64 * 301 * 12
    assert gpu.allocations.peak_bytes - before <= arena_bytes(scratch, 512, 100)


@pytest.mark.parametrize(
    "family", ["glm4_moe", pytest.param("glm4_moe_lite", marks=pytest.mark.full), "glm_moe_dsa", "glm5_next"]
)
def test_speculation_reads_no_tensor_needs_no_new_kernel_and_stays_in_its_graphs(gpu, monkeypatch, family):
    """Meta tensors can't be read, so any wait for the GPU would raise."""
    variants, eager, stages = set(), [], ModelRunner._verify_stages
    sizes = {"max_prefill_tokens": 512, "max_num_seqs": 21, "max_total_tokens": 8192}
    rank = gpu.start(family, **sizes, speculative_tokens=3, adaptive_speculation=False)
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    rank.allocate(limits := rank.join())
    monkeypatch.setattr(ModelRunner, "_verify_stages", lambda *arguments: eager.append(arguments) or stages(*arguments))
    warmed, before, scheduler = set(variants), gpu.allocations.live_bytes, rank.new_scheduler()
    gpu.allocations.peak_bytes = before
    Engine(scheduler, rank.runner.launch).generate(worst_requests(limits, 300))
    assert scheduler.drafted_tokens and variants == warmed and not eager
    assert gpu.allocations.peak_bytes - before <= arena_bytes(gpu.footprint.scratch, 512, 4 * 21)


def test_other_processes_on_the_gpu_shrink_the_pool_and_then_get_it_refused(gpu):
    alone = gpu.start().memory_plan
    gpu.used_bytes = RUNTIME_BYTES + GIB
    beside = gpu.start().memory_plan
    assert beside.items["found in use"] == GIB
    assert alone.items["KV pool"] - beside.items["KV pool"] > GIB / 2
    gpu.used_bytes = int(3.7 * GIB)
    with pytest.raises(DeploymentError, match=r"short.*2\.70 GiB that other processes use"):
        gpu.start()


def test_a_dead_shards_memory_is_waited_for(gpu, monkeypatch):
    gpu.used_bytes = int(3.7 * GIB)
    monkeypatch.setattr(gpu_device, "_PREDECESSOR_TIMEOUT_S", 30)
    monkeypatch.setattr(gpu_device.time, "sleep", lambda _: setattr(gpu, "used_bytes", GIB // 2))
    assert "found in use" not in gpu.start().memory_plan.items


def test_memory_that_loading_took_beyond_the_plan_shrinks_auto_sizes_and_refuses_no_others(gpu):
    auto = gpu.start(host_cache_gib=0)  # whose `auto` goes by the host's free memory, which moves
    planned = auto.memory_plan.limits
    sizes = {"max_prefill_tokens": planned.max_prefill_tokens, "max_num_seqs": planned.max_num_seqs}
    exact = gpu.start(max_total_tokens=planned.num_pages * 64, host_cache_gib=0, **sizes)
    gpu.used_bytes = loaded_bytes(auto.settings, gpu.footprint) + 100 * gpu.footprint.page_bytes
    assert auto.join().num_pages == planned.num_pages - 100
    assert exact.join() == planned


def test_running_out_of_memory_in_the_preflight_names_what_to_change(gpu, monkeypatch):
    rank = gpu.start()
    limits = rank.join()
    monkeypatch.setattr(ModelRunner, "capture_decode_graphs", MagicMock(side_effect=torch.OutOfMemoryError("no room")))
    with pytest.raises(DeploymentError, match=r"in the preflight.*gpu_memory_fraction.*no room"):
        rank.allocate(limits)
