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
