"""Quantisation, the norm and rope against the reference."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, Heads
from glm_ray.kernels.reference.quantise import dequantise
from glm_ray.kernels.triton.norm import add_rms_norm
from glm_ray.kernels.triton.quantise import quantise
from glm_ray.kernels.triton.rope import rope_and_store
from glm_ray.tools.doctor.operands import DEVICE, normal
from tests.support.kernels import assert_near, real, repeatable


def assert_same_quantisation(actual, expected):
    torch.testing.assert_close(actual.scale, expected.scale, rtol=1e-6, atol=0)
    assert (actual.values.float() != expected.values.float()).float().mean() < 0.005  # ties in rounding
    assert_near(dequantise(*actual), dequantise(*expected), 0.03)


@pytest.mark.parametrize(
    ("tokens", "width", "group"),
    [(1, 96, 96), (37, 384, 384), (5, 384, 128), (9, 192, 64), real(131072, 384, 384), real(16384, 3072, 128)],
)
def test_quantise(tokens, width, group):
    x = normal(tokens, width) * normal(tokens, 1)
    x[tokens // 2, :group] = 0
    assert_same_quantisation(repeatable(quantise, x, group), reference.quantise(x, group))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "group"),
    [(3, 576, None), (3, 576, 576), (5, 384, 128), real(16384, 5120, 5120), real(1, 5120, None), real(999, 4096, 128)],
)
def test_add_rms_norm(tokens, hidden, group, adds):
    residual, update, weight = normal(tokens, hidden), normal(tokens, hidden) if adds else None, normal(hidden)
    repeatable(lambda: add_rms_norm(residual.clone(), update, weight, 0.1, group)[1])
    expected_residual = residual.clone()
    plain, quantised = add_rms_norm(residual, update, weight, 0.1, group)
    assert_near(plain, reference.add_rms_norm(expected_residual, update, weight, 0.1, group)[0], 2e-3)
    assert torch.equal(residual, expected_residual)
    if group:
        assert_same_quantisation(quantised, reference.quantise(plain, group))
    else:
        assert quantised.values is plain and quantised.scale is None


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "rotated"),
    [(7, Heads(3, 1, 64), 64), (5, Heads(36, 3, 32), 16), real(16384, Heads(24, 2, 128), 64)],
)
def test_rope_and_store(tokens, heads, rotated, normed):
    page_size, pages = 16, tokens // 16 + 3
    qkv = normal(tokens, (heads.query + 2 * heads.key_value) * heads.width)
    angles = normal(1000, rotated // 2, dtype=torch.float32)
    positions = torch.randint(1000, (tokens,), device=DEVICE, dtype=torch.int32)
    slot_mapping = torch.randperm(pages * page_size, device=DEVICE, dtype=torch.int32)[:tokens]
    norms = normal(2, heads.width) if normed else None
    arguments = (qkv, heads, norms, 0.1, torch.cat([angles.cos(), angles.sin()], 1), positions, slot_mapping)
    memory = normal(pages, 3, page_size, 2, heads.key_value, heads.width)  # three layers share each page
    expected_memory = memory.clone()

    queries = repeatable(rope_and_store, *arguments, memory[:, 1])
    assert_near(queries, reference.rope_and_store(*arguments, expected_memory[:, 1]), 2e-3)
    assert_near(memory.flatten(0, 2), expected_memory.flatten(0, 2), 4e-3)


def test_an_fp8_cache_saturates():
    heads, ids = Heads(1, 1, 32), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    arguments = (normal(1, 96) * 500, heads, None, 0.1, torch.ones(1, 16, device=DEVICE), ids, ids)
    cache, expected_cache = torch.zeros(2, 1, 16, 2, 1, 32, device=DEVICE).to(FP8)
    rope_and_store(*arguments, cache)
    reference.rope_and_store(*arguments, expected_cache)
    assert torch.equal(cache.float(), expected_cache.float()) and cache.float().max() == 448
