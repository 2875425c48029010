"""What the kernel tests share, beside the operands of `glm-ray doctor`."""

import pytest
import torch

from glm_ray.tools.doctor.operands import DEVICE, ON_GPU, row_errors

FORMATS = ["plain", "channel", "block", "half_block"]


def real(*values):
    """A case at a real model's shapes, which the interpreter would take too long over."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def exhaustive(*values):
    """One more shape or format. The interpreter runs it only in `make test-full`, and a GPU always."""
    return pytest.param(*values, marks=() if ON_GPU else pytest.mark.full)


def copy(view):
    """With the same strides, which kernels are compiled for."""
    return None if view is None else view.new_empty_strided(view.shape, view.stride()).copy_(view)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    errors = row_errors(actual, expected)
    assert errors.max() < tolerance, f"row {int(errors.argmax())} is off by {errors.max():.2e}"


def repeatable(operation, *arguments):
    """Runs it twice, over memory full of NaNs, and checks that the bits are equal."""
    results = []
    for _ in range(2 if ON_GPU else 1):
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.full((2**30,), torch.nan, device=DEVICE)
        results.append(operation(*arguments))
    first, last = ([result] if torch.is_tensor(result) else result for result in (results[0], results[-1]))
    for one, other in zip(first, last, strict=True):
        assert one is None or torch.equal(one.view(torch.uint8), other.view(torch.uint8))
    return results[0]
