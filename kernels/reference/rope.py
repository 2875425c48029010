"""Head norms, rotary positions and the write into the paged cache."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import FP8, FP8_MAX, Heads
from glm_ray.kernels.reference.norm import rms_norm


def write_to_cache(cache: Tensor, slot_mapping: Tensor, x: Tensor) -> None:
    """An FP8 cache has no scales, so what lies beyond its range saturates."""
    x = x.float().clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else x
    cache[slot_mapping // cache.shape[1], slot_mapping % cache.shape[1]] = x.to(cache.dtype)


def rope_and_store(
    qkv: Tensor,
    heads: Heads,
    norms: Tensor | None,
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> Tensor:
    q, k, v = qkv.unflatten(1, (-1, heads.width)).split([heads.query, heads.key_value, heads.key_value], 1)
    if norms is not None:
        q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = torch.cat([q, k], 1).float().split([half, half, heads.width - 2 * half], -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(qkv.dtype)
    q, k = rotated.split([heads.query, heads.key_value], 1)
    write_to_cache(cache, slot_mapping, torch.stack([k, v], 1))
    return q
