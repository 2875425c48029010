"""DSA's indexer, which scores a token's whole context. It is the same on every rank, so all select alike.

A position's score is the sum over index heads of weight * relu(q . k). Only the order of the scores matters, so every
positive constant factor is left out, and the keys are scaled to fill FP8's range. On a GPU without FP8, keys and
queries are in the model's dtype.

With K-pool, neighbouring tokens share one key and are selected together. A token always attends to its own unfinished
pool, whose tokens are recurrent state.
"""

from functools import partial

import torch
from torch import Tensor

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import FP8, FP8_MAX, SMALLEST_PEAK, Activations, IndexKeyWeights
from glm_ray.models.interface import Batch, BuildContext, CacheSpec, PagedCacheSpec, RecurrentStateSpec
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.models.layers.linear import Linear
from glm_ray.models.layers.recurrent import RecurrentPlan

_KEY_NORM_EPS = 1e-6
_MIN_PICKED_TOKENS = 1024  # a GEMM of fewer may be tiled by the free multiprocessors, which exchanges would change


class Indexer:
    def __init__(
        self,
        context: BuildContext[DsaConfig],
        prefix: str,
        layer: int,
        selector: Selector,
        recurrent_plan: RecurrentPlan | None,  # needed with K-pool
    ) -> None:
        config, loader = context.config, context.loader
        shapes, pool_tokens = config.attention_matrices(layer), config.pool_tokens
        self._ops = context.ops
        self._selector = selector
        self._recurrent_plan = recurrent_plan
        self._head_width = config.index_head_dim
        self.q_proj = Linear(context, loader.matrix(f"{prefix}.wq_b.weight", shapes["indexer.wq_b"]))

        matrices = [loader.dequantised(f"{prefix}.wk.weight", shapes["indexer.wk"])]
        if pool_tokens > 1:
            matrices.append(loader.dequantised(f"{prefix}.index_kpool_compress_gate", shapes["indexer.wk"]))
        matrices.append(loader.dequantised(f"{prefix}.weights_proj.weight", shapes["indexer.weights_proj"]))
        self._projection = torch.cat(matrices)
        self._key_weights = _load_key_weights(context, prefix)

        self._keys_name = f"{prefix}.key"
        self._unfinished_pool_name = f"{prefix}.unfinished_pool"
        key_dtype = FP8 if context.quantises_activations else context.dtype
        self.cache: list[CacheSpec] = [
            PagedCacheSpec(self._keys_name, (self._head_width,), key_dtype, context.group.whole_on_each(), pool_tokens)
        ]
        if pool_tokens > 1:
            shape = (pool_tokens - 1, len(self._projection))
            self.cache.append(RecurrentStateSpec(self._unfinished_pool_name, shape, context.dtype))

    def project(self, x: Tensor) -> Tensor:
        """[tokens, key + K-pool's gate + a weight for each head]"""
        return self._ops.linear_plain(x, self._projection)

    def __call__(self, projected: Tensor, query_latent: Activations, cos_sin: Tensor | None, batch: Batch) -> Tensor:
        """Cache the tokens' keys, and return the cache slots [tokens, selected pools] that each token selects."""
        ops, metadata = self._ops, batch.metadata
        keys, unfinished_pools = batch.caches[self._keys_name], batch.caches.get(self._unfinished_pool_name)
        ops.store_index_keys(projected, self._key_weights, cos_sin, metadata, keys, unfinished_pools)
        if (
            batch.exchanges
            and _MIN_PICKED_TOKENS <= len(tokens := self._selector.scored_tokens()) <= len(projected) // 2
        ):
            picked = Activations(query_latent.values[tokens], _pick(query_latent.scale, tokens))
            queries = self._make_queries(picked, projected[tokens], _pick(cos_sin, tokens), keys.dtype)
            q, head_weights = (_put_back(part, tokens, len(projected)) for part in queries)
        else:
            q, head_weights = self._make_queries(query_latent, projected, cos_sin, keys.dtype)
        return batch.outside_graph(partial(self._select, keys, unfinished_pools, batch), q, head_weights, projected)

    def _make_queries(
        self, query_latent: Activations, projected: Tensor, cos_sin: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """[tokens, index heads, head width], and the heads' weights."""
        q = self.q_proj(query_latent).unflatten(1, (-1, self._head_width))
        return self._ops.index_queries(q, projected, cos_sin, dtype)

    def _select(
        self,
        keys: Tensor,
        unfinished_pools: Tensor | None,
        batch: Batch,
        q: Tensor,
        head_weights: Tensor,
        projected: Tensor,
    ) -> Tensor:
        metadata = batch.metadata
        if (plan := self._recurrent_plan) and unfinished_pools is not None:
            if plan.verified_tokens:
                verified, slots = plan.verified_part(projected), plan.verified_slots(metadata.slots)
                plan.when_kept(self._ops.keep_windows, verified, unfinished_pools, slots)
            if plan.has_runs:
                self._ops.slide_windows(projected, unfinished_pools, metadata.slots, plan.runs)
        return self._selector.select(keys, metadata, q, head_weights, batch.exchanges)


def _pick(x: Tensor | None, tokens: Tensor) -> Tensor | None:
    return None if x is None else x[tokens]


def _put_back(x: Tensor, tokens: Tensor, num_tokens: int) -> Tensor:
    """The other tokens' rows are undefined."""
    whole = x.new_empty((num_tokens, *x.shape[1:]))
    whole.flatten(1).view(torch.int32)[tokens] = x.flatten(1).view(torch.int32)
    return whole


def _load_key_weights(context: BuildContext[DsaConfig], prefix: str) -> IndexKeyWeights:
    """The keys' layer norm is rescaled, so that the largest key that it can give just fits FP8."""
    config, loader, width = context.config, context.loader, context.config.index_head_dim
    weight, bias = (loader.float32(f"{prefix}.k_norm.{name}", (width,)) for name in ("weight", "bias"))
    # No normalised value exceeds sqrt(width). Rope multiplies by at most sqrt(2) times its amplitude. Pools average.
    peak = (width**0.5 * weight.abs() + bias.abs()).max() * 2**0.5 * max(1, config.rope_amplitude)
    norm = torch.stack([weight, bias]) * FP8_MAX / peak.clamp(min=SMALLEST_PEAK)
    pool_bias = None
    if config.pool_tokens > 1:
        pool_bias = loader.float32(f"{prefix}.index_kpool_compress_ape", (config.pool_tokens, width))
    return IndexKeyWeights(norm, _KEY_NORM_EPS, pool_bias)
