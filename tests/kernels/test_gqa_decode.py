import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, Heads
from glm_ray.kernels.triton import gqa_decode as launcher
from glm_ray.kernels.triton.gqa_decode import gqa_decode
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, RandomStep, normal
from tests.support.kernels import assert_near, exhaustive, real, repeatable


@pytest.mark.parametrize("kv_dtype", [DTYPE, exhaustive(FP8)])
@pytest.mark.parametrize(
    ("heads", "tokens_per_seq", "lengths"),
    [
        (Heads(6, 2, 32), 1, [1, 128, 129]),
        (Heads(2, 1, 16), 1, [4300]),  # more splits than are merged at once
        (Heads(6, 2, 32), 4, [4, 66, 130]),  # some tokens see nothing of the last split
        (Heads(12, 1, 64), 8, [200]),
        exhaustive(Heads(4, 4, 16), 2, [3, 140] * 16 + [9, 1100]),  # the GPU is full, and only the last is split
        exhaustive(Heads(32, 32, 16), 1, [1, 70] * 17),  # so many programs that none is split
        real(Heads(24, 2, 128), 4, [60000]),
        real(Heads(24, 2, 128), 8, [9 + 37 * index for index in range(64)]),
        real(Heads(12, 1, 128), 1, [1 + 7 * index % 200 for index in range(1024)]),
    ],
)
def test_matches_planned_attention(heads, tokens_per_seq, lengths, kv_dtype):
    step = RandomStep([(tokens_per_seq, length) for length in lengths])
    cache = step.paged(2 * heads.key_value * heads.width, kv_dtype).unflatten(2, (2, heads.key_value, heads.width))
    q, planned = (
        normal(step.num_tokens, heads.query, heads.width) * 2,
        reference.PagedAttention(heads, DTYPE, kv_dtype, DEVICE),
    )
    planned.plan(step.host_metadata)
    for operation in (gqa_decode, reference.gqa_decode):
        found = repeatable(operation, q, cache, step.metadata, tokens_per_seq)
        assert_near(found.flatten(0, 1), planned(q, cache, step.metadata).flatten(0, 1), 1e-2)


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize("max_programs", [24, 3], ids=["only_the_long_one_is_split", "none_is_split"])
def test_on_a_gpu_that_three_programs_fill(monkeypatch, max_programs, kv_dtype):
    monkeypatch.setattr(launcher, "count_splits", lambda _: 1)
    monkeypatch.setattr(launcher, "_MAX_PROGRAMS", max_programs)
    step = RandomStep([(2, 3), (2, 140), (2, 1100)])
    arguments = normal(6, 4, 16) * 2, step.paged(32, kv_dtype).unflatten(2, (2, 1, 16)), step.metadata, 2
    assert_near(gqa_decode(*arguments).flatten(0, 1), reference.gqa_decode(*arguments).flatten(0, 1), 1e-2)


def test_tokens_that_a_sequence_does_not_need_change_nothing():
    step = RandomStep([(4, 70), (4, 9)])
    arguments = normal(8, 6, 32), step.paged(128).unflatten(2, (2, 2, 32)), step.metadata, 4
    whole = gqa_decode(*arguments)
    step.metadata.positions[2:4], step.metadata.slots[2:4] = 0, 99
    padded, live = gqa_decode(*arguments), [0, 1, 4, 5, 6, 7]
    assert_near(padded[live], whole[live], 1e-3)
    assert_near(padded, reference.gqa_decode(*arguments), 1e-2)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_key_that_is_not_finite_reaches_the_output_from_any_split():
    step = RandomStep([(1, 300)], 64)
    cache = step.paged(64).unflatten(2, (2, 1, 32))
    cache[step.host_metadata.pages[0, 2], 5, 0] = torch.nan
    assert gqa_decode(normal(1, 2, 32), cache, step.metadata, 1).isnan().all()
