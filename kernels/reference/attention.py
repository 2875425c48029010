"""Dense attention, one sequence at a time: causal and grouped over the paged cache, or over plain keys."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.operands import Heads, Spans


class PagedAttention:
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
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
            k, v = cache[pages].flatten(0, 1)[:length].float().permute(1, 2, 0, 3)
            output = functional.scaled_dot_product_attention(
                query.float().transpose(0, 1)[None], k[None], v[None], visible, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).to(q.dtype)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Over k and v [tokens, heads, width], of which causal queries are the last rows.

    Returns [rows, heads, width], and the logarithms [rows, heads] of the softmax's sums, by which parts are merged.
    """
    hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1) & causal
    outputs, log_sums = [], []
    for query, keys, values in zip(*(x.float().unbind(1) for x in (q, k, v)), strict=True):
        scores = (query @ keys.T * q.shape[2] ** -0.5).masked_fill(hidden, -torch.inf)
        outputs.append(scores.softmax(1) @ values)
        log_sums.append(scores.logsumexp(1))
    return torch.stack(outputs, 1).to(q.dtype), torch.stack(log_sums, 1)
