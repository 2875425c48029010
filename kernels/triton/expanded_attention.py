"""MLA's expanded form, over one piece of context: in the CUDA kernel where it suits, and otherwise in FlashInfer."""

from torch import Tensor

from glm_ray.kernels.interface import AttentionPart, ExpandedKeys
from glm_ray.kernels.sm90 import expanded_attention as sm90
from glm_ray.kernels.triton.flashinfer_attention import attend_to_expanded
from glm_ray.kernels.triton.splits import add_parts


def expanded_attention(
    q: Tensor, context: ExpandedKeys, causal: bool, earlier: AttentionPart | None = None
) -> AttentionPart:
    parts = sm90.attend(q, context, causal) if sm90.suits(q, context) else attend_to_expanded(q, context, causal)
    heads = q.shape[1]
    return add_parts(parts, heads, earlier) if earlier or parts.output.shape[1] > heads else parts
