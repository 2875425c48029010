"""Attention, one sequence at a time: causal GQA over the paged cache, or over keys that are not paged."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionMetadata, AttentionPart, ExpandedKeys, Heads, HostAttentionMetadata


def _attend(query: Tensor, cache: Tensor, pages: Tensor, visible: Tensor) -> Tensor:
    k, v = cache[pages].flatten(0, 1)[: visible.shape[1]].float().permute(1, 2, 0, 3)
    output = functional.scaled_dot_product_attention(
        query.float().transpose(0, 1)[None], k[None], v[None], visible, enable_gqa=True
    )
    return output[0].transpose(0, 1)


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        self._device = device
        self._sequences: list[tuple[Tensor, Tensor]] = []  # none if only the device knows their lengths
        self._tokens_per_seq = 1

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._sequences, self._tokens_per_seq = [], host_metadata.tokens_per_seq
        if not host_metadata.is_exact:
            return
        for tokens, length, pages in zip(
            host_metadata.query_lens, host_metadata.lengths, host_metadata.pages, strict=True
        ):
            positions = torch.arange(length, device=self._device)
            visible = positions[None, :] <= positions[-tokens:, None]
            used_pages = torch.from_numpy(pages[: cdiv(length, host_metadata.page_size)]).to(self._device)
            self._sequences.append((used_pages, visible))

    def __call__(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        if not self._sequences:
            return gqa_decode(q, cache, metadata, self._tokens_per_seq)
        queries = q.split([len(visible) for _, visible in self._sequences])
        outputs = [_attend(query, cache, *sequence) for query, sequence in zip(queries, self._sequences, strict=True)]
        return torch.cat(outputs).to(q.dtype)


def gqa_decode(q: Tensor, cache: Tensor, metadata: AttentionMetadata, tokens_per_seq: int) -> Tensor:
    outputs, sequences = [], (x.split(tokens_per_seq) for x in (q, metadata.positions, metadata.slots))
    for query, positions, slots in zip(*sequences, strict=True):
        seen = torch.arange(int(positions.max()) + 1, device=q.device)
        pages = metadata.page_tables[slots[0], : cdiv(len(seen), cache.shape[1])]
        outputs.append(_attend(query, cache, pages, seen <= positions[:, None]))
    return torch.cat(outputs).to(q.dtype)


def expanded_attention(
    q: Tensor, context: ExpandedKeys, causal: bool, earlier: AttentionPart | None = None
) -> AttentionPart:
    k, rope_keys, v = context
    if rope_keys is not None:
        k[..., -rope_keys.shape[1] :] = rope_keys[:, None]
    is_masked = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1) & causal
    outputs, log_sums = [], []
    for query, keys, values in zip(*(x.float().unbind(1) for x in (q, k, v)), strict=True):
        scores = (query @ keys.T * q.shape[2] ** -0.5).masked_fill(is_masked, -torch.inf)
        outputs.append(scores.softmax(1) @ values)
        log_sums.append(scores.logsumexp(1))
    output, log2_sums = torch.stack(outputs, 1), torch.stack(log_sums, 1) / math.log(2)
    if earlier:
        total = torch.logaddexp2(log2_sums, earlier.log_sums)
        output, log2_sums = output.lerp(earlier.output.float(), (earlier.log_sums - total).exp2()[..., None]), total
    return AttentionPart(output.to(q.dtype), log2_sums)
