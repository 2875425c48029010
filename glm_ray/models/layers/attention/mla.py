"""Latent attention (MLA): all heads' keys and values are linear in one small vector per token, which is all it caches.

The cache holds that latent normalised but without the norm's weight, which goes into the expanding matrix. Its values
then have a mean square of 1 and suit FP8 with no scale. The rope key beside it is never quantised.
"""

import torch
from torch import Tensor

from glm_ray.config.model_config import SCALE_BLOCK, MlaConfig
from glm_ray.distributed.group import Group, Share
from glm_ray.kernels.interface import Activations, AttentionMetadata, MlaCache, Selection
from glm_ray.models.interface import Batch, CacheSpec, PagedCacheSpec, Parts
from glm_ray.models.layers.rope import rope_frequencies


class Rope:
    """Adjacent pairs turn. Each pass works out its own angles: a table would have a million rows."""

    def __init__(self, parts: Parts[MlaConfig]) -> None:
        config = parts.config
        self._frequencies = rope_frequencies(config, config.qk_rope_head_dim).to(parts.loader.device)
        self._amplitudes = torch.full_like(self._frequencies, config.rope_amplitude)

    def turns(self, batch: Batch) -> Tensor | None:
        """[rows, rope width] float32: each pair's cosine and sine. None if the model has no rope."""
        if len(self._frequencies) and "turns" not in batch.shared:
            angles = batch.metadata.positions[:, None] * self._frequencies
            batch.shared["turns"] = torch.view_as_real(torch.polar(self._amplitudes, angles)).flatten(1)
        return batch.shared.get("turns")


class MlaAttention:
    """The projections on both sides. A subclass says what lies between them."""

    def __init__(self, parts: Parts[MlaConfig], prefix: str, layer: int, rope: Rope) -> None:
        config, loader = parts.config, parts.loader
        shapes, heads = config.attention_matrices(layer), parts.group.share(config.num_attention_heads)
        self._ops, self._config, self._rope = parts.ops, config, rope

        latent_shape = shapes["kv_a_proj_with_mqa"]
        whole_blocks = Group().share(latent_shape[0], SCALE_BLOCK)  # the rope key ends halfway through one
        self._down = loader.concatenate(
            [
                loader.matrix(f"{prefix}.q_a_proj.weight", shapes["q_a_proj"]),
                loader.matrix(f"{prefix}.kv_a_proj_with_mqa.weight", latent_shape, whole_blocks),
            ]
        )
        self._query_norm = loader.vector(f"{prefix}.q_a_layernorm.weight", config.q_lora_rank)
        self._query = loader.matrix(f"{prefix}.q_b_proj.weight", shapes["q_b_proj"], heads.times(config.qk_head_dim))
        self._out = loader.matrix(f"{prefix}.o_proj.weight", shapes["o_proj"], columns=heads.times(config.v_head_dim))
        self._expand = _load_expansion(parts, prefix, shapes["kv_b_proj"], heads)
        self._key_value_widths = [heads.size * config.qk_head_dim, heads.size * config.v_head_dim]
        keys, values = (x.unflatten(0, (heads.size, -1)) for x in self._expand.split(self._key_value_widths))
        self._to_keys, self._to_values = keys, values[..., : config.kv_lora_rank].mT
        self.input_group = self._down.input_group

        self._names = f"{prefix}.latent", f"{prefix}.rope_key"
        self.cache: list[CacheSpec] = [PagedCacheSpec(self._names[0], (config.kv_lora_rank,), parts.kv_dtype, True)]
        if config.qk_rope_head_dim:
            self.cache.append(PagedCacheSpec(self._names[1], (config.qk_rope_head_dim,), loader.dtype, True))

    def _queries(self, x: Activations, batch: Batch) -> tuple[Tensor, MlaCache, tuple[Tensor, Activations]]:
        """Write to the cache. Returns queries [rows, heads, width], the cache, and their latent plain and quantised."""
        ops, dtype, turns = self._ops, self._expand.dtype, self._rope.turns(batch)
        cache = MlaCache(batch.caches[self._names[0]], batch.caches.get(self._names[1]))
        plain, latent = ops.store_mla_cache(
            ops.linear(x, self._down, dtype),  # [rows, query rank + rank + rope width + padding]
            *(self._query_norm, self._config.rms_norm_eps, self._query.input_group),
            *(turns, batch.metadata.slot_mapping, cache),
        )
        q = ops.linear(latent, self._query, dtype).unflatten(1, (-1, self._config.qk_head_dim))
        if turns is not None:
            ops.rotate_ends(q, turns)
        return q, cache, (plain, latent)

    def _output(self, attended: Tensor) -> Tensor:
        return self._ops.linear(
            self._ops.quantise(attended.flatten(1), self._out.input_group), self._out, attended.dtype
        )

    def _absorbed(self, q: Tensor, cache: MlaCache, metadata: AttentionMetadata, selection: Selection | None) -> Tensor:
        """Take the queries into the latent space and the results out of it, so that no key is ever expanded."""
        (rows, heads, width), ops = q.shape, self._ops
        absorbed = q.new_empty((heads, rows, self._to_keys.shape[2]))  # of rank + rope width
        ops.batched_gemm(q.transpose(0, 1), self._to_keys, absorbed)
        mixed = ops.mla_attention(absorbed, cache, metadata, selection, self._config.softmax_gain * width**-0.5)
        out = q.new_empty((rows, heads, self._config.v_head_dim))
        ops.batched_gemm(mixed, self._to_values, out.transpose(0, 1))
        return out


def _load_expansion(parts: Parts[MlaConfig], prefix: str, shape: tuple[int, int], heads: Share) -> Tensor:
    """[heads * (key width + value width), rank + rope width]: from a cached row to all keys, and then all values."""
    config, loader = parts.config, parts.loader
    rank, nope, rope = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
    stored = loader.plain_matrix(f"{prefix}.kv_b_proj.weight", shape, heads.times(nope + config.v_head_dim))
    stored = (stored * loader.float32(f"{prefix}.kv_a_layernorm.weight", (rank,))).unflatten(0, (heads.size, -1))
    keys = stored.new_zeros((heads.size, nope + rope, rank + rope))
    keys[:, :nope, :rank], keys[:, nope:, rank:] = stored[:, :nope], torch.eye(rope, device=loader.device)
    values = torch.nn.functional.pad(stored[:, nope:], (0, rope))
    return torch.cat([keys.flatten(0, 1), values.flatten(0, 1)]).to(loader.dtype)
