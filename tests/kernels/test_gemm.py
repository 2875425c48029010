from dataclasses import replace

import pytest
import torch

from glm_ray.kernels import reference
from glm_ray.kernels.interface import FP8, Activations
from glm_ray.kernels.triton.batched_gemm import batched_gemm
from glm_ray.kernels.triton.gemm import linear, linear_float32, linear_plain, swiglu
from glm_ray.tools.doctor.operands import DEVICE, DTYPE, PACKED_FORMS, normal, random_weight
from tests.support.kernels import FORMATS, assert_near, exhaustive, real, repeatable

TOLERANCE = 8e-3  # one rounding of the output, and the tensor cores' short FP8 accumulator
GPU_TOKENS = (1, 16, 45, 100, 500, 2000, 16384)  # every size of tile


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (1, 128, 384),
        (33, 384, 128),
        (130, 128, 256),
        (515, 384, 128),
        *(real(tokens, 3584, 5120) for tokens in GPU_TOKENS),
    ],
)
@pytest.mark.usefixtures("every_path")
def test_linear(tokens, n, k, form):
    weight, bias = random_weight(form, n, k), normal(n)
    x = reference.quantise(normal(tokens, k) * normal(tokens, 1), weight.input_group)
    assert_near(repeatable(linear, x, weight, DTYPE, bias), reference.linear(x, weight, DTYPE, bias), TOLERANCE)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [(3, 256, 256), (130, 384, 256), real(7, 768, 5120), real(33, 768, 384), real(4099, 6144, 5120)],
)
@pytest.mark.usefixtures("every_path")
def test_swiglu(tokens, n, k, form):
    weight = random_weight(form, n, k)
    x = reference.quantise(normal(tokens, k), weight.input_group)
    assert_near(repeatable(swiglu, x, weight, DTYPE), reference.swiglu(x, weight, DTYPE), 2 * TOLERANCE)


@pytest.mark.parametrize("form", ["plain", "channel"])
@pytest.mark.parametrize(("tokens", "n", "k"), [(5, 200, 352), (140, 72, 96), real(2000, 4096, 2752)])
def test_widths_that_fill_no_tile(tokens, n, k, form):
    weight = random_weight(form, n, k)
    x = reference.quantise(normal(tokens, k), weight.input_group)
    assert_near(linear(x, weight, DTYPE), reference.linear(x, weight, DTYPE), TOLERANCE)
    assert_near(swiglu(x, weight, DTYPE), reference.swiglu(x, weight, DTYPE), 2 * TOLERANCE)


def assert_linear_and_swiglu(tokens, weight):
    (n, k), limit = weight.shape, 1.5
    bias, x = normal(n), Activations(normal(tokens, k))
    assert_near(repeatable(linear, x, weight, DTYPE, bias), reference.linear(x, weight, DTYPE, bias), TOLERANCE)
    assert_near(repeatable(swiglu, x, weight, DTYPE, limit), reference.swiglu(x, weight, DTYPE, limit), 2 * TOLERANCE)


@pytest.mark.parametrize("form", [*PACKED_FORMS, "channel_16", "block_16"])
@pytest.mark.parametrize(
    ("tokens", "n", "k"),
    [
        (3, 256, 384),
        exhaustive(40, 256, 640),
        (70, 128, 128),
        *(real(tokens, 3584, 5120) for tokens in (1, 45, 200, 340, 2100)),
    ],
)
@pytest.mark.usefixtures("every_path")
def test_packed_weights(tokens, n, k, form):
    assert_linear_and_swiglu(tokens, random_weight(form, n, k))


@pytest.mark.parametrize("tokens", [3, real(300)])
@pytest.mark.parametrize(
    ("code", "group", "scale_dtype"), [("int4", 64, torch.float16), ("int8", 16, torch.float32), ("int8", 128, DTYPE)]
)
def test_any_integers_may_have_zero_points_and_any_scales(tokens, code, group, scale_dtype):
    """The rows are no whole tiles of Hopper's kernel either."""
    weight, highest = random_weight(code, 288, 256), 16 if code == "int4" else 256
    scale = (torch.rand(256 // group, 288, device=DEVICE) + 0.5) / (8 * highest)
    zeros = torch.randint(highest, scale.shape, dtype=torch.uint8, device=DEVICE)
    assert_linear_and_swiglu(tokens, replace(weight, scale=scale.to(scale_dtype), zeros=zeros))


@pytest.mark.parametrize("tokens", [4, real(64), 128])
@pytest.mark.usefixtures("every_path")
def test_every_nvfp4_code_and_scale_is_unpacked_exactly(tokens):
    """Each row has its own scale: zero, subnormal and negative ones too."""
    scale = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FP8).float().nan_to_num(0).to(FP8)
    weight = replace(random_weight("nvfp4", 256, 128), scale=scale.repeat(8, 1), outer_scale=None)
    x = Activations(torch.eye(128, dtype=DTYPE, device=DEVICE)[torch.randperm(128)[:tokens]])
    assert torch.equal(linear(x, weight, DTYPE), reference.linear(x, weight, DTYPE))


@pytest.mark.parametrize("form", ["nvfp4", "int4_zeros", "int8"])
@pytest.mark.parametrize(("tokens", "n", "k"), [(5, 72, 96), real(5, 704, 352), real(40, 4096, 2720), real(99, 64, 96)])
def test_packed_weights_that_fill_no_tile(tokens, n, k, form):
    assert_linear_and_swiglu(tokens, random_weight(form, n, k))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 45, 16384])
def test_logits_are_not_rounded_to_16_bits(tokens):
    x, weight = normal(tokens, 5120), normal(160, 5120)
    assert_near(repeatable(linear_float32, x, weight), reference.linear_float32(x, weight), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 17, 64, 65])
@pytest.mark.parametrize(("n", "k"), [(160, 6144), (272, 4096), (264, 4096), (4096, 2048), (18432, 192)])
def test_weights_that_are_never_fp8(tokens, n, k):
    x, weight = normal(tokens, k), normal(n, k)
    assert_near(repeatable(linear_plain, x, weight), reference.linear_plain(x, weight), TOLERANCE)


@pytest.mark.parametrize("tokens", [1, 33, 65])
@pytest.mark.parametrize(("heads", "k", "n"), [(3, 192, 128), (2, 48, 64), real(16, 256, 576), real(20, 512, 256)])
@pytest.mark.parametrize("into_latent", [False, True])
def test_batched_gemm_in_both_layouts(tokens, heads, k, n, into_latent):
    x = normal(tokens, heads, k).transpose(0, 1) if into_latent else normal(heads, tokens, k)
    weights = normal(heads, k, n) if into_latent else normal(heads, n, k + 64)[..., :k].mT
    out = normal(heads, tokens + 1, n) if into_latent else normal(tokens + 1, heads, n).transpose(0, 1)
    expected = out.clone()
    batched_gemm(x, weights, out[:, :tokens])
    expected[:, :tokens] = x.float() @ weights.float()
    assert_near(out.flatten(0, 1), expected.flatten(0, 1), TOLERANCE)


@pytest.mark.parametrize("tokens", [3, 130, real(600)])
@pytest.mark.usefixtures("every_path")
def test_the_swiglu_limit(tokens):
    x, weight = reference.quantise(normal(tokens, 128), None), random_weight("plain", 256, 128)
    limited = swiglu(x, weight, DTYPE, 0.5)
    assert_near(limited, reference.swiglu(x, weight, DTYPE, 0.5), TOLERANCE)
    assert limited.abs().max() < 0.25 < swiglu(x, weight, DTYPE).abs().max()
