"""Each kernel against its twin: on a card, or in Triton's interpreter."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from glm_ray.doctor.cases import CASES, Case
from glm_ray.doctor.findings import Skipped, run_check
from glm_ray.doctor.interpreter import mend_interpreter
from glm_ray.doctor.operands import ON_GPU, row_errors
from glm_ray.kernels import reference

_ADVICE = (
    "Do not serve on this card. Mend any fault above, and try again with TRITON_HOME and FLASHINFER_WORKSPACE_BASE set "
    "to an empty folder. If it fails on every card, install another release of Triton or FlashInfer, and report this "
    "output. If only on one, that card is at fault."
)
_ADVICE_ON_CPU = "Serving on the CPU does not use it. Before serving on a card, install glm-ray and Triton again."


def compare(case: Case, ops: Any) -> str:
    """Raises if they differ."""
    if case.needs_a_card and not ON_GPU:
        raise Skipped("needs a card")
    results = []
    for each in (ops, reference):
        torch.manual_seed(0)
        results.append(list(case.use(each)))
    worst = 0.0
    for made, twin in zip(*results, strict=True):
        (actual, allowed), (expected, _) = (
            each if isinstance(each, tuple) else (each, case.tolerance) for each in (made, twin)
        )
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"it makes {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
            )
        error = float(row_errors(actual, expected).max())
        if not error <= (tolerance := allowed if expected.is_floating_point() else 0):  # also for NaN
            raise ValueError(f"a row is off by {error:.1e} of its twin's, and {tolerance:g} is allowed")
        worst = max(worst, error)
    return f"within {worst:.1e}"


def check_kernels(card: int, part: int, parts: int) -> None:
    """Of several parts, the first has our own kernels, and the others share the libraries', which compile slowly."""
    if ON_GPU:
        torch.cuda.set_device(card)  # first, since importing FlashInfer already makes CUDA calls
    else:
        mend_interpreter()
    ops = import_module("glm_ray.kernels.gpu")
    names = [name for name, case in CASES.items() if parts == 1 or case.needs_a_card == (part > 0)]
    for name in names[part - 1 :: parts - 1] if part else names:
        run_check(name, _ADVICE if ON_GPU else _ADVICE_ON_CPU, partial(compare, CASES[name], ops))
