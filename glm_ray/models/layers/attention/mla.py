"""Multi-head latent attention (MLA): all heads' keys and values are linear in one small vector per token, the latent.

The cache holds the latent normalised, but without the norm's weight, which is folded into the matrix that expands it.
Its values then have a mean square of 1, and suit FP8 with no scale. The rope key beside it is never quantised.

This file has what dense_mla.py and dsa.py share: the projections on both sides, and absorbed attention.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.config.parallel import Placement
from glm_ray.distributed.group import Share
from glm_ray.integers import round_up
from glm_ray.kernels.interface import AttentionMetadata, MlaCache, Selection
from glm_ray.models.interface import Batch, BuildContext, CacheSpec, PagedCacheSpec
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.halves import Gathered
from glm_ray.models.layers.linear import Linear, Normed
from glm_ray.models.layers.rope import MlaRope
from glm_ray.models.loader.weights import whole
from glm_ray.models.quantization.interface import Matrix

_TILE_ROWS = 128  # of the GEMMs


class Projected(NamedTuple):
    q: Tensor  # [tokens, heads, nope width + rope width], not rotated yet
    query_latent: Normed  # [tokens, query rank]
    cache: MlaCache  # which now has these tokens too


class MlaAttention:
    def __init__(
        self, context: BuildContext[MlaConfig], prefix: str, layer: int, rope: MlaRope, parallel: ContextParallel
    ) -> None:
        config, loader = context.config, context.loader
        shapes = config.attention_matrices(layer)
        heads = context.group.share(config.num_attention_heads)
        self._ops = context.ops
        self._config = config
        self._rope = rope
        self._parallel = parallel
        self._softmax_scale = config.softmax_gain * config.qk_head_dim**-0.5

        def load(name: str, rows: Share | None = None, columns: Share | None = None) -> Matrix:
            return loader.matrix(f"{prefix}.{name}.weight", shapes[name], rows, columns)

        # One GEMM makes both latents and the rope key, whose 64 rows end halfway through a tile.
        kv_rows = config.kv_lora_rank + config.qk_rope_head_dim
        padded_kv_rows = whole(kv_rows, round_up(kv_rows, _TILE_ROWS))
        down = loader.concatenate([load("q_a_proj"), load("kv_a_proj_with_mqa", padded_kv_rows)])
        self._down_proj = Linear(context, down)
        self._query_norm = loader.vector(f"{prefix}.q_a_layernorm.weight", config.q_lora_rank)
        self._q_proj = Linear(context, load("q_b_proj", rows=heads.times(config.qk_head_dim)))
        self._o_proj = Linear(context, load("o_proj", columns=heads.times(config.v_head_dim)))
        self.input_group = self._down_proj.input_group

        self._to_latent, self._to_values = _load_expansion(context, prefix, shapes["kv_b_proj"], heads)

        self._latent_name = f"{prefix}.latent"
        self._rope_key_name = f"{prefix}.rope_key"
        group, shards = context.group, context.context_group
        placement = Placement(shards.rank, shards.size, group.rank // shards.size, group.size // shards.size)
        declare = partial(PagedCacheSpec, placement=placement, tokens_per_entry=shards.size)
        self.cache: list[CacheSpec] = [declare(self._latent_name, (config.kv_lora_rank,), context.kv_dtype)]
        if config.qk_rope_head_dim:
            self.cache.append(declare(self._rope_key_name, (config.qk_rope_head_dim,), context.dtype))

    def prepare_share(self, x: Normed) -> Gathered:
        return [self._down_proj(x.quantised)]

    def project_attended(self, attended: Tensor) -> Tensor:
        return self._project_output(attended)

    def _project_and_cache(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Projected:
        query_latent, cache = self._store(self._down_proj(x.quantised), None, batch, cross_layer)
        return Projected(self._make_queries(query_latent), query_latent, cache)

    def _store(
        self, projected: Tensor, tokens: slice | None, batch: Batch, cross_layer: CrossLayerState
    ) -> tuple[Normed, MlaCache]:
        """Caches some of the step's tokens, or all, and returns their queries' latent.

        `projected` is [tokens, query rank + rank + rope width + padding].
        """
        if cross_layer.own_slots is None:
            cross_layer.cos_sin = self._rope.cos_sin(batch.metadata.positions)
            cross_layer.own_slots = self._parallel.own_slots(batch.metadata.slot_mapping)
        cos_sin, own_slots = cross_layer.cos_sin, cross_layer.own_slots
        if tokens:  # a view of the slots could lie off a 16-byte boundary, for which Triton would compile again
            cos_sin, own_slots = cross_layer.cos_sin_of(tokens), own_slots[tokens].clone()
        cache = MlaCache(batch.caches[self._latent_name], batch.caches.get(self._rope_key_name))
        eps, group = self._config.rms_norm_eps, self._q_proj.input_group
        normed = self._ops.store_mla_cache(projected, self._query_norm, eps, group, cos_sin, own_slots, cache)
        return Normed(*normed), cache

    def _make_queries(self, query_latent: Normed) -> Tensor:
        return self._q_proj(query_latent.quantised).unflatten(1, (-1, self._config.qk_head_dim))

    def _attend_absorbed(
        self,
        q: Tensor,
        cos_sin: Tensor | None,
        cache: MlaCache,
        metadata: AttentionMetadata,
        selection: Selection | None,
    ) -> Tensor:
        """Take the queries into the latent space and the results out of it, so that no key is ever expanded."""
        arguments = self._into_latent_space(q, cos_sin), cache, metadata, selection, self._softmax_scale
        if self._parallel.group.size == 1:
            return self._ops.mla_attention(*arguments, self._to_values).transpose(0, 1)
        return self._out_of_latent_space(self._parallel.attend(*arguments))

    def _into_latent_space(self, q: Tensor, cos_sin: Tensor | None) -> Tensor:
        """q is of the first tokens of `cos_sin`."""
        latent_q = self._parallel.new_queries(q, self._config.kv_lora_rank + self._config.qk_rope_head_dim)
        self._ops.absorb_queries(q, None if cos_sin is None else cos_sin[: len(q)], self._to_latent, latent_q)
        return latent_q

    def _out_of_latent_space(self, latent_output: Tensor) -> Tensor:
        num_heads, num_tokens, _ = latent_output.shape
        attended = latent_output.new_empty((num_tokens, num_heads, self._config.v_head_dim))
        self._ops.batched_gemm(latent_output, self._to_values.mT, attended.transpose(0, 1))
        return attended

    def _project_output(self, attended: Tensor) -> Tensor:
        """From [tokens, heads, value width] to [tokens, hidden]."""
        return self._o_proj(self._o_proj.quantise_input(attended.flatten(1)))


def _load_expansion(
    context: BuildContext[MlaConfig], prefix: str, shape: tuple[int, int], heads: Share
) -> tuple[Tensor, Tensor]:
    """The matrices between the latent and the keys [heads, rank, nope width], and the values [heads, width, rank]."""
    config, loader = context.config, context.loader
    nope_width = config.qk_nope_head_dim
    stored = loader.dequantised(f"{prefix}.kv_b_proj.weight", shape, heads.times(nope_width + config.v_head_dim))
    norm_weight = loader.float32(f"{prefix}.kv_a_layernorm.weight", (config.kv_lora_rank,))
    by_head = (stored * norm_weight).unflatten(0, (heads.size, -1))  # [heads, nope width + value width, rank]
    keys, values = by_head[:, :nope_width].mT, by_head[:, nope_width:]
    copy = partial(Tensor.to, dtype=context.dtype, copy=True, memory_format=torch.contiguous_format)
    return copy(keys), copy(values)
