"""Absorbed latent attention, over all earlier positions or a selection of them."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, MlaCache, Selection

_KEYS_AT_ONCE = 2**16


def cache_rows_of(metadata: AttentionMetadata, rows: slice, positions: Tensor, page_size: int) -> Tensor:
    """Where positions [rows, any] of each row's own sequence lie."""
    return metadata.page_tables[metadata.slots[rows, None], positions // page_size] * page_size + positions % page_size


def _attended(
    metadata: AttentionMetadata, selection: Selection | None, rows: slice, page_size: int
) -> tuple[Tensor, Tensor]:
    """Cache rows [rows, most], and which of them count; the others repeat one that does."""
    seen = counts = metadata.positions[rows, None] + 1
    if selection:
        pool, chosen = selection.pool, selection.slot_mapping[rows]
        selects = seen // pool > chosen.shape[1]
        counts = torch.where(selects, chosen.shape[1] * pool + seen % pool, seen)
    order = torch.arange(int(counts.max()), device=seen.device)
    index = torch.minimum(order, counts - 1)
    slot_mapping = cache_rows_of(metadata, rows, seen - counts + index, page_size)  # the last `counts` positions
    if selection:
        members = chosen.gather(1, (index // pool).clamp(max=chosen.shape[1] - 1)) + index % pool
        slot_mapping = torch.where(selects & (index < chosen.shape[1] * pool), members, slot_mapping)
    return slot_mapping, order < counts


def mla_attention(
    q: Tensor, cache: MlaCache, metadata: AttentionMetadata, selection: Selection | None, scale: float
) -> Tensor:
    """q [heads, rows, rank + rope width], of the step's first rows, to mixtures of latents [heads, rows, rank]."""
    _, page_size, rank = cache.latents.shape
    num_rows, outputs = q.shape[1], []
    most_keys = int(metadata.positions[:num_rows].max()) + 1
    if selection:
        most_keys = min(most_keys, selection.slot_mapping.shape[1] * selection.pool)
    step = max(1, _KEYS_AT_ONCE // most_keys)
    for first in range(0, num_rows, step):
        rows = slice(first, min(first + step, num_rows))
        where, counted = _attended(metadata, selection, rows, page_size)
        keys = torch.cat([part[where // page_size, where % page_size].float() for part in cache if part is not None], 2)
        scores = torch.einsum("hrw,rkw->hrk", q[:, rows].float(), keys) * scale
        weights = scores.masked_fill(~counted, -torch.inf).softmax(2)
        outputs.append(torch.einsum("hrk,rkw->hrw", weights, keys[..., :rank]))
    return torch.cat(outputs, 1).to(q.dtype)
