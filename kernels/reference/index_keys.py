"""The indexer's keys and queries. A row of `projected` is its key, with K-pool its gate, and its heads' weights."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.interface import FP8, AttentionMetadata, IndexKeyWeights
from glm_ray.kernels.reference.mla_store import turn_pairs
from glm_ray.kernels.reference.quantise import quantise
from glm_ray.kernels.reference.rope import store_rows


def _turn_starts(x: Tensor, cos_sin: Tensor | None) -> Tensor:
    if cos_sin is None:
        return x.float()
    return torch.cat([turn_pairs(x[..., : cos_sin.shape[1]], cos_sin[:, None]), x[..., cos_sin.shape[1] :]], -1)


def _with_earlier_rows(x: Tensor, windows: Tensor, slots: Tensor) -> Tensor:
    """[rows, window + 1, width]: each row after those before it, which may lie in its slot's window."""
    owners, counts = slots.unique_consecutive(return_counts=True)
    runs = [torch.cat([windows[slot], rows]) for slot, rows in zip(owners, x.split(counts.tolist()), strict=True)]
    return torch.cat([run.unfold(0, windows.shape[1] + 1, 1).mT for run in runs])


def store_index_keys(
    projected: Tensor,
    weights: IndexKeyWeights,
    cos_sin: Tensor | None,
    metadata: AttentionMetadata,
    keys: Tensor,
    windows: Tensor | None,
) -> None:
    """Write to keys [pages, pools per page, width] for each row that ends a pool."""
    width = keys.shape[2]
    pools = projected[:, None] if windows is None else _with_earlier_rows(projected, windows, metadata.slots)
    pool, pools = pools.shape[1], pools.float()
    normed = _turn_starts(
        functional.layer_norm(pools[..., :width], (width,), weights.norm[0], weights.norm[1], weights.eps), cos_sin
    )
    if weights.pool_bias is not None:
        normed = normed * (pools[..., width : 2 * width] + weights.pool_bias).softmax(1)
    ends = metadata.positions % pool == pool - 1
    store_rows(keys, metadata.slot_mapping[ends] // pool, normed.sum(1)[ends])


def index_queries(q: Tensor, projected: Tensor, cos_sin: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """q [rows, heads, width] turned, in `dtype`, and float32 weights [rows, heads] that take in any FP8 scales."""
    turned, weights = _turn_starts(q, cos_sin), projected[:, -q.shape[1] :].float()
    if dtype != FP8:
        return turned.to(dtype), weights
    values, scale = quantise(turned, q.shape[2])
    return values, weights * scale[..., 0]  # type: ignore[index]
