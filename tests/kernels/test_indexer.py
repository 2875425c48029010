"""The kernels of DSA's indexer against the reference."""

from functools import partial

import pytest
import torch

from benchmarks.timing import microseconds
from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, IndexKeyWeights, Selection
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.triton.index_keys import index_queries, store_index_keys
from glm_ray.kernels.triton.index_scores import index_scores
from glm_ray.kernels.triton.selection import select_best
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, RandomStep, normal
from tests.support.kernels import assert_near, copy, exhaustive, real, repeatable

F32 = torch.float32
KEY_DTYPES = [pytest.param(FP8, id="fp8"), pytest.param(DTYPE, id="16_bits")]
RAGGED = [(1, 4), (1, 7), (1, 20), (2, 8), (3, 13), (4, 4), (9, 34)]  # pools begun 0 to 3 tokens before the step


def empty_selection(step, count, pool):
    return Selection(torch.zeros(step.num_tokens, count, dtype=torch.int32, device=DEVICE), pool)


@pytest.mark.parametrize(
    ("sequences", "width", "rope", "pool"),
    [
        (RAGGED, 32, 16, 1),
        (RAGGED, 32, 0, 4),
        real([(9000, 65536)], 128, 64, 1),
        real([*RAGGED, (9001, 65536)], 128, 0, 4),
    ],
)
@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_store_index_keys(sequences, width, rope, pool, dtype):
    step, stride = RandomStep(sequences), width * (1 + (pool > 1)) + 32
    weights = IndexKeyWeights(normal(2, width, dtype=F32), 0.1, normal(pool, width, dtype=F32) if pool > 1 else None)
    arguments = (normal(step.num_tokens, stride) + 1, weights, step.cos_sin(rope), step.metadata)
    keys, windows = step.paged(width, dtype, pool), step.blocks(pool - 1, stride) if pool > 1 else None
    expected = copy(keys)
    store_index_keys(*arguments, keys, windows)
    reference.store_index_keys(*arguments, expected, windows)
    tolerance = 0.08 if dtype == FP8 else 5e-3  # one tie in rounding
    assert_near(*(cache.float().flatten(0, 1).nan_to_num(1) for cache in (keys, expected)), tolerance)
    assert (keys.view(torch.uint8) != expected.view(torch.uint8)).float().mean() < 0.005


@pytest.mark.parametrize(("tokens", "width", "rope"), [(3, 32, 16), (2, 32, 0), real(16384, 128, 64), real(7, 128, 0)])
@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_index_queries(tokens, width, rope, dtype):
    arguments = (
        normal(tokens, 32, width),
        normal(tokens, width + 32),
        RandomStep([(tokens, tokens)]).cos_sin(rope),
        dtype,
    )
    (values, weights), expected = repeatable(index_queries, *arguments), reference.index_queries(*arguments)
    assert_near(values, expected[0], 0.01)
    assert_near(weights, expected[1], 1e-5)


@pytest.mark.parametrize(
    ("sequences", "first_token", "width", "count", "pool"),
    [
        ([(1, 5), (1, 700), (1, 17), (1, 16)], 0, 32, 16, 1),
        ([(1, 5), (11, 1203)], 2, 32, 4, 4),
        real([(1, 65536), *((1, 2000 + 31 * index) for index in range(63))], 0, 128, 2048, 1),
        real([(1, 65535)], 0, 128, 512, 4),
        real([(1, 9), (1024, 65536)], 2, 128, 2048, 1),
        real([(4099, 4099)], 0, 128, 512, 4),
    ],
)
@pytest.mark.parametrize("dtype", KEY_DTYPES)
@pytest.mark.usefixtures("tuned_and_portable")
def test_index_scores(sequences, first_token, width, count, pool, dtype):
    step = RandomStep(sequences, 16 if sequences[0][0] > 1 else 64)
    tokens, scores_width = step.num_tokens - first_token, (max(step.host_metadata.lengths) // pool // 16 + 1) * 16
    q, weights = normal(step.num_tokens, 32, width).to(dtype), normal(step.num_tokens, 32, dtype=F32)
    arguments = (
        q,
        weights,
        step.paged(width, dtype, pool),
        step.metadata,
        empty_selection(step, count, pool),
        first_token,
    )
    seen = (step.metadata.positions[first_token:, None] + 1) // pool
    defined = (torch.arange(scores_width, device=DEVICE) < seen) & (seen > count)

    def run(operation):
        scores = torch.full((tokens + 1, scores_width), torch.nan, device=DEVICE)
        operation(*arguments, scores[:tokens], sequences[-1][0] > 1)
        assert scores[tokens].isnan().all()
        return torch.where(defined, scores[:tokens], 0)

    assert_near(repeatable(run, index_scores), run(reference.index_scores), 2e-3)


SCORES = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs(),
    "few_values": lambda x: x.round(),  # zeros of both signs among them
    "all_equal": lambda x: torch.ones_like(x),
    "rising": lambda x: x.abs().cumsum(1),
    "periodic": lambda x: x + 9 * (torch.arange(x.shape[1], device=DEVICE) % 32 < 3),  # the best share a few maxima
    "one_page": lambda x: x[:, torch.arange(x.shape[1], device=DEVICE) % 64],  # as in the preflight
    "outlier": lambda x: x.index_fill(1, torch.tensor(0, device=DEVICE), 1e6),
    "infinite": lambda x: torch.where(x > 0.5, torch.inf, x),
}


@pytest.mark.parametrize("kind", [exhaustive(kind) if kind in ("negative", "outlier") else kind for kind in SCORES])
@pytest.mark.parametrize(
    ("sequences", "count", "pool"),
    [
        ([(1, 9), (1, 300), (1, 33), (4, 18)], 16, 1),
        ([(1, 5), (1, 500), (5, 45)], 10, 4),
        real([(1, 9), (1, 1_000_000), (9, 2052), (9, 4100), (200, 65536)], 2048, 1),
        real([(1, 9), (9, 2055), (9, 4103), (999, 65536)], 512, 4),
    ],
)
@pytest.mark.usefixtures("tuned_and_portable")
def test_select_best_is_exact(sequences, count, pool, kind):
    step = RandomStep(sequences)
    scores = SCORES[kind](
        normal(step.num_tokens - 1, (max(step.host_metadata.lengths) // pool // 16 + 1) * 16, dtype=F32)
    )
    selects = (step.metadata.positions + 1) // pool > count

    def run(operation):
        selection = empty_selection(step, count, pool)
        operation(scores, step.metadata, selection, 1, step.page_size)
        return selection.slot_mapping[selects]

    assert torch.equal(repeatable(run, select_best), run(reference.select_best))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all_equal", "one_page", "outlier"])
@pytest.mark.skipif(
    "select_best" not in devices.architecture(DEVICE).tuned_kernels, reason="only the CUDA kernel has this bound"
)
def test_scores_that_crowd_together_are_selected_in_a_few_passes(kind):
    """Eight at scores_width, against two. The preflight's scores all tie, for 16,384 tokens of the longest context."""
    step = RandomStep([(64, 2**20)])
    scores, selection = normal(64, 2**20, dtype=F32), empty_selection(step, 2048, 1)
    spread_us, crowded_us = (
        min(microseconds([partial(select_best, values, step.metadata, selection, 0, step.page_size)]))
        for values in (scores, SCORES[kind](scores))
    )
    assert crowded_us < 15 * spread_us


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7FC00000, -1])
@pytest.mark.usefixtures("tuned_and_portable")
def test_scores_of_nan_still_select_tokens_of_the_same_sequence(bits):
    """Attention reads whatever was selected, so a wrong token would be another request's."""
    step = RandomStep([(1, 30), (1, 600)])
    selection = Selection(torch.full((2, 16), -1, dtype=torch.int32, device=DEVICE), 1)
    select_best(torch.full((2, 608), bits, dtype=torch.int32, device=DEVICE).view(F32), step.metadata, selection, 0, 16)
    assert (selection.slot_mapping.cpu() == torch.tensor(step.host_metadata.pages[:, :1]) * 16 + torch.arange(16)).all()
