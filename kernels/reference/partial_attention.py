"""Absorbed MLA over the part of each token's keys that one cache holds, and the merge of such parts."""

import math

import torch
from torch import Tensor

from glm_ray.kernels.interface import PARTIAL_TAIL, AttentionMetadata, HeldKeys, KeyLists, MlaCache, Selection
from glm_ray.kernels.reference.mla import KEYS_AT_ONCE, attended_slots, read_keys, slot_mapping_of


def log_sums_of(partials: Tensor) -> Tensor:
    """A view of the log-sum-exp in each tail."""
    return partials[..., -PARTIAL_TAIL:].view(torch.float32)[..., 0]


def _weigh(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The softmax and the log-sum-exp, both to base 2. Where all scores are -inf, the weights are zeros."""
    peak = scores.amax(dim, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - peak).exp2()
    total = weights.sum(dim, keepdim=True)
    return weights / total.clamp(min=1), (peak + total.log2()).squeeze(dim)


def list_keys(
    metadata: AttentionMetadata, selection: Selection, first_token: int, num_tokens: int, held: HeldKeys
) -> KeyLists:
    tokens = slice(first_token, first_token + num_tokens)
    slots, is_attended = attended_slots(metadata, selection, tokens, held.page_size)
    owners, pages = slots % held.num_ranks - held.owners.start, slots // held.page_size
    if held.page_indices is not None:
        pages = held.page_indices[pages]
    is_held = is_attended & (owners >= 0) & (owners < len(held.owners)) & (pages >= 0)
    entries = ((owners * held.pages_per_owner + pages) * held.page_size + slots % held.page_size) // held.num_ranks
    held_first = is_held.argsort(dim=1, descending=True, stable=True)
    slot_mapping = entries.new_zeros((num_tokens, selection.max_keys), dtype=torch.int32)
    slot_mapping[:, : slots.shape[1]] = entries.gather(1, held_first)
    return KeyLists(is_held.sum(1, dtype=torch.int32), slot_mapping)


def partial_attention(q: Tensor, cache: MlaCache, metadata: AttentionMetadata, keys: KeyLists, scale: float) -> Tensor:
    _, page_size, rank = cache.latents.shape
    out = q.new_zeros((*q.shape[:3], rank + PARTIAL_TAIL))
    num_tokens, order = q.shape[1], torch.arange(max(1, int(keys.counts.max())), device=q.device)
    batch_tokens = max(1, KEYS_AT_ONCE // len(order))
    for first in range(0, num_tokens, batch_tokens):
        tokens = slice(first, min(first + batch_tokens, num_tokens))
        is_key = order < keys.counts[tokens, None]
        if keys.slot_mapping is None:
            slot_mapping = slot_mapping_of(metadata, tokens, order * is_key, page_size)
        else:
            slot_mapping = keys.slot_mapping[tokens, : len(order)] * is_key
        values = read_keys(cache, slot_mapping).masked_fill(~is_key[..., None], 0)  # other entries may hold NaNs
        scores = torch.einsum("rthw,tkw->rthk", q[:, tokens].float(), values) * (scale * math.log2(math.e))
        weights, log_sums_of(out)[:, tokens] = _weigh(scores.masked_fill(~is_key[:, None], -torch.inf), 3)
        out[:, tokens, :, :rank] = torch.einsum("rthk,tkw->rthw", weights, values[..., :rank])
    return out


def merge_partials(partials: Tensor, out: Tensor) -> None:
    weights, log_sums_of(out)[...] = _weigh(log_sums_of(partials), 0)
    out[..., :-PARTIAL_TAIL] = (partials[..., :-PARTIAL_TAIL].float() * weights[..., None]).sum(0)
