"""The vision tower's kernels against the reference."""

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.triton.vision import clamped_swiglu, image_attention, norm_and_rotate_heads
from glm_ray.tools.doctor.operands import normal
from tests.support.kernels import assert_near, real, repeatable


@pytest.mark.parametrize(
    ("patches", "heads", "width"),
    [(4, 1, 16), (37, 3, 32), (20, 4, 64), (5, 2, 128), real(32000, 16, 64), real(10764, 2, 64)],
)
def test_norm_and_rotate_heads(patches, heads, width):
    qkv = normal(patches, 3, heads, width) * normal(patches, 3, heads, 1)
    operands = qkv, normal(2, width), 0.1, normal(patches, width, dtype=torch.float32)
    actual, expected = repeatable(norm_and_rotate_heads, *operands), reference.norm_and_rotate_heads(*operands)
    assert_near(actual.flatten(0, 2), expected.flatten(0, 2), 8e-3)


@pytest.mark.parametrize(
    ("patches", "width"), [(3, 32), (5, 1280), real(32000, 4096), real(8000, 10240), real(64, 512)]
)
def test_clamped_swiglu(patches, width):
    gate_up = 8 * normal(patches, 2 * width)
    assert_near(repeatable(clamped_swiglu, gate_up, 10.0), reference.clamped_swiglu(gate_up, 10.0), 4e-3)


@pytest.mark.usefixtures("tuned_and_portable")
@pytest.mark.parametrize(
    ("patches", "heads", "width"),
    [real(4, 1, 16), real(4, 1, 64), real(128, 2, 64), real(132, 3, 64), real(10764, 16, 64), real(32000, 4, 64)],
)
def test_image_attention(patches, heads, width):
    q, k = (2 * normal(patches, 2, heads, width)).unbind(1)
    qkv = normal(patches + 128, 3, heads, width)
    qkv[patches:] = torch.nan
    v = qkv[:patches, 2]
    actual = repeatable(lambda: image_attention(q, k, v).contiguous())
    assert_near(actual, reference.image_attention(q, k, v), 1e-2)


def test_image_attention_gives_flash_attention_its_layout(monkeypatch):
    """torch's operation for the CPU takes the same layout, and stands in for the GPU's."""
    aten = torch.ops.aten
    monkeypatch.setattr(aten, "_scaled_dot_product_flash_attention", aten._scaled_dot_product_flash_attention_for_cpu)
    q, k, v = torch.randn(12, 3, 2, 16).unbind(1)
    weights = (torch.einsum("qhw,khw->hqk", q, k) / 4).softmax(-1)
    torch.testing.assert_close(image_attention(q, k, v), torch.einsum("hqk,khw->qhw", weights, v))
