"""Compares each kernel with the reference: on a GPU, or in Triton's interpreter."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from glm_ray.kernels import reference
from glm_ray.kernels.interface import ExpandedKeys, Heads, KernelBackend
from glm_ray.kernels.runtime.ahead import compiling_ahead
from glm_ray.kernels.triton import backend
from glm_ray.tools.doctor.cases import CASES, Case
from glm_ray.tools.doctor.findings import Skipped, run_check
from glm_ray.tools.doctor.interpreter import mend_interpreter
from glm_ray.tools.doctor.operands import DTYPE, ON_GPU, row_errors

_ADVICE = (
    "Do not serve on this GPU. Mend any fault above, and try again with TRITON_HOME and FLASHINFER_WORKSPACE_BASE set "
    "to an empty folder. If it fails on every GPU, install another release of Triton or FlashInfer, and report this "
    "output. If only on one, that GPU is at fault."
)
_ADVICE_ON_CPU = "Serving on the CPU does not use it. Before serving on a GPU, install glm-ray and Triton again."


def _results(case: Case, ops: KernelBackend) -> list[tuple[Tensor, float]]:
    """Each with its tolerance. The seed gives every backend the same operands."""
    torch.manual_seed(0)
    return [result if isinstance(result, tuple) else (result, case.tolerance) for result in case.use(ops)]


def compare(case: Case, ops: KernelBackend) -> str:
    """Says how near the backend's results are to the reference's, and raises if they are not near enough."""
    if case.needs_a_gpu and not ON_GPU:
        raise Skipped("needs a GPU")
    worst = 0.0
    for (actual, tolerance), (expected, _) in zip(_results(case, ops), _results(case, reference), strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"it makes {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
            )
        if not expected.is_floating_point():
            tolerance = 0
        error = float(row_errors(actual, expected).max())
        if not error <= tolerance:  # also for NaN
            raise ValueError(f"a row is off by {error:.1e} of the reference's, and {tolerance:g} is allowed")
        worst = max(worst, error)
    return f"within {worst:.1e}"


def _request_flashinfer_modules() -> None:
    """For FlashInfer's two cases. It draws no random numbers, because other cases are drawing theirs meanwhile."""
    keys = torch.empty((128, 20, 256), dtype=DTYPE, device="meta")
    backend.PagedAttention(Heads(24, 2, 128), DTYPE, DTYPE, keys.device)
    backend.expanded_attention(keys, ExpandedKeys(keys, keys.new_empty((128, 64)), keys), True)


def check_kernels(gpu: int) -> None:
    if ON_GPU:
        torch.cuda.set_device(gpu)  # first, since importing FlashInfer already makes CUDA calls
    else:
        mend_interpreter()

    def check_all(needing_a_gpu: bool) -> None:
        for name, case in CASES.items():
            if case.needs_a_gpu == needing_a_gpu:
                run_check(name, _ADVICE if ON_GPU else _ADVICE_ON_CPU, partial(compare, case, backend))

    with compiling_ahead(torch.device("cuda", gpu), 2, _request_flashinfer_modules) if ON_GPU else nullcontext():
        check_all(needing_a_gpu=False)
    check_all(needing_a_gpu=True)
