"""Attention over a divided cache: each kernel against the reference, and all together against undivided attention."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, PARTIAL_TAIL, HeldKeys, KeyLists, MlaCache, Selection
from glm_ray.kernels.reference.partial_attention import log_sums_of
from glm_ray.kernels.triton import backend
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, RandomStep, normal
from tests.support.kernels import assert_near, exhaustive, real, repeatable

SMALL = [(1, 1), (1, 150), (2, 38)]
DECODES = [(1, 1 + 997 * index % 5000) for index in range(300)]


def select(step, count, pool):
    selection = Selection(torch.empty(step.num_tokens, count, dtype=torch.int32, device=DEVICE), pool)
    scores = torch.rand(step.num_tokens, max(step.host_metadata.lengths) // pool, device=DEVICE)
    reference.select_best(scores, step.metadata, selection, 0, step.page_size)
    selection.slot_mapping[(step.metadata.positions + 1) // pool <= count] = 2**30  # never to be read
    return selection


def listed(keys):
    return keys.slot_mapping * (torch.arange(keys.slot_mapping.shape[1], device=DEVICE) < keys.counts[:, None])


@pytest.mark.parametrize(
    ("sequences", "count", "pool", "ranks"),
    [(SMALL, 35, 1, 2), (SMALL, 8, 4, 8), real([*DECODES[:9], (3000, 65536)], 2048, 1, 8), real(DECODES, 512, 4, 4)],
)
def test_list_keys(sequences, count, pool, ranks):
    step = RandomStep(sequences)
    selection, piece_pages = select(step, count, pool), step.num_pages // 2
    indices = torch.randperm(step.num_pages, device=DEVICE, dtype=torch.int32)
    gathered = HeldKeys(16, ranks, range(ranks), piece_pages, torch.where(indices < piece_pages, indices, -1))
    for held, first in ((HeldKeys(16, ranks, range(1, 2)), 0), (gathered, 1)):
        arguments = (step.metadata, selection, first, step.num_tokens - first, held)
        actual, expected = backend.list_keys(*arguments), reference.list_keys(*arguments)
        assert torch.equal(actual.counts, expected.counts) and torch.equal(listed(actual), listed(expected))
        assert expected.counts.any()


@pytest.mark.parametrize("kv_dtype", [DTYPE, exhaustive(FP8)])
@pytest.mark.parametrize(
    ("sequences", "ranks", "heads", "rank", "rope", "count", "pool"),
    [
        (SMALL, 2, 3, 32, 16, None, 1),
        (SMALL, 2, 18, 32, 0, 8, 4),
        real([(1, 1), (1, 65536)], 8, 8, 512, 64, 2048, 1),
        real([(1, 65536), (1, 3), (100, 9000)], 4, 5, 512, 64, None, 1),
        real(DECODES, 8, 3, 512, 64, None, 1),
        real([*DECODES[:60], (1, 65535)], 4, 16, 512, 0, 512, 4),
        real([(700, 700), (512, 65536)], 2, 8, 512, 64, 2048, 1),
        real([(300, 2200)], 2, 32, 512, 64, 2048, 1),
    ],
)
@pytest.mark.usefixtures("mla_paths")
def test_the_ranks_partial_attentions_merge_to_the_whole(sequences, ranks, heads, rank, rope, count, pool, kv_dtype):
    """At a real rank, pages lie as in a pool of 78 layers, so that offsets pass 2**31 elements."""
    step = RandomStep(sequences, 64 if rank == 512 else 16)
    whole = MlaCache(step.paged(rank, kv_dtype), step.paged(rope) if rope else None)
    selection, scale = select(step, count, pool) if count else None, 4 * rank**-0.5
    q, partials = normal(ranks, step.num_tokens, heads, rank + rope), []
    for owner in range(ranks):
        layers = 78 * ranks if rank == 512 and len(sequences) < 9 and owner == 0 else 2
        own = MlaCache(*(None if part is None else strided(part[:, owner::ranks], layers) for part in whole))
        keys = KeyLists((step.metadata.positions + ranks - owner) // ranks)
        if selection:
            held = HeldKeys(step.page_size, ranks, range(owner, owner + 1))
            keys = reference.list_keys(step.metadata, selection, 0, step.num_tokens, held)
        partials.append(backend.partial_attention(q, own, step.metadata, keys, scale))
        expected = reference.partial_attention(q, own, step.metadata, keys, scale)
        assert_near(partials[-1][..., :rank].flatten(0, 2), expected[..., :rank].flatten(0, 2), 1e-2)
        torch.testing.assert_close(log_sums_of(partials[-1]), log_sums_of(expected), atol=0.02, rtol=0)

    def merge(partials):
        backend.merge_partials(partials, out := q.new_empty((*q.shape[:3], rank + PARTIAL_TAIL)))
        return out[..., :rank].transpose(1, 2).flatten(0, 2)

    expected = reference.mla_attention(q.transpose(1, 2).flatten(0, 1), whole, step.metadata, selection, scale)
    assert_near(repeatable(merge, torch.stack(partials)), expected.flatten(0, 1), 1e-2)


def strided(part, layers):
    return part.new_empty((len(part), layers, *part.shape[1:]))[:, -1].copy_(part)


@pytest.mark.parametrize("ops", [reference, backend])
def test_a_merge_of_no_keys_has_none_and_one_with_a_nan_shows_it(ops):
    partials, out = torch.zeros(9, 2, 32 + PARTIAL_TAIL, dtype=DTYPE, device=DEVICE), normal(2, 32 + PARTIAL_TAIL)
    log_sums_of(partials)[:] = -torch.inf
    log_sums_of(partials)[3, 1], log_sums_of(partials)[8, 1] = torch.nan, 1.0
    ops.merge_partials(partials, out)
    assert not out[0, :32].any() and log_sums_of(out)[0] == -torch.inf and out[1, :32].isnan().all()
