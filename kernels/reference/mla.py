"""Absorbed MLA, over all earlier positions or over DSA's selection of them."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import AttentionMetadata, MlaCache, Selection

KEYS_AT_ONCE = 2**16


def slot_mapping_of(metadata: AttentionMetadata, tokens: slice, positions: Tensor, page_size: int) -> Tensor:
    """Where in the cache positions [tokens, any] lie, each in the sequence of its token."""
    return (
        metadata.page_tables[metadata.slots[tokens, None], positions // page_size] * page_size + positions % page_size
    )


def attended_slots(
    metadata: AttentionMetadata, selection: Selection | None, tokens: slice, page_size: int
) -> tuple[Tensor, Tensor]:
    """The slot mapping [tokens, keys] of each token's keys, and a mask that leaves out the padding."""
    seen = counts = metadata.positions[tokens, None] + 1
    if selection:
        pool, chosen = selection.pool, selection.slot_mapping[tokens]
        selects = seen // pool > chosen.shape[1]
        counts = torch.where(selects, chosen.shape[1] * pool + seen % pool, seen)
    order = torch.arange(int(counts.max()), device=seen.device)
    index = torch.minimum(order, counts - 1)
    slot_mapping = slot_mapping_of(metadata, tokens, seen - counts + index, page_size)  # the last `counts` positions
    if selection:
        members = chosen.gather(1, (index // pool).clamp(max=chosen.shape[1] - 1)) + index % pool
        slot_mapping = torch.where(selects & (index < chosen.shape[1] * pool), members, slot_mapping)
    return slot_mapping, order < counts


def read_keys(cache: MlaCache, slot_mapping: Tensor) -> Tensor:
    """[tokens, keys, rank + rope width], in float32."""
    page_size = cache.latents.shape[1]
    return torch.cat(
        [part[slot_mapping // page_size, slot_mapping % page_size].float() for part in cache if part is not None], 2
    )


def mla_attention(
    q: Tensor,
    cache: MlaCache,
    metadata: AttentionMetadata,
    selection: Selection | None,
    scale: float,
    to_values: Tensor | None = None,
) -> Tensor:
    _, page_size, rank = cache.latents.shape
    num_tokens, outputs = q.shape[1], []
    max_keys = int(metadata.positions[:num_tokens].max()) + 1
    if selection:
        max_keys = min(max_keys, selection.slot_mapping.shape[1] * selection.pool)
    batch_tokens = max(1, KEYS_AT_ONCE // max_keys)
    for first in range(0, num_tokens, batch_tokens):
        tokens = slice(first, min(first + batch_tokens, num_tokens))
        slot_mapping, is_attended = attended_slots(metadata, selection, tokens, page_size)
        keys = read_keys(cache, slot_mapping)
        scores = torch.einsum("hrw,rkw->hrk", q[:, tokens].float(), keys) * scale
        weights = scores.masked_fill(~is_attended, -torch.inf).softmax(2)
        outputs.append(torch.einsum("hrk,rkw->hrw", weights, keys[..., :rank]))
    latents = torch.cat(outputs, 1).to(q.dtype)
    return latents if to_values is None else (latents @ to_values.mT).transpose(0, 1).contiguous().transpose(0, 1)
