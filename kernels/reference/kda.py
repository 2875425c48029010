"""KDA (Kimi delta attention) as its recurrence, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.interface import L2_EPS, KdaWeights, Runs
from glm_ray.kernels.reference.norm import rms_norm


def _prepare(history: Tensor, forget: Tensor, weights: KdaWeights) -> tuple[Tensor, ...]:
    """q, k, v and the decay, each [tokens, heads, width], from each token's history [tokens, channels, taps]."""
    heads = len(weights.forget_rate)
    q, k, v = functional.silu((history * weights.taps.T).sum(2)).unflatten(1, (3, heads, -1)).unbind(1)
    q, k = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + L2_EPS) for x in (q, k))
    logits = (forget + weights.forget_bias).unflatten(1, (heads, -1)) * weights.forget_rate[:, None]
    return q * q.shape[2] ** -0.5, k, v, torch.exp(weights.lowest_log_decay * logits.sigmoid())


def _operands_by_token(
    window: Tensor, qkv: Tensor, forget: Tensor, beta: Tensor, weights: KdaWeights
) -> Iterator[tuple[Tensor, ...]]:
    """The operands of `_advance` for each of one sequence's tokens."""
    history = torch.cat([window, qkv]).unfold(0, len(weights.taps), 1)
    return zip(*_prepare(history, forget, weights), beta, strict=True)


def _advance(matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    matrix *= decay[..., None, :]
    error = v - (matrix * k[..., None, :]).sum(-1)
    matrix += (beta[..., None] * error)[..., None] * k[..., None, :]
    return (matrix * q[..., None, :]).sum(-1).flatten(-2)


def kda_decode(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    slots: Tensor,
    out: Tensor,
) -> None:
    tokens, states = slice(len(slots)), matrices[slots]
    history = torch.cat([windows[slots], qkv[tokens, None]], 1).mT
    q, k, v, decay = _prepare(history, forget[tokens], weights)
    out[tokens] = _advance(states, q, k, v, decay, beta[tokens])
    matrices[slots] = states


def kda_chunks(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    runs: Runs,
    out: Tensor,
) -> None:
    for slot, first_segment, stop_segment in runs.sequences.tolist():
        segments, matrix = runs.segments[first_segment:stop_segment].tolist(), matrices[slot].clone()
        tokens = slice(segments[0][0], segments[-1][1])
        operands = _operands_by_token(windows[slot], qkv[tokens], forget[tokens], beta[tokens], weights)
        for first, stop, _, block in segments:
            for token in range(first, stop):
                out[token] = _advance(matrix, *next(operands))
            matrices[block] = matrix


def kda_verify(
    qkv: Tensor,
    forget: Tensor,
    beta: Tensor,
    weights: KdaWeights,
    matrices: Tensor,
    windows: Tensor,
    slots: Tensor,
    tokens_per_seq: int,
    out: Tensor | None,
    counts: Tensor | None,
) -> None:
    for sequence, slot in enumerate(slots[::tokens_per_seq].tolist()):
        first, matrix = sequence * tokens_per_seq, matrices[slot].clone() if counts is None else matrices[slot]
        tokens = slice(first, first + (tokens_per_seq if counts is None else int(counts[sequence])))
        operands = _operands_by_token(windows[slot], qkv[tokens], forget[tokens], beta[tokens], weights)
        results = torch.stack([_advance(matrix, *operand) for operand in operands])
        if out is not None:
            out[tokens] = results


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)
    return (normed * gate.float().sigmoid()).to(x.dtype)
