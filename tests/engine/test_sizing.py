import re

import pytest

from glm_ray.engine.cards import card_index
from glm_ray.engine.sizing import GIB, GpuMemory, resolve, smallest
from glm_ray.errors import DeploymentError
from glm_ray.messages import Limits
from glm_ray.settings import Settings

PAGE_BYTES = 92 * 64 * 1024  # GLM-4.6 at TP4


def on_gpu(room_gib, role="prefill", **settings):
    memory = GpuMemory(int(room_gib * GIB), row_bytes=150_000, sequence_bytes=1_400_000)
    return resolve(Settings(model="m", device="cuda", **settings), role, 202752, PAGE_BYTES, memory)


def test_auto_takes_the_largest_chunk_and_gives_the_rest_to_the_pool():
    limits = on_gpu(40)
    assert (limits.max_prefill_tokens, limits.max_model_len) == (16384, 202752)
    assert 34 * GIB < limits.num_pages * PAGE_BYTES < 40 * GIB - 16384 * 150_000


def test_with_little_room_the_chunk_and_the_context_shrink():
    limits = on_gpu(4)
    assert limits.max_prefill_tokens == 4096
    assert limits.max_model_len == limits.num_pages * 64 < 202752


@pytest.mark.parametrize("key", ["max_total_tokens", "max_model_len"])
def test_a_size_that_does_not_fit_names_one_that_does(key):
    fitting = on_gpu(4).num_pages * 64
    with pytest.raises(DeploymentError, match=f"{key} is 200000.*Set it to {fitting} "):
        on_gpu(4, **{key: 200000})
    assert on_gpu(4, **{key: fitting}) == on_gpu(4)


def test_no_room_at_all_names_the_settings_that_help():
    with pytest.raises(DeploymentError, match="max_num_seqs"):
        on_gpu(1)


def test_on_cpu_auto_is_small_but_follows_what_is_set():
    def on_cpu(**settings):
        return resolve(Settings(model="m", device="cpu", **settings), "prefill", 131072, 16 * 15360, None)

    assert on_cpu() == Limits(16, 1024, 16384, 512, 32)
    assert on_cpu(max_model_len=40001).num_pages == 2501
    assert on_cpu(max_total_tokens=100) == Limits(16, 6, 96, 512, 32)
    with pytest.raises(DeploymentError, match="max_total_tokens is 10000000000"):
        on_cpu(max_total_tokens=10**10)


def test_a_replica_holds_what_its_smallest_rank_holds():
    assert smallest([Limits(64, 9, 500, 8192, 8), Limits(64, 7, 448, 16384, 8)]) == Limits(64, 7, 448, 8192, 8)


@pytest.mark.parametrize(
    ("assigned", "mask", "indexes"),
    [([4, 5, 6, 7], None, [4, 5, 6, 7]), ("4567", "4,5,6,7", [0, 1, 2, 3]), (["GPU-b", 2], "2,GPU-a,GPU-b", [2, 0])],
)
def test_a_shard_finds_its_card(assigned, mask, indexes):
    assert [card_index(card, mask) for card in assigned] == indexes


STATE_BYTES = 34 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)  # GLM-5.3-Flash at TP4


def with_state(room_gib, role, **settings):
    memory = GpuMemory(int(room_gib * GIB), row_bytes=250_000, sequence_bytes=1_400_000)
    return resolve(Settings(model="m", device="cuda", **settings), role, 2**20, 11 * 64 * 1056, memory, STATE_BYTES)


@pytest.mark.parametrize(
    ("role", "mode"), [("prefill", "disaggregated"), ("decode", "disaggregated"), ("decode", "colocated")]
)
@pytest.mark.parametrize("room_gib", [3, 12, 50])
def test_recurrent_state_and_the_pool_share_the_room(room_gib, role, mode):
    limits = with_state(room_gib, role, mode=mode)
    state_bytes = (limits.max_num_seqs + 1 + limits.num_checkpoints) * STATE_BYTES
    assert 0.25 < state_bytes / (room_gib * GIB) < 0.5
    assert 0.55 < (state_bytes + limits.num_pages * 11 * 64 * 1056) / (room_gib * GIB) < 1
    assert limits.has_state and bool(limits.num_checkpoints) == (role == "prefill" or mode == "colocated")


def test_state_gives_way_to_a_pool_that_was_asked_for():
    limits = with_state(12, "decode", mode="colocated", max_prefill_tokens=6144, max_total_tokens=500_000)
    assert limits.num_pages == 500_000 // 64 and limits.max_num_seqs >= 16 <= limits.num_checkpoints


def test_state_that_does_not_fit_names_its_settings():
    with pytest.raises(DeploymentError, match=r"recurrent state 3\d\.\d GiB.*max_state_checkpoints or max_num_seqs"):
        with_state(12, "prefill", max_state_checkpoints=1000)


@pytest.mark.parametrize("key", ["max_total_tokens", "max_model_len"])
@pytest.mark.parametrize("room_gib", [6, 12, 50])
def test_the_pool_that_an_error_names_fits_and_leaves_room_for_streams(room_gib, key):
    with pytest.raises(DeploymentError) as caught:
        with_state(room_gib, "decode", mode="colocated", **{key: 10**8})
    named = int(re.search(r"Set it to (\d+)", str(caught.value))[1])
    limits = with_state(room_gib, "decode", mode="colocated", **{key: named})
    assert limits.max_num_seqs == limits.num_checkpoints == 16


def test_fewer_checkpoints_leave_more_slots():
    few, auto = (with_state(12, "prefill", max_state_checkpoints=count) for count in (8, "auto"))
    assert few.num_checkpoints == 8 and few.max_num_seqs > 1.5 * auto.max_num_seqs
