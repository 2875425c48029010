"""What the vision tower does between its GEMMs."""

import torch
from torch import Tensor
from torch.nn import functional

from glm_ray.kernels.reference.norm import rms_norm


def norm_and_rotate_heads(qkv: Tensor, norms: Tensor, eps: float, cos_sin: Tensor) -> Tensor:
    first, second = rms_norm(qkv[:, :2], norms[:, None], eps).chunk(2, dim=-1)
    cos, sin = cos_sin[:, None, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)


def image_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Only for four axes does torch work in tiles, and never hold all the scores."""
    queries, keys, values = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    return functional.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).to(q.dtype)


def clamped_swiglu(gate_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(gate_up.dtype)
