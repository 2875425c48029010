"""MLA's work between its projections: norms, rope on adjacent pairs of columns, and the cache write."""

import torch
from torch import Tensor

from glm_ray.kernels.interface import Activations, MlaCache
from glm_ray.kernels.reference.norm import add_rms_norm, rms_norm
from glm_ray.kernels.reference.rope import write_to_cache


def rotate_pairs(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotates x [..., width] in float32. cos_sin [..., width] has each pair's cosine and sine."""
    pairs, cos_sin = (
        torch.view_as_complex(tensor.float().unflatten(-1, (-1, 2)).contiguous()) for tensor in (x, cos_sin)
    )
    return torch.view_as_real(pairs * cos_sin).flatten(-2)


def store_mla_cache(
    projected: Tensor,
    query_norm: Tensor,
    eps: float,
    group: int | None,
    cos_sin: Tensor | None,
    slot_mapping: Tensor,
    cache: MlaCache,
) -> tuple[Tensor, Activations]:
    query, rest = projected[:, : len(query_norm)], projected[:, len(query_norm) :]
    rank, is_stored = cache.latents.shape[2], slot_mapping >= 0
    slot_mapping, rest = slot_mapping[is_stored], rest[is_stored]
    write_to_cache(cache.latents, slot_mapping, rms_norm(rest[:, :rank], query_norm.new_ones(()), eps))
    if cos_sin is not None and cache.rope_keys is not None:
        rope_keys = rotate_pairs(rest[:, rank : rank + cos_sin.shape[1]], cos_sin[is_stored])
        write_to_cache(cache.rope_keys, slot_mapping, rope_keys)
    return add_rms_norm(query, None, query_norm, eps, group)


def rotate_ends(q: Tensor, cos_sin: Tensor) -> None:
    ends = q[..., -cos_sin.shape[1] :]
    ends.copy_(rotate_pairs(ends, cos_sin[:, None]))


def absorb_queries(q: Tensor, cos_sin: Tensor | None, to_latent: Tensor, out: Tensor) -> None:
    _, rank, nope_width = to_latent.shape
    out[..., :rank] = q[..., :nope_width].transpose(0, 1) @ to_latent.mT
    if cos_sin is not None:
        out[..., rank:] = rotate_pairs(q[..., nope_width:], cos_sin[:, None]).transpose(0, 1)
