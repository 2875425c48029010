"""The GPU operations on tensors without memory, for the memory plan: they allocate as on a card, and compute nothing.

Our own kernels do that by themselves. FlashInfer's need stand-ins.
"""

import torch
from torch import Tensor

from glm_ray.kernels.attention import PLAN_BYTES, workspace_bytes
from glm_ray.kernels.gpu import *  # noqa: F403
from glm_ray.kernels.operands import Heads, Spans

_MOST_MULTIPROCESSORS = 188  # of any supported card
_DENSE_WORKSPACE_BYTES = 32 << 20


def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:  # type: ignore[no-redef]
    workspace = q.new_empty(_DENSE_WORKSPACE_BYTES, dtype=torch.uint8)
    return q.new_empty((*q.shape[:2], v.shape[2])), workspace.new_empty(q.shape[:2], dtype=torch.float32)


class PagedAttention:  # type: ignore[no-redef]
    def __init__(self, heads: Heads, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device) -> None:
        size = workspace_bytes(heads, _MOST_MULTIPROCESSORS) + 3 * PLAN_BYTES  # single rows, chunks and graphs
        self._workspace = torch.empty(size, dtype=torch.uint8, device=device)

    def plan(self, spans: Spans) -> None:
        pass

    def __call__(self, q: Tensor, cache: Tensor) -> Tensor:
        return torch.empty_like(q)
