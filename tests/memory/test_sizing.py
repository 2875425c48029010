"""The memory plan's arithmetic, and the remedies that a refusal names."""

import re

import pytest

from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Limits
from glm_ray.memory.remedies import Placing, refusal
from glm_ray.memory.sizing import (
    GIB,
    MIB,
    Footprint,
    Memory,
    Scratch,
    TowerFootprint,
    loaded_bytes,
    make_plan,
    smallest,
)

PAGE_BYTES = 92 * 64 * 1024  # GLM-4.6 at TP4
STATE_BYTES = 34 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)  # GLM-5.3-Flash at TP4
SCRATCH = Scratch(0, 150_000, 1_400_000, 600_000)
PLAIN = Footprint(92, 202752, 80 * GIB, 0, PAGE_BYTES, 0, SCRATCH)
HYBRID = Footprint(45, 2**20, 80 * GIB, 0, 11 * 64 * 1056, STATE_BYTES, SCRATCH)


def on_gpu(**values):
    return Settings(**{"model": "m", "device": "cuda", "gpu_memory_fraction": 1} | values)


def gpu(room_gib):
    """A GPU that has so much room left once a rank has loaded."""
    return Memory(loaded_bytes(on_gpu(), PLAIN) + int(room_gib * GIB))


def sizes(room_gib, role="prefill", footprint=PLAIN, **values):
    plan = make_plan(on_gpu(**values), role, footprint, gpu(room_gib))
    assert plan.fits
    return plan.limits


def remedies(memory, footprint=PLAIN, host_gpus=16, **values):
    """The message, and each change that it names, once it has been seen to fit."""

    def measure(settings):
        weight_bytes = footprint.weight_bytes * 4 // settings.tensor_parallel_size
        page_bytes = footprint.page_bytes // (2 if settings.kv_cache_dtype == "fp8" else 1)
        weight_bytes -= footprint.tower.weight_bytes * settings.language_model_only
        return Footprint(**vars(footprint) | {"weight_bytes": weight_bytes, "page_bytes": page_bytes})

    def fits(settings):
        return all(make_plan(settings, role, measure(settings), memory).fits for role in settings.roles)

    settings = on_gpu(**values)
    assert not fits(settings)
    message = str(refusal(settings, measure(settings), memory, measure, Placing.on_one_host(settings, host_gpus)))
    named = message.partition("It fits with ")[2].removesuffix(".").split("; or with ")
    changes = [dict(re.findall(r"(\w+): ([\w.]+)", remedy)) for remedy in named if remedy]
    assert all(fits(Settings.parse(settings.model_dump() | change)) for change in changes)
    return message, changes


def test_on_a_tight_gpu_an_auto_pool_comes_before_long_chunks_and_many_slots():
    limits, unasked = sizes(5), sizes(5, max_total_tokens=1024)
    assert limits.max_model_len >= 32768 and 256 < limits.max_prefill_tokens < unasked.max_prefill_tokens
    assert sizes(5, max_model_len=4096).max_prefill_tokens == unasked.max_prefill_tokens


def test_auto_takes_the_largest_chunk_and_gives_the_rest_to_the_pool():
    plan = make_plan(on_gpu(), "prefill", PLAIN, gpu(40))
    assert (plan.limits.max_prefill_tokens, plan.limits.max_num_seqs, plan.limits.max_model_len) == (
        16384,
        1024,
        202752,
    )
    assert 0 <= plan.budget_bytes - plan.planned_bytes < PAGE_BYTES
    assert 33 * GIB < plan.limits.num_pages * PAGE_BYTES < 40 * GIB - 16384 * 150_000


@pytest.mark.parametrize("footprint", [PLAIN, HYBRID], ids=["plain", "hybrid"])
@pytest.mark.parametrize(
    ("values", "budget_gib"),
    [({"gpu_memory_fraction": 0.5}, 100), ({"shards_per_gpu": 2, "gpu_memory_fraction": 0.9}, 90)],
)
def test_auto_fills_the_shards_budget_and_no_more_of_the_gpu(footprint, values, budget_gib):
    plan = make_plan(on_gpu(**values), "prefill", footprint, Memory(200 * GIB))
    assert 0 <= budget_gib * GIB - plan.planned_bytes < footprint.page_bytes
    assert plan.items["KV pool"] > plan.limits.num_pages * footprint.page_bytes > GIB


def test_with_little_room_the_chunk_the_slots_and_the_context_shrink():
    limits = sizes(4)
    assert (limits.max_prefill_tokens, limits.max_num_seqs) == (1024, 64)
    assert limits.max_model_len == limits.num_pages * 64 < 202752


def test_auto_sizes_give_way_to_a_pool_that_is_set():
    limits = sizes(40, max_total_tokens=sizes(40).num_pages * 64 + 20_000)
    assert limits.max_prefill_tokens < 16384


def test_memory_that_is_found_in_use_comes_out_of_the_pool():
    plan = make_plan(on_gpu(), "prefill", PLAIN, Memory(gpu(40).total_bytes, unplanned_bytes=100 * PAGE_BYTES))
    assert plan.limits.num_pages == sizes(40).num_pages - 100


@pytest.mark.parametrize("mode", ["colocated", "disaggregated"])
def test_a_plan_that_is_one_mib_short_names_the_largest_chunk_that_fits(mode):
    values = {"mode": mode, "max_prefill_tokens": 8192, "max_total_tokens": 100_000, "max_num_seqs": 256}
    needed_bytes = make_plan(on_gpu(**values), on_gpu(**values).roles[0], PLAIN, gpu(40)).planned_bytes
    message, changes = remedies(Memory(needed_bytes - MIB), **values)
    assert message.startswith("The memory plan is 1 MiB short")
    assert changes[:3] == [{"max_prefill_tokens": "8128"}, {"max_total_tokens": "99904"}, {"max_num_seqs": "255"}]
    assert changes[3:] == [{"kv_cache_dtype": "fp8"}, {"tensor_parallel_size": "8"}]


@pytest.mark.parametrize("footprint", [PLAIN, HYBRID], ids=["plain", "hybrid"])
@pytest.mark.parametrize("keys", [["max_total_tokens"], ["max_model_len"], ["max_total_tokens", "max_model_len"]])
@pytest.mark.parametrize("room_gib", [3, 9])
def test_a_pool_that_does_not_fit_names_one_that_does(room_gib, keys, footprint):
    _, changes = remedies(gpu(room_gib), footprint, **dict.fromkeys(keys, 2**20))
    assert list(changes[0]) == keys
    assert int(changes[0][keys[0]]) // 64 * footprint.page_bytes > 0.5 * room_gib * GIB


def test_leaving_the_vision_tower_out_is_named_only_if_there_is_one():
    seeing = Footprint(**vars(PLAIN) | {"tower": TowerFootprint(weight_bytes=5 * GIB)})
    assert "language_model_only: true (which refuses images" in remedies(gpu(0), seeing)[0]
    assert "language_model_only" not in remedies(gpu(0))[0]


def test_a_higher_fraction_is_named_and_never_the_whole_gpu():
    assert {"gpu_memory_fraction": "0.83"} in remedies(Memory(100 * GIB), gpu_memory_fraction=0.8)[1]
    assert remedies(Memory(83 * GIB), gpu_memory_fraction=0.8)[1] == [{"tensor_parallel_size": "8"}]


def test_a_remedy_that_leaves_little_of_use_says_so():
    message, _ = remedies(Memory(100 * GIB), gpu_memory_fraction=0.8)
    assert re.search(
        r"0.83 \(but only with a context of [\d,]+ tokens and \d+ requests at once\); or with \w+: 8.$", message
    )


def test_when_no_single_change_will_do_sizes_go_back_to_auto():
    values = {"max_total_tokens": 10**7, "max_num_seqs": 10**5}
    assert remedies(gpu(9), **values)[1] == [dict.fromkeys(values, "auto")]
    assert remedies(gpu(-9), **values)[1] == [{"tensor_parallel_size": "8"} | dict.fromkeys(values, "auto")]
    assert "No setting makes it fit" in remedies(gpu(-50), **values)[0]


def test_on_cpu_auto_is_small_but_keeps_to_what_is_set():
    def on_cpu(**values):
        footprint = Footprint(30, 131072, GIB, 0, 16 * 15360, 0, Scratch())
        return make_plan(Settings(model="m", device="cpu", **values), "prefill", footprint, Memory(16 * GIB))

    assert on_cpu().limits == Limits(16, 1024, 16384, 512, 32, page_bytes=16 * 15360)
    assert on_cpu(max_model_len=40001).limits.num_pages == 2501
    assert on_cpu(max_total_tokens=100).limits == Limits(16, 6, 96, 512, 32, page_bytes=16 * 15360)
    assert on_cpu(max_total_tokens=10**5).fits and not on_cpu(max_total_tokens=10**6).fits


def test_a_replica_holds_what_its_smallest_rank_holds():
    assert smallest([Limits(64, 9, 500, 8192, 8), Limits(64, 7, 448, 16384, 8)]) == Limits(64, 7, 448, 8192, 8)


@pytest.mark.parametrize(
    ("role", "mode"), [("prefill", "disaggregated"), ("decode", "disaggregated"), ("decode", "colocated")]
)
@pytest.mark.parametrize("room_gib", [3, 12, 50])
def test_recurrent_state_and_the_pool_share_the_room(room_gib, role, mode):
    limits = sizes(room_gib, role, HYBRID, mode=mode)
    state_bytes = (limits.max_num_seqs + 1 + limits.num_checkpoints) * STATE_BYTES
    assert 0.2 < state_bytes / (room_gib * GIB) < 0.5
    assert 0.45 < (state_bytes + limits.num_pages * HYBRID.page_bytes) / (room_gib * GIB) < 1
    assert limits.has_state and limits.num_checkpoints
    without_host = sizes(room_gib, role, HYBRID, mode=mode, host_cache_gib=0)
    assert bool(without_host.num_checkpoints) == (role == "prefill" or mode == "colocated")


def test_state_gives_way_to_a_pool_that_is_set():
    limits = sizes(12, "decode", HYBRID, mode="colocated", max_prefill_tokens=6144, max_total_tokens=500_000)
    assert limits.num_pages == 500_000 // 64 and limits.max_num_seqs >= 16 <= limits.num_checkpoints


def test_state_that_does_not_fit_names_its_setting():
    assert list(remedies(gpu(12), HYBRID, max_state_checkpoints=1000)[1][0]) == ["max_state_checkpoints"]


def test_fewer_checkpoints_leave_more_slots():
    few, auto = (sizes(12, "prefill", HYBRID, max_state_checkpoints=count) for count in (8, "auto"))
    assert few.num_checkpoints == 8 and few.max_num_seqs > 1.5 * auto.max_num_seqs


@pytest.mark.parametrize(
    ("mode", "host_gpus", "advice"),
    [
        ("colocated", 8, "It fits with tensor_parallel_size: 8."),
        ("disaggregated", 8, "It fits with tensor_parallel_size: 8, mode: colocated."),
        ("colocated", 4, "it needs 8 of them on one host"),
    ],
)
def test_a_shard_is_not_advised_to_take_more_gpus_than_it_sees(mode, host_gpus, advice):
    memory = Memory(83 * GIB, host_gpus=16)  # CUDA_VISIBLE_DEVICES hides the others
    assert advice in remedies(memory, host_gpus=host_gpus, mode=mode, gpu_memory_fraction=0.8)[0]
