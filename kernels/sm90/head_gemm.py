"""Launches head_gemm.cu. Weights are [heads, n, k], and inputs and outputs [heads, tokens, width] with any strides."""

import torch
from torch import Tensor

from glm_ray.integers import cdiv
from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.nvrtc import Kernel

MAX_TOKENS = 32
_RANK = 512
_kernel = Kernel("head_gemm", uses_pdl=True)


def suits(tokens: int, weights: Tensor, rope_width: int = 0) -> bool:
    _, n, k = weights.shape
    has_shape = tokens <= MAX_TOKENS and n % 64 == 0 and k % 64 == 0 and k <= _RANK and rope_width in (0, 64)
    return has_shape and weights.dtype == torch.bfloat16 and weights.is_contiguous() and _kernel.runs_on(weights.device)


def suits_merging(tokens: int, weights: Tensor) -> bool:
    """Each token has its own blocks, and the GPU must hold them all at once."""
    heads, n, k = weights.shape
    return suits(tokens, weights) and k == _RANK and tokens * heads * n // 64 <= devices.multiprocessors(weights.device)


def multiply(x: Tensor, weights: Tensor, out: Tensor, cos_sin: Tensor | None = None) -> None:
    """With `cos_sin`, the columns of x after k are rotated into those of `out` after n."""
    _launch(weights, (x, cos_sin, None, None), out, (1, *x.stride()[:2]), 0 if cos_sin is None else cos_sin.shape[1])


def merge_and_multiply(parts: Tensor, log_sums: Tensor, splits: int, weights: Tensor, out: Tensor) -> None:
    """The parts are as `merge_splits` takes them, and those with a key come first."""
    _launch(weights, (None, None, parts, log_sums), out, (splits, 0, 0), rope_width=0)


def _launch(
    weights: Tensor, inputs: tuple[Tensor | None, ...], out: Tensor, numbers: tuple[int, ...], rope_width: int
) -> None:
    (heads, n, k), tokens, merges = weights.shape, out.shape[1], inputs[0] is None
    _kernel(
        (heads * n // 64, tokens if merges else cdiv(tokens, 8)),
        0,
        (weights, *inputs, out),
        (tokens, *numbers, *out.stride()[:2]),
        HEADS=heads,
        N=n,
        K=k,
        ROPE=rope_width,
        MERGES=merges,
    )
