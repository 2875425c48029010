"""How far `context_parallel_size: auto` divides."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import pytest

from glm_ray.config.model_files import read_config
from glm_ray.config.parallel import context_parallel_sizes
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.memory.context_parallel import choose_context_parallel_size
from glm_ray.memory.remedies import Placing, refusal
from glm_ray.memory.sizing import GIB, Footprint, Memory, Scratch, make_plan
from glm_ray.power.telemetry import GpuFacts, count_linked
from glm_ray.replica.rank import Opened
from tests.support.scripted_start import opened_start_up

# GLM-5.2's cache, with weights that leave a GPU of 100 GiB about 90 for it.
FOOTPRINTS = {
    size: Footprint(78, 2**20, 0, 0, 64 * (89_900 // size + 2_700), 0, Scratch(), is_latent=True)
    for size in (1, 2, 4, 8)
}

LIMITS = Limits(64, 1, 64, 64, 1)


def on_gpus(**values):
    return Settings(**{"model": "m", "device": "cuda", "tensor_parallel_size": 8} | values)


def gpus(linked):
    ids = [str(index) for index in range(8)]
    groups = [ids[index // linked * linked :][:linked] for index in range(8)]
    return [GpuFacts(own, 0, None, 90, frozenset(group) - {own}) for own, group in zip(ids, groups, strict=True)]


@pytest.mark.parametrize(
    ("gpu_gib", "linked", "values", "expected"),
    [
        (200, 8, {}, 1),
        (110, 8, {}, 2),
        (60, 8, {}, 4),
        (40, 8, {}, 8),
        (20, 8, {}, 8),  # though that is short of 2M
        (20, 2, {}, 2),
        (20, 1, {}, 1),
        (20, 1, {"context_parallel_size": 4}, 4),
        (20, 8, {"max_total_tokens": 100_000}, 1),
        (20, 8, {"max_total_tokens": 500_000}, 4),
        (110, 8, {"max_num_seqs": 1}, 1),  # which can use no more than one context
        (1, 8, {}, 8),  # nothing fits, and the refusal should be of the best try
    ],
)
def test_it_divides_as_little_as_gives_the_most_tokens_up_to_two_million(gpu_gib, linked, values, expected):
    assert (
        choose_context_parallel_size(on_gpus(**values), FOOTPRINTS, Memory(gpu_gib * GIB), linked, "decode") == expected
    )


@pytest.mark.parametrize("linked", [1, 2, 4, 8])
def test_nvlink_must_join_every_group(linked):
    assert count_linked(gpus(linked)) == linked
    assert count_linked(gpus(linked)[1:5]) == (4 if linked == 8 else 1)
    assert count_linked([]) == 1


def test_only_a_latent_cache_on_gpus_of_its_own_is_divided_unasked(checkpoint):
    latent, gqa = (read_config(checkpoint(None, family).folder) for family in ("glm4_moe_lite", "glm4_moe"))
    assert context_parallel_sizes(on_gpus(tensor_parallel_size=4), latent) == [1, 2, 4]
    for settings, config in ((on_gpus(device="cpu"), latent), (on_gpus(shards_per_gpu=2), latent), (on_gpus(), gqa)):
        assert context_parallel_sizes(settings, config) == [1]
    with pytest.raises(DeploymentError, match="context_parallel_size is 2, but glm4_moe has no latent cache"):
        context_parallel_sizes(on_gpus(context_parallel_size=2), gqa)
    with pytest.raises(
        DeploymentError, match=r"context_parallel_size: should be a divisor of tensor_parallel_size \(4\)"
    ):
        Settings.parse({"model": "m", "context_parallel_size": 8})


def test_a_pool_of_a_set_size_is_divided_rather_than_leave_only_a_short_chunk():
    scratch = Scratch(token_bytes=250_000)
    footprints = {size: replace(footprint, scratch=scratch) for size, footprint in FOOTPRINTS.items()}
    settings, memory = on_gpus(max_total_tokens=350_000), Memory(40 * GIB)
    undivided = make_plan(settings, "prefill", footprints[1], memory)
    assert undivided.fits and undivided.limits.max_prefill_tokens < 16384
    assert choose_context_parallel_size(settings, footprints, memory, 8, "decode") == 2


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ({"context_parallel_size": 1}, "context_parallel_size: 4"),
        ({"tensor_parallel_size": 2, "context_parallel_size": 2}, "tensor_parallel_size: 4, context_parallel_size: 4"),
    ],
)
def test_a_pool_that_does_not_fit_undivided_is_told_to_divide(layout, advice):
    def measure(settings):
        return FOOTPRINTS[settings.context_parallel_size]

    settings = on_gpus(**layout, max_total_tokens=500_000)
    error = refusal(settings, measure(settings), Memory(20 * GIB), measure, Placing.on_one_host(settings, 16))
    assert f"or with {advice}" in str(error)


def test_a_check_that_hangs_names_the_setting():
    start_up = opened_start_up(on_gpus(context_parallel_size=2, step_timeout_s=0.01), hangs_in="connect_context_group")
    with pytest.raises(
        DeploymentError, match=r"preflight of context_parallel_size: 2 failed.*set context_parallel_size: 1"
    ):
        asyncio.run(start_up.load({}.setdefault))


def chosen_size(settings, role, gpu_gib, facts):
    start_up = opened_start_up(settings.for_pool(role), role, count_linked=8, plan=LIMITS)
    opened = [Opened(0, gpu.id, Memory(gpu_gib * GIB), FOOTPRINTS) for gpu in gpus(8)]
    asyncio.run(start_up.plan(opened, facts.setdefault))
    size, footprint = start_up._executor.arguments["plan"]
    assert footprint == FOOTPRINTS[size]
    return size


def test_pools_on_unlike_gpus_take_the_first_ones_choice():
    facts = {}
    assert [chosen_size(on_gpus(), role, gib, facts) for role, gib in (("prefill", 60), ("decode", 200))] == [4, 4]


def test_pools_with_their_own_settings_each_take_their_first_replicas_choice():
    settings, facts = on_gpus(decode={"max_num_seqs": 64}), {}
    replicas = [("prefill", 60), ("decode", 200), ("prefill", 200), ("decode", 60)]
    assert [chosen_size(settings, role, gib, facts) for role, gib in replicas] == [4, 1, 4, 1]


@pytest.mark.parametrize("mode", ["disaggregated", "colocated"])
def test_replicas_whose_index_keys_differ_are_refused_before_loading_if_they_would_exchange_them(mode):
    facts = {}

    def plan(*has_fp8, family="glm_moe_dsa"):
        opened = [Opened(0, "0", Memory(GIB), {1: FOOTPRINTS[1]}, each) for each in has_fp8]
        asyncio.run(opened_start_up(on_gpus(mode=mode), family=family, plan=LIMITS).plan(opened, facts.setdefault))

    plan(True)
    plan(True, True)
    plan(False, family="glm4_moe")
    with pytest.raises(DeploymentError, match="GPUs with FP8") if mode == "disaggregated" else nullcontext():
        plan(False)
    with pytest.raises(DeploymentError, match="only some of its GPUs have it"):
        plan(True, False)
