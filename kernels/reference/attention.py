"""Causal grouped-query attention over the paged cache, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.operands import Heads, Spans


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        self._device = device
        self._sequences: list[tuple[int, int, Tensor, Tensor]] = []

    def plan(self, spans: Spans) -> None:
        """Once per step, for all layers."""
        self._sequences = []
        for rows, length, pages in zip(spans.row_counts, spans.lengths, spans.pages, strict=True):
            positions = torch.arange(length, device=self._device)
            visible = positions[None, :] <= positions[-rows:, None]
            own_pages = torch.from_numpy(pages[: -(-length // spans.page_size)]).to(self._device)
            self._sequences.append((int(rows), int(length), own_pages, visible))

    def __call__(self, q: Tensor, cache: Tensor) -> Tensor:
        """q [rows, heads, width] and cache [pages, page size, 2, key_value, width] to [rows, heads, width]."""
        outputs = []
        queries = q.split([rows for rows, *_ in self._sequences])
        for query, (_, length, pages, visible) in zip(queries, self._sequences, strict=True):
            k, v = cache.index_select(0, pages).flatten(0, 1)[:length].float().permute(1, 2, 0, 3)
            output = functional.scaled_dot_product_attention(
                query.float().transpose(0, 1)[None], k[None], v[None], visible, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)
