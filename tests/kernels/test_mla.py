"""MLA's kernels against the reference."""

import pytest
import torch

from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, AttentionMetadata, MlaCache, Selection
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.kernels.triton.mla import mla_attention
from glm_ray.kernels.triton.mla_store import absorb_queries, rotate_ends, store_mla_cache
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, RandomStep, normal
from tests.support.kernels import assert_near, copy, exhaustive, real, repeatable

SMALL = [(1, 1), (1, 300), (1, 35), (1, 36), (6, 38)]
DECODES = [(1, 1 + 997 * index % 5000) for index in range(300)]


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(
    ("tokens", "query_rank", "rank", "rope", "group"),
    [(5, 384, 64, 16, 128), (3, 96, 32, 0, None), real(16384, 2048, 512, 64, 128), real(99, 1536, 512, 0, 128)],
)
def test_store_mla_cache(tokens, query_rank, rank, rope, group, kv_dtype):
    step = RandomStep([(tokens, tokens + 20)])
    step.metadata.slot_mapping[1] = -1  # another rank's
    projected = normal(tokens, query_rank + rank + 128) * normal(tokens, 1)
    arguments = (projected, normal(query_rank), 0.1, group, step.cos_sin(rope), step.metadata.slot_mapping)
    cache = MlaCache(step.paged(rank, kv_dtype), step.paged(rope) if rope else None)
    expected_cache = MlaCache(*map(copy, cache))
    (plain, x), expected = store_mla_cache(*arguments, cache), reference.store_mla_cache(*arguments, expected_cache)[0]
    assert_near(plain, expected, 4e-3)
    assert_near(dequantise(*x), expected.float(), 0.04)
    for part, expected_part in zip(cache, expected_cache, strict=True):
        if part is not None:
            assert_near(*(cache.float().flatten(0, 1).nan_to_num(1) for cache in (part, expected_part)), 0.03)


@pytest.mark.parametrize(("tokens", "heads", "width", "rope"), [(3, 5, 40, 16), real(16384, 20, 256, 64)])
def test_rotate_ends(tokens, heads, width, rope):
    q, cos_sin = normal(tokens, heads, width), RandomStep([(tokens, tokens)]).cos_sin(rope)
    expected = q.clone()
    rotate_ends(q, cos_sin)
    reference.rotate_ends(expected, cos_sin)
    assert_near(q, expected, 2e-3)


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "rank", "nope", "rope"),
    [
        (3, 2, 64, 192, 16),
        (2, 3, 32, 24, 0),
        *(real(tokens, 20, 512, 192, 64) for tokens in (1, 9, 50, 3000)),
        real(5, 16, 512, 256, 0),
    ],
)
@pytest.mark.usefixtures("tuned_and_portable")
def test_absorb_queries(tokens, heads, rank, nope, rope, by_token):
    out = normal(tokens + 1, heads, rank + rope).transpose(0, 1) if by_token else normal(heads, tokens + 1, rank + rope)
    cos_sin, expected = RandomStep([(tokens, tokens)]).cos_sin(rope), out.clone()
    arguments = normal(tokens, heads, nope + rope), cos_sin, normal(heads, rank, nope) * nope**-0.5
    absorb_queries(*arguments, out[:, :tokens])
    reference.absorb_queries(*arguments, expected[:, :tokens])
    assert_near(out.flatten(0, 1), expected.flatten(0, 1), 8e-3)


@pytest.mark.parametrize("kv_dtype", [DTYPE, exhaustive(FP8)])
@pytest.mark.parametrize(
    ("sequences", "heads", "rank"),
    [
        (SMALL[:2], 2, 64),
        *(real([(1, length)], 20, 512) for length in (1, 2100, 4100, 30000)),
        real([(1, 70), (3, 9000)], 8, 512),
        *(real(DECODES[:count], 8, 512) for count in (11, 50, 300)),
    ],
)
def test_attention_can_end_in_values(sequences, heads, rank, kv_dtype):
    """With few tokens, the splits of the keys are merged on the way. Only some of them have a key."""
    step = RandomStep(sequences, 64)
    cache, to_values = MlaCache(step.paged(rank, kv_dtype), step.paged(64)), normal(heads, 256, rank) * rank**-0.5
    arguments = (normal(heads, step.num_tokens, rank + 64), cache, step.metadata, None, 2 * rank**-0.5, to_values)
    actual = repeatable(lambda: mla_attention(*arguments).transpose(0, 1))
    assert actual.is_contiguous()
    assert_near(actual.flatten(0, 1), reference.mla_attention(*arguments).transpose(0, 1).flatten(0, 1), 1e-2)


@pytest.mark.parametrize("kv_dtype", [DTYPE, exhaustive(FP8)])  # doctor's case has an FP8 cache
@pytest.mark.parametrize(
    ("sequences", "heads", "rank", "rope", "count", "pool"),
    [
        (SMALL, 5, 32, 16, None, 1),
        (SMALL, 16, 32, 16, 35, 1),
        (SMALL, 36, 32, 0, 8, 4),
        ([(140, 150)], 3, 16, 0, 20, 4),
        real([(1, 65536), (1, 3), (100, 9000)], 20, 512, 64, None, 1),
        real(DECODES, 5, 512, 64, None, 1),
        real([(1, 1), (1, 64), (1, 65), (300, 300)], 32, 512, 64, 128, 1),
        real([(1, 7), (201, 201), (3, 9), (1, 10), (130, 4000)], 5, 512, 64, None, 1),
        real([(1, 65536)], 16, 512, 64, 2048, 1),
        real([(4096, 4096), (4096, 65536)], 16, 512, 64, 2048, 1),
        real([*DECODES[:60], (1, 65535)], 16, 512, 0, 512, 4),
        real([(4096, 4096), (4096, 65536)], 8, 512, 0, 512, 4),
    ],
)
@pytest.mark.usefixtures("mla_paths")
def test_mla_attention(sequences, heads, rank, rope, count, pool, kv_dtype):
    is_real = rank == 512  # then pages lie as in a pool of 78 layers, so that offsets pass 2**31 elements
    step = RandomStep(sequences, {8: 8, 32: 128}.get(heads, 64) if is_real else 16)
    cache = MlaCache(step.paged(rank, kv_dtype, layers=78 if is_real and len(sequences) < 9 else 2), None)
    cache, selection = cache._replace(rope_keys=step.paged(rope) if rope else None), None
    if count:
        selection = Selection(torch.empty(step.num_tokens, count, dtype=torch.int32, device=DEVICE), pool)
        scores = torch.rand(step.num_tokens, max(step.host_metadata.lengths) // pool, device=DEVICE)
        reference.select_best(scores, step.metadata, selection, 0, step.page_size)
        selection.slot_mapping[(step.metadata.positions + 1) // pool <= count] = 2**30  # never to be read
    arguments = (normal(heads, step.num_tokens, rank + rope), cache, step.metadata, selection, 2 * rank**-0.5)
    actual, expected = repeatable(mla_attention, *arguments), reference.mla_attention(*arguments)
    assert_near(actual.flatten(0, 1), expected.flatten(0, 1), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rope", "count", "pool"), [(16, 64, 256, 1), (8, 0, 64, 4)])
def test_a_token_has_the_same_bits_whichever_neighbour_it_is_paired_with(heads, rope, count, pool):
    """Dropping the first token gives every other a new partner. Scores spread widely, so that maxima often move."""
    step = RandomStep([(400, 400), (301, 333)], 64)
    cache = MlaCache(step.paged(512), step.paged(rope) if rope else None)
    selection = Selection(torch.empty(step.num_tokens, count, dtype=torch.int32, device=DEVICE), pool)
    reference.select_best(torch.rand(step.num_tokens, 400 // pool, device=DEVICE), step.metadata, selection, 0, 64)
    q = normal(heads, step.num_tokens, 512 + rope)
    whole = mla_attention(q, cache, step.metadata, selection, 0.5)
    metadata = AttentionMetadata(*(field[1:].clone() for field in step.metadata[:3]), step.metadata.page_tables)
    shifted = mla_attention(
        q[:, 1:].contiguous(), cache, metadata, Selection(selection.slot_mapping[1:].clone(), pool), 0.5
    )
    assert torch.equal(whole[:, 1:], shifted)
    expected = reference.mla_attention(q, cache, step.metadata, selection, 0.5)
    assert_near(whole.flatten(0, 1), expected.flatten(0, 1), 1e-2)


@pytest.mark.gpu
def test_the_tokens_that_pad_a_graph_are_not_paired():
    """They share a slot and a position."""
    step, q = RandomStep([(1, 1)], 64), normal(16, 300, 512)
    metadata = AttentionMetadata(*(field.repeat(300) for field in step.metadata[:3]), step.metadata.page_tables)
    cache = MlaCache(step.paged(512), None)
    assert torch.equal(mla_attention(q, cache, metadata, None, 0.1), cache.latents[0, 0].expand_as(q))


def test_a_width_that_no_tile_holds_is_named():
    step = RandomStep([(1, 1)])
    with pytest.raises(DeploymentError, match="kv_lora_rank is 48"):
        mla_attention(normal(1, 1, 48), MlaCache(step.paged(48), None), step.metadata, None, 1.0)
