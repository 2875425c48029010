"""Sparse latent attention: an indexer scores a row's whole context, and all heads attend to the best positions.

A position scores the sum over index heads of weight * relu(q . k). Only the order of the scores matters, so every
positive constant factor is left out, and the keys are scaled to fill FP8's range. With K-pool, neighbouring tokens
share one key and are selected together, and a row always attends to its own unfinished pool.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import (
    FP8,
    FP8_MAX,
    SMALLEST_PEAK,
    Activations,
    AttentionMetadata,
    HostAttentionMetadata,
    IndexKeyWeights,
    Selection,
)
from glm_ray.models.interface import Batch, CacheSpec, PagedCacheSpec, Parts, RecurrentStateSpec
from glm_ray.models.layers.attention.mla import MlaAttention, Rope
from glm_ray.models.layers.recurrent import RunPlan

SCRATCH_SCORES = 2**26
_MAX_PASS_ROWS = 4096  # which bounds the selection's own scratch
_KEY_NORM_EPS = 1e-6
_ROW_ALIGNMENT = 16


class _Pass(NamedTuple):
    first_row: int
    scores: Tensor  # [rows, at least the most keys that one of them sees], in the scratch
    one_sequence: bool
    shared_rows: slice | None = None  # of which this pass is one rank's share


class Selector:
    """Scores and selects for all of a model's indexers, as many rows at a time as its fixed scratch holds.

    Every rank has the same keys and pages, so ranks can divide a chunk's rows and exchange what they select.
    """

    def __init__(self, parts: Parts[DsaConfig]) -> None:
        config = parts.config
        self._ops, self._pool, self._count = parts.ops, config.pool, config.index_topk // config.pool
        size = max(SCRATCH_SCORES, config.max_position_embeddings + _ROW_ALIGNMENT)
        self._scratch = torch.empty(size, dtype=torch.float32, device=parts.loader.device)
        self._passes: list[_Pass] = []
        self._group = parts.group

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._passes = []
        singles = int((host_metadata.query_lens == 1).sum())
        if singles:  # a graph must do for any length that its page tables can hold
            longest = (
                host_metadata.pages.shape[1] * host_metadata.page_size
                if host_metadata.graphed
                else host_metadata.lengths[:singles].max()
            )
            self._add_passes(0, singles, int(longest), one_sequence=False)
        stops, unselected = host_metadata.query_lens.cumsum(), (self._count + 1) * self._pool - 1
        for index in singles + np.flatnonzero(host_metadata.lengths[singles:] > unselected):
            stop, length = int(stops[index]), int(host_metadata.lengths[index])
            self._add_passes(stop - min(int(host_metadata.query_lens[index]), length - unselected), stop, length, True)

    def _add_passes(self, first: int, stop: int, length: int, one_sequence: bool) -> None:
        if (keys := length // self._pool) <= self._count:
            return
        width = keys + -keys % _ROW_ALIGNMENT
        most_rows = min(len(self._scratch) // width, _MAX_PASS_ROWS)
        group, scratch = self._group, self._scratch[: most_rows * width].view(-1, width)
        if one_sequence and group.joined:
            while share := min(most_rows, (stop - first) // group.size):
                rows = slice(first, first + share * group.size)
                self._passes.append(_Pass(first + share * group.rank, scratch[:share], True, rows))
                first = rows.stop
        for start in range(first, stop, most_rows):
            self._passes.append(_Pass(start, scratch[: stop - start], one_sequence))

    def select(self, keys: Tensor, metadata: AttentionMetadata, q: Tensor, weights: Tensor) -> Tensor:
        selection = Selection(q.new_empty((len(q), self._count), dtype=torch.int32), self._pool)
        for first_row, scores, one_sequence, shared_rows in self._passes:
            self._ops.index_scores(q, weights, keys, metadata, selection, first_row, scores, one_sequence)
            self._ops.select_best(scores, metadata, selection, first_row, keys.shape[1] * self._pool)
            if shared_rows:
                self._group.gather_rows(selection.slot_mapping[shared_rows])
        return selection.slot_mapping


class Indexer:
    """The same on every rank, so all choose alike. `runs` is for K-pool, whose unfinished pool is recurrent state."""

    def __init__(
        self, parts: Parts[DsaConfig], prefix: str, layer: int, selector: Selector, runs: RunPlan | None
    ) -> None:
        config, loader = parts.config, parts.loader
        shapes, width, pool = config.attention_matrices(layer), config.index_head_dim, config.pool
        self._ops, self._selector, self._runs, self._width = parts.ops, selector, runs, width
        self._query = loader.matrix(f"{prefix}.wq_b.weight", shapes["indexer.wq_b"])
        self.input_group = self._query.input_group

        names = ["wk.weight", *["index_kpool_compress_gate"] * (pool > 1)]
        matrices = [loader.plain_matrix(f"{prefix}.{name}", shapes["indexer.wk"]) for name in names]
        matrices.append(loader.plain_matrix(f"{prefix}.weights_proj.weight", shapes["indexer.weights_proj"]))
        self._projection = torch.cat(matrices)  # the key, its pool's gate, and the heads' weights

        norm = torch.stack([loader.float32(f"{prefix}.k_norm.{name}", (width,)) for name in ("weight", "bias")])
        # No normalised value exceeds sqrt(width), a turn multiplies by at most sqrt(2) amplitudes, and pools average.
        peak = (width**0.5 * norm[0].abs() + norm[1].abs()).max() * 2**0.5 * max(1, config.rope_amplitude)
        pool_bias = loader.float32(f"{prefix}.index_kpool_compress_ape", (pool, width)) if pool > 1 else None
        self._key_weights = IndexKeyWeights(norm * FP8_MAX / peak.clamp(min=SMALLEST_PEAK), _KEY_NORM_EPS, pool_bias)

        self._names = f"{prefix}.key", f"{prefix}.unfinished_pool"
        dtype = loader.dtype if loader.dtype == torch.float32 else FP8
        self.cache: list[CacheSpec] = [PagedCacheSpec(self._names[0], (width,), dtype, True, tokens_per_entry=pool)]
        if pool > 1:
            self.cache.append(RecurrentStateSpec(self._names[1], (pool - 1, len(self._projection)), loader.dtype))

    def __call__(self, plain: Tensor, query_latent: Activations, turns: Tensor | None, batch: Batch) -> Tensor:
        ops, metadata = self._ops, batch.metadata
        keys, window = batch.caches[self._names[0]], batch.caches.get(self._names[1])
        projected = ops.linear_plain(plain, self._projection)
        ops.store_index_keys(projected, self._key_weights, turns, metadata, keys, window)
        q = ops.linear(query_latent, self._query, plain.dtype).unflatten(1, (-1, self._width))
        q, weights = ops.index_queries(q, projected, turns, keys.dtype)
        if window is not None and batch.is_verify_step:
            batch.when_kept(partial(ops.keep_windows, projected, window, metadata.slots))
            window = None
        return batch.outside_graph(partial(self._select, keys, window, metadata), q, weights, projected)

    def _select(
        self,
        keys: Tensor,
        window: Tensor | None,
        metadata: AttentionMetadata,
        q: Tensor,
        weights: Tensor,
        projected: Tensor,
    ) -> Tensor:
        if self._runs and window is not None:
            self._ops.slide_windows(projected, window, metadata.slots, self._runs.current)
        return self._selector.select(keys, metadata, q, weights)


class DsaAttention(MlaAttention):
    """A layer with no indexer attends, in its own cache, to the positions that the last indexer chose."""

    def __init__(
        self,
        parts: Parts[DsaConfig],
        prefix: str,
        layer: int,
        rope: Rope,
        selector: Selector,
        runs: RunPlan | None = None,
    ) -> None:
        super().__init__(parts, prefix, layer, rope)
        self._pool, self._indexer = parts.config.pool, None
        if parts.config.has_indexer(layer):
            self._indexer = Indexer(parts, f"{prefix}.indexer", layer, selector, runs)
            self.cache += self._indexer.cache

    def __call__(self, plain: Tensor, x: Activations, batch: Batch) -> Tensor:
        q, cache, (plain_latent, latent) = self._queries(x, batch)
        if self._indexer and not batch.selected_by:
            if self._indexer.input_group != self._query.input_group:
                latent = self._ops.quantise(plain_latent, self._indexer.input_group)
            batch.shared["selected"] = self._indexer(plain, latent, self._rope.turns(batch), batch)
        selection = Selection(batch.shared["selected"], self._pool)
        return self._output(self._absorbed(q, cache, batch.selected_by or batch.metadata, selection))
