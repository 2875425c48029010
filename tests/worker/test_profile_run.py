"""The plan's figures against what a rank really loads, and against the GPU path's allocations at real shapes."""

import random
from unittest.mock import MagicMock

import pytest
import torch
from msgspec.structs import replace

from benchmarks.slices import QUANTISATION_CONFIGS, SLICES, write_config
from glm_ray.config.model_files import read_config
from glm_ray.config.parallel import MIN_OVERLAPPED_TOKENS
from glm_ray.config.settings import Settings
from glm_ray.config.stages import cut_into_stages
from glm_ray.ipc.admission import Limits
from glm_ray.kernels import reference
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.devices import multiprocessors
from glm_ray.kernels.runtime.launch import Launcher
from glm_ray.kernels.runtime.nvrtc import Kernel
from glm_ray.memory.sizing import MIB, MIN_CHUNK_TOKENS, Memory, exchange_arena_bytes, make_plan
from glm_ray.models.families import build_model
from glm_ray.models.interface import RankContext
from glm_ray.models.loader.reader import TensorReader
from glm_ray.models.loader.sources import Safetensors
from glm_ray.worker.allocations import META, Allocations
from glm_ray.worker.dummy_steps import dummy_step, dummy_verify_step
from glm_ray.worker.preflight import all_steps, worst_steps, worst_verify_steps
from glm_ray.worker.profile_run import ProfileRun, measure
from tests.support.families import FAMILIES, full_unless
from tests.support.hopper import pretend_hopper
from tests.worker.test_worker import recorder

LIMITS = Limits(64, 0, 202752, 16384, 1024)


def held_bytes(root):
    storages, seen, pending = {}, set(), [root]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, type(reference)):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            pending += value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sum(storages.values())


def test_a_tensor_counts_until_its_last_view_is_gone():
    with Allocations() as allocations:
        for _ in range(2):  # the second time, shapes are remembered
            view = (torch.empty(100, device=META) + 1)[:3]
            assert (allocations.live_bytes, allocations.peak_bytes) == (400, 800)
            del view
    assert allocations.live_bytes == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("quantisation", "ranks", "drafts"), [(None, 1, 0), ("channel", 4, 0), ("block", 8, 1)])
def test_the_planned_weights_are_what_the_ranks_load(checkpoint, family, quantisation, ranks, drafts):
    folder = checkpoint(quantisation, family, **{"drafts": True} if drafts else {}).folder
    config, settings = (
        read_config(folder),
        Settings(model="m", device="cpu", dtype="bfloat16", tensor_parallel_size=ranks, speculative_tokens=drafts),
    )
    footprint, reader = (
        measure(settings, config),
        TensorReader(Safetensors(folder), torch.device("cpu"), torch.bfloat16, id),
    )
    loaded = [
        held_bytes(build_model(RankContext.of(settings, config, rank, reference, reader.device), reader, drafts))
        - footprint.workspace_bytes
        for rank in range(ranks)
    ]
    assert loaded[0] == footprint.weight_bytes
    assert loaded == pytest.approx([footprint.weight_bytes] * ranks, rel=0.01)


def test_only_the_pool_that_takes_prompts_plans_for_the_vision_tower(checkpoint):
    model, memory = checkpoint(None, "glm5_next", tower=True), Memory(2**34)
    settings = Settings(model="m", device="cpu", dtype="bfloat16", tensor_parallel_size=1)
    seeing, blind = (
        {role: make_plan(one, role, measure(one, read_config(model.folder)), memory) for role in one.roles}
        for one in (settings, settings.model_copy(update={"language_model_only": True}))
    )
    assert seeing["decode"] == blind["decode"]
    tower_bytes = sum(2 * tensor.numel() for name, tensor in model.tensors.items() if ".visual." in name)
    added = {item: size - blind["prefill"].items[item] for item, size in seeing["prefill"].items.items()}
    assert added["weights"] == pytest.approx(tower_bytes, rel=0.05)  # its MLPs are padded
    assert added["scratch"] == 2 * 64 * (model.config["hidden_size"] + 4 * 64) * 2


# A slice, its ranks, and how many of them divide its cache.
SLICES_AND_RANKS = [(name, 4, 1) for name in SLICES] + [("glm-5.2-rank", 2, 2)]
SLICES_AND_RANKS += [pytest.param((name, 1, 1), marks=pytest.mark.full) for name in SLICES]
SLICES_AND_RANKS += [pytest.param((name, n, n), marks=pytest.mark.full) for name in list(SLICES)[1:] for n in (4, 8)]


@pytest.fixture(scope="module", params=SLICES_AND_RANKS, ids=str)
def planned(request, tmp_path_factory):
    """The planned scratch, and a function that gives a step's."""
    name, ranks, dividing = request.param
    config = read_config(write_config(name, tmp_path_factory.mktemp("slice")))
    config = config.model_copy(update={"num_hidden_layers": min(8, config.num_hidden_layers)})
    settings = Settings(
        model="m", device="cuda", dtype="bfloat16", tensor_parallel_size=ranks, context_parallel_size=dividing
    )
    profile = ProfileRun(settings, config)
    return measure(settings, config).scratch, lambda step: profile.peak_bytes(LIMITS, step)


@pytest.mark.parametrize("name", SLICES)
def test_steps_with_a_draft_layer_stay_within_the_plan(tmp_path, name):
    config = read_config(write_config(name, tmp_path))
    config = config.model_copy(update={"num_hidden_layers": min(8, config.num_hidden_layers)})
    settings = Settings(model="m", device="cuda", dtype="bfloat16", tensor_parallel_size=1, speculative_tokens=7)
    limits, profile = replace(LIMITS, speculative_tokens=7), ProfileRun(settings, config)
    footprint, plain = measure(settings, config), measure(settings.model_copy(update={"speculative_tokens": 0}), config)
    assert footprint.weight_bytes > plain.weight_bytes and footprint.page_bytes > plain.page_bytes
    few = [dummy_verify_step(count, drafts, 100_000, 20) for count, drafts in ((1, 7), (4, 7), (33, 3), (256, 1))]
    for step in few + [step for _, step in (*worst_steps(limits), *worst_verify_steps(limits))]:
        num_tokens = sum(step.query_lens)
        samples = len(step.slots) * step.tokens_per_seq
        assert profile.peak_bytes(limits, step) <= footprint.scratch.peak_bytes(
            max(num_tokens, MIN_CHUNK_TOKENS), samples
        )


def test_the_preflight_comes_close_to_the_planned_scratch_and_stays_within_it(planned):
    scratch, peak_bytes = planned
    steps = [step for _, step in worst_steps(LIMITS)]
    assert all(len(step.slots) == 1024 and sum(step.query_lens) >= 16384 + 1023 for step in steps)
    assert min(steps[0].lengths) == 202752 and steps[0].top_logprobs == 20
    assert 0.65 < max(map(peak_bytes, steps)) / scratch.peak_bytes(16384 + 1024, 1024) <= 1


def test_no_mixture_of_chunks_and_streams_needs_more_than_was_planned(planned):
    (scratch, peak_bytes), choose = planned, random.Random(0)
    for _ in range(12):
        num_tokens = choose.choice([256, 1000, 5000, 16384])
        chunks = choose.choice([1, 3, num_tokens // 127, num_tokens // 128])
        query_lens = [1] * choose.choice([0, 7, 800]) + [num_tokens // chunks] * chunks
        lengths = [count + choose.choice([0, 3000, 60_000]) * (chunks < 4) for count in query_lens]
        assert peak_bytes(dummy_step(query_lens, lengths, 20)) <= scratch.peak_bytes(sum(query_lens), len(query_lens))


@pytest.mark.parametrize(
    ("quantisation", "has_fp8"), [("nvfp4", True), pytest.param("block", False, marks=pytest.mark.full)]
)
def test_unpacking_stays_within_the_plan_from_where_it_begins(tmp_path, monkeypatch, quantisation, has_fp8):
    changes = {"num_hidden_layers": 2, "quantization_config": QUANTISATION_CONFIGS[quantisation]}
    config = read_config(write_config("glm-4.7-flash", tmp_path, **changes))
    settings = Settings(model="m", device="cuda", dtype="bfloat16", tensor_parallel_size=1)
    scratch, profile, launched = (
        measure(settings, config, has_fp8).scratch,
        ProfileRun(settings, config, has_fp8),
        set(),
    )

    def assert_within_the_plan():
        for tokens in (MIN_CHUNK_TOKENS, 1024, 1025, 4097, 8193):
            assert profile.peak_bytes(LIMITS, dummy_step([tokens], [tokens])) <= scratch.peak_bytes(tokens, 1)

    assert_within_the_plan()
    pretend_hopper(monkeypatch)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.add(kernel.name))
    assert_within_the_plan()
    assert ("packed_gemm" in launched) == has_fp8


def test_eight_prompts_with_100k_cached_and_2k_new_stay_within_the_plan(planned):
    scratch, peak_bytes = planned
    cached, cold = (peak_bytes(dummy_step([2048] * 8, [length] * 8)) for length in (102_400 + 2048, 2048))
    assert cached <= scratch.peak_bytes(16384, 8)
    assert cached < cold + 64 * MIB  # all of the indexer's scores at once would be 6.8 GB


def test_the_hopper_kernels_need_no_more_than_the_portable_ones_that_are_planned(planned, monkeypatch):
    (_, peak_bytes), launched = planned, set()
    steps = [dummy_step(counts, [40_000] * len(counts), 20) for counts in ([1], [1] * 64, [1] * 1024, [600], [16384])]
    peak_bytes(steps[-1])  # a step frees the indices of the one before, so both passes must come after the same one
    portable = list(map(peak_bytes, steps))
    pretend_hopper(monkeypatch)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.add(kernel.name))
    assert max(peak_bytes(step) - bound for step, bound in zip(steps, portable, strict=True)) <= 0
    assert {"gemm", "skinny_gemm", "pack"} <= launched


@pytest.mark.parametrize(
    ("name", "ranks", "dividing"),
    [
        full_unless((name, ranks) == ("glm-5.2-rank", 8), name, ranks, 1 if name == "glm-4.6-rank" else ranks)
        for name in (*SLICES, "glm-5.2-rank-nvfp4")
        for ranks in (2, 8)
    ],
)
def test_overlapped_steps_stay_within_the_plan_and_need_no_kernel_that_the_warm_up_missed(
    tmp_path, monkeypatch, name, ranks, dividing
):
    config = read_config(write_config(name, tmp_path)).model_copy(update={"num_hidden_layers": 4})
    layout = {"tensor_parallel_size": ranks, "context_parallel_size": dividing}
    settings = Settings(model="m", device="cuda", dtype="bfloat16", **layout)
    scratch, profile, variants = measure(settings, config).scratch, ProfileRun(settings, config), set()
    profile.overlap(True)
    pretend_hopper(monkeypatch)
    monkeypatch.setattr(devices, "multiprocessors", multiprocessors)  # which exchanges make fewer
    monkeypatch.setattr(devices, "_all_multiprocessors", lambda _: 132)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **constants: variants.add((kernel, *constants.items())))
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    profile.run(LIMITS, [step for _, step in all_steps(LIMITS, "prefill")])
    warmed = set(variants)
    for query_lens in ([9001], [12289], [1] * 7 + [90, 14003], [127] * 97, [1] * 800 + [12287], [16383]):
        for past in (0, 60_000):
            profile.allocations.exchange_peak_bytes, num_tokens = 0, sum(query_lens)
            peak_bytes = profile.peak_bytes(LIMITS, dummy_step(query_lens, [count + past for count in query_lens]))
            assert peak_bytes <= scratch.peak_bytes(num_tokens, len(query_lens))
            exchange_bytes = profile.allocations.exchange_peak_bytes
            assert exchange_bytes <= exchange_arena_bytes(scratch, num_tokens, 0)
            assert (exchange_bytes > 0) == (num_tokens >= MIN_OVERLAPPED_TOKENS)
    assert variants == warmed and multiprocessors(META) == 132


@pytest.mark.parametrize("name", [full_unless(False, name) for name in SLICES])
def test_each_stage_stays_within_the_plan_and_needs_no_kernel_that_its_warm_up_missed(tmp_path, monkeypatch, name):
    config = read_config(write_config(name, tmp_path)).model_copy(update={"num_hidden_layers": 8})
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "speculative_tokens": 2}
    settings, limits = (
        Settings(model="m", device="cuda", dtype="bfloat16", **layout),
        replace(LIMITS, speculative_tokens=2),
    )
    scratch, variants = measure(settings, config).scratch, set()
    profiles = [ProfileRun(settings, config, stage=stage) for stage in cut_into_stages(settings, config)]
    pretend_hopper(monkeypatch)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **constants: variants.add((kernel, *constants.items())))
    monkeypatch.setattr(Launcher, "__call__", recorder(variants))
    steps = [dummy_step(query_lens, [60_000] * len(query_lens)) for query_lens in ([9001], [1] * 70 + [90, 14003])]
    steps += [dummy_verify_step(5, 1, 900), dummy_verify_step(33, 2, 100_000), dummy_verify_step(3, 2, 5000, 0, [700])]
    for profile in profiles:
        variants.clear()
        profile.run(limits, [step for _, step in all_steps(limits, "decode")])
        warmed = set(variants)
        for step in (*steps, *(step for _, step in worst_steps(limits))):
            num_tokens, num_samples = max(step.num_tokens, MIN_CHUNK_TOKENS), len(step.slots) * step.tokens_per_seq
            assert profile.peak_bytes(limits, step) <= scratch.peak_bytes(num_tokens, num_samples)
        assert variants == warmed


def test_scratch_does_not_grow_from_48k_to_160k_of_prompt(planned):
    _, peak_bytes = planned
    assert peak_bytes(dummy_step([16384], [10 * 16384])) < peak_bytes(dummy_step([16384], [3 * 16384])) + MIB


@pytest.mark.parametrize(
    ("name", "ranks", "kv"),
    [
        full_unless((name, ranks) == ("glm-5.3-flash-rank", 2), name, ranks, kv)
        for name in list(SLICES)[1:]
        for ranks, kv in ((2, "auto"), (4, "auto"), (8, "fp8"))
    ],
)
def test_a_divided_cache_stays_within_the_plan_at_a_context_of_a_million(tmp_path, name, ranks, kv):
    config = read_config(write_config(name, tmp_path, num_attention_heads=64, max_position_embeddings=2**20))
    config = config.model_copy(update={"num_hidden_layers": 4})
    layout = {"tensor_parallel_size": ranks, "context_parallel_size": ranks}
    settings = Settings(model="m", device="cuda", dtype="bfloat16", kv_cache_dtype=kv, **layout)
    scratch, profile = measure(settings, config).scratch, ProfileRun(settings, config)
    limits = replace(LIMITS, max_model_len=2**20)
    for query_lens, length in (
        ([16384], 2**20),
        ([16384], 270_000),
        ([256], 270_000),
        ([8192], 300_000),
        ([1] * 9 + [2048], 200_000),
    ):
        step = dummy_step(query_lens, [length] * len(query_lens))
        assert profile.peak_bytes(limits, step) <= scratch.peak_bytes(sum(query_lens), len(query_lens))


@pytest.mark.parametrize("limits", [Limits(16, 4, 64, 512, 3), Limits(16, 4, 64, 10, 32), Limits(16, 1, 1, 1, 1)])
def test_the_worst_steps_keep_to_any_limits(limits):
    for _, step in worst_steps(limits):
        assert step.query_lens == sorted(step.query_lens) and len(step.slots) == limits.max_num_seqs
        assert all(
            0 < num_tokens <= length <= limits.max_model_len
            for num_tokens, length in zip(step.query_lens, step.lengths, strict=True)
        )
        assert sum(step.query_lens) <= limits.max_prefill_tokens + limits.max_num_seqs


def test_planning_launches_no_kernel_that_a_real_step_has_compiled(monkeypatch):
    monkeypatch.setattr(devices, "stream_getter", lambda: int)
    kernel = MagicMock(fn=print)
    launcher = Launcher(kernel)
    for device in ("cpu", "cpu", "meta"):
        launcher((1, 1), (torch.empty(16, device=device),), ())
    first_launch = kernel.__getitem__.return_value
    assert first_launch.call_count == first_launch.return_value.run.call_count == 1
