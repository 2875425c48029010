import numpy as np
import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, AttentionMetadata, ExpandedKeys, Heads, HostAttentionMetadata
from glm_ray.kernels.sm90 import chunk_attention
from glm_ray.kernels.triton import backend as gpu
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, RandomStep, normal
from tests.support.kernels import assert_near, repeatable

pytestmark = pytest.mark.gpu
PAGE_SIZE = 64


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize("heads", [Heads(24, 2, 128), Heads(12, 1, 128)])
@pytest.mark.parametrize(
    "tokens_and_lengths",
    [
        [(1, 1)],
        [(1, 60000)],
        [(1, 1 + 7 * index % 200) for index in range(300)],
        [(2, 2)],
        [(4096, 16384)],
        [(1, 9), (1000, 30001)],
        [(1, 63), (1, 64), (1, 65), (130, 130), (2, 129), (700, 3000)],
    ],
    ids=["first", "long", "many", "pair", "chunk", "turn", "mixed"],
)
@pytest.mark.usefixtures("tuned_and_portable")
def test_matches_the_reference(heads, tokens_and_lengths, kv_dtype):
    # Pages lie as in a pool of 92 layers, so that offsets pass 2**32 elements.
    memory = torch.empty(3000, 92, PAGE_SIZE, 2, heads.key_value, heads.width, dtype=kv_dtype, device=DEVICE)
    cache = memory[:, 91].copy_(normal(*memory[:, 91].shape))
    query_lens, lengths = np.array(tokens_and_lengths).T
    pages = np.random.default_rng(0).permutation(3000).astype(np.int32)
    host_metadata = HostAttentionMetadata(
        query_lens, lengths, pages.reshape(len(lengths), -1), PAGE_SIZE, np.arange(len(lengths))
    )
    q = normal(query_lens.sum(), heads.query, heads.width) * 2
    attention, expected = (
        gpu.PagedAttention(heads, DTYPE, kv_dtype, DEVICE),
        reference.PagedAttention(heads, DTYPE, kv_dtype, DEVICE),
    )
    positions = np.arange(len(q)) + np.repeat(lengths - query_lens.cumsum(), query_lens)
    arrays = positions, np.repeat(host_metadata.slots, query_lens), positions, host_metadata.pages
    metadata = AttentionMetadata(*(torch.tensor(array, dtype=torch.int32, device=DEVICE) for array in arrays))
    attention.plan(host_metadata)
    expected.plan(host_metadata)
    assert_near(repeatable(attention, q, cache, metadata), expected(q, cache, metadata), 1e-2)


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize("splits", [1, 5])
@pytest.mark.parametrize("last", [(130, 10_000), (517, 10_000)], ids=["few", "widened"])
@pytest.mark.parametrize("page_size", [8, 64, 128])
def test_what_lies_past_a_sequence_is_never_used(page_size, last, splits, kv_dtype, monkeypatch):
    """If the keys are split, some splits of the short sequences have none, or none that their first tokens see."""
    monkeypatch.setattr(chunk_attention, "choose_splits", lambda *_: splits)
    step = RandomStep([(1, 5), (2, 2), (3, 130), (128, 128), (129, 300), last], page_size)
    heads = Heads(6, 2, 128)
    arguments = normal(step.num_tokens, 6, 128) * 2, step.paged(512, kv_dtype).unflatten(2, (2, 2, 128)), step.metadata
    attention, expected = (
        backend(heads, DTYPE, kv_dtype, DEVICE) for backend in (gpu.PagedAttention, reference.PagedAttention)
    )
    attention.plan(step.host_metadata)
    expected.plan(step.host_metadata)
    if isinstance(attention._chunks, chunk_attention.Chunks):
        assert (attention._chunks._widening is not None) == (kv_dtype == FP8 and last[0] == 517)
    assert_near(repeatable(attention, *arguments).flatten(0, 1), expected(*arguments).flatten(0, 1), 1e-2)


@pytest.mark.parametrize(
    ("tokens", "keys", "causal"),
    [
        (128, 128, True),
        (1, 1, True),
        (207, 207, True),
        (129, 609, True),
        (3000, 16384, True),
        (300, 77, False),
        (1024, 16384, False),
        (130, 9001, True),
        (130, 9001, False),
    ],
)
@pytest.mark.parametrize("has_earlier", [False, True])
@pytest.mark.parametrize("heads", [20, 5])
@pytest.mark.usefixtures("tuned_and_portable")
def test_attention_over_expanded_keys(tokens, keys, causal, has_earlier, heads):
    def expanded(count):
        """What lies in the rope keys' place, or past the last key, must not count."""
        parts = [normal(count + 99, *shape) for shape in ((heads, 256), (64,), (heads, 256))]
        parts[0][..., -64:] = torch.nan
        for part in parts:
            part[count:] = torch.nan
        return ExpandedKeys(*(part[:count] for part in parts))

    q, context, other = normal(tokens, heads, 256) * 2, expanded(keys), expanded(999)

    def attend(ops):
        earlier = ops.expanded_attention(q, other, False) if has_earlier else None
        return ops.expanded_attention(q, context, causal, earlier)

    (out, log_sums), expected = repeatable(attend, gpu), attend(reference)
    assert_near(out, expected.output, 1e-2)
    torch.testing.assert_close(log_sums, expected.log_sums, atol=1e-2, rtol=0)
