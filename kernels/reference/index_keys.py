"""The keys and queries of DSA's indexer."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.interface import FP8, AttentionMetadata, IndexKeyWeights
from glm_ray.kernels.reference.mla_store import rotate_pairs
from glm_ray.kernels.reference.quantise import quantise
from glm_ray.kernels.reference.rope import write_to_cache


def _rotate_starts(x: Tensor, cos_sin: Tensor | None) -> Tensor:
    if cos_sin is None:
        return x.float()
    return torch.cat([rotate_pairs(x[..., : cos_sin.shape[1]], cos_sin[:, None]), x[..., cos_sin.shape[1] :]], -1)


def _with_earlier_tokens(x: Tensor, windows: Tensor, slots: Tensor) -> Tensor:
    """[tokens, window + 1, width]: each token with the ones before it, which may lie in its slot's window."""
    owners, counts = slots.unique_consecutive(return_counts=True)
    runs = [torch.cat([windows[slot], tokens]) for slot, tokens in zip(owners, x.split(counts.tolist()), strict=True)]
    return torch.cat([run.unfold(0, windows.shape[1] + 1, 1).mT for run in runs])


def store_index_keys(
    projected: Tensor,
    weights: IndexKeyWeights,
    cos_sin: Tensor | None,
    metadata: AttentionMetadata,
    keys: Tensor,
    windows: Tensor | None,
) -> None:
    width = keys.shape[2]
    pools = projected[:, None] if windows is None else _with_earlier_tokens(projected, windows, metadata.slots)
    pool, pools = pools.shape[1], pools.float()
    normed = _rotate_starts(
        functional.layer_norm(pools[..., :width], (width,), weights.norm[0], weights.norm[1], weights.eps), cos_sin
    )
    if weights.pool_bias is not None:
        normed = normed * (pools[..., width : 2 * width] + weights.pool_bias).softmax(1)
    ends = metadata.positions % pool == pool - 1
    write_to_cache(keys, metadata.slot_mapping[ends] // pool, normed.sum(1)[ends])


def index_queries(q: Tensor, projected: Tensor, cos_sin: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rotated, weights = _rotate_starts(q, cos_sin), projected[:, -q.shape[1] :].float()
    if dtype != FP8:
        return rotated.to(dtype), weights
    values, scale = quantise(rotated, q.shape[2])
    return values, weights * scale[..., 0]  # type: ignore[index]
