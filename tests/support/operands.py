"""Random operands for kernel tests: on the card if there is one, else for Triton's interpreter."""

import pytest
import torch

from glm_ray.kernels.operands import FP8, Weight

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter's bf16 dot is wrong
FORMATS = ["plain", "channel", "block", "half_block"]


def real(*values):
    """A case at a real model's shapes, which the interpreter would take too long over."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def random_weight(form, *shape):
    """Scaled so that a product with unit normal rows is about unit normal."""
    *experts, rows, columns = shape
    if form == "plain":
        return Weight(normal(*shape).mul_(columns**-0.5))
    block = {"channel": (1, columns), "block": (128, 128), "half_block": (64, 64)}[form]
    scale = torch.rand(*experts, rows // block[0], columns // block[1], device=DEVICE) + 0.5
    return Weight(normal(*shape).mul_(64).clamp_(-448, 448).to(FP8), scale / (64 * columns**0.5), block[1])


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row among thousands shows."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    assert errors.max() < tolerance, f"row {int(errors.argmax())} is off by {errors.max():.2e}"


def repeatable(operation, *arguments):
    """Runs it twice, over memory full of NaNs, and checks that the bits are equal."""
    results = []
    for _ in range(2 if ON_GPU else 1):
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.full((2**30,), torch.nan, device=DEVICE)
        results.append(operation(*arguments))
    first, last = ([each] if torch.is_tensor(each) else each for each in (results[0], results[-1]))
    for one, other in zip(first, last, strict=True):
        assert one is None or torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    return results[0]
