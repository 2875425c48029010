"""DeepSeek sparse attention (DSA): MLA in which all heads attend only to the positions that an indexer selects."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import Activations, Selection
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.models.layers.attention.indexer import Indexer
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.attention.mla import MlaAttention
from glm_ray.models.layers.attention.selector import Selector
from glm_ray.models.layers.halves import Gathered, Half, split_in_halves
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.recurrent import RecurrentPlan
from glm_ray.models.layers.rope import MlaRope


class DsaAttention(MlaAttention):
    """A layer with no indexer attends, in its own cache, to the positions that the last indexer selected."""

    def __init__(
        self,
        context: BuildContext[DsaConfig],
        prefix: str,
        layer: int,
        rope: MlaRope,
        selector: Selector,
        parallel: ContextParallel,
        recurrent_plan: RecurrentPlan | None = None,
    ) -> None:
        super().__init__(context, prefix, layer, rope, parallel)
        self._pool_tokens = context.config.pool_tokens
        self._indexer = None
        if context.config.has_indexer(layer):
            self._indexer = Indexer(context, f"{prefix}.indexer", layer, selector, recurrent_plan)
            self.cache += self._indexer.cache

    def __call__(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Tensor:
        q, query_latent, cache = self._project_and_cache(x, batch, cross_layer)
        if self._indexer and cross_layer.selected_for is None:
            projected, index_input = self._indexer.project(x.plain), self._index_input(query_latent)
            cross_layer.selected = self._indexer(projected, index_input, cross_layer.cos_sin, batch)
        assert cross_layer.selected is not None
        selection = Selection(cross_layer.selected, self._pool_tokens)
        metadata, cos_sin = cross_layer.selected_for or batch.metadata, cross_layer.cos_sin

        def attend(q: Tensor) -> Tensor:
            return self._attend_absorbed(q, cos_sin, cache, metadata, selection)

        attended = batch.outside_graph(attend, q) if self._parallel.follows_plan(len(q)) else attend(q)
        return self._project_output(attended)

    def prepare_share(self, x: Normed) -> Gathered:
        return [*super().prepare_share(x), self._indexer.project(x.plain) if self._indexer else None]

    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        """Over a divided cache, each half's queries and outputs travel while the other half computes."""
        parallel, exchanges = self._parallel, batch.exchanges
        assert exchanges is not None
        queries, sent, index_inputs = [], [], []
        for half in halves:
            projected, index_projected = half.receive()
            query_latent, cache = self._store(projected, half.tokens, batch, cross_layer)
            if self._indexer:
                index_inputs.append((index_projected, *self._index_input(query_latent)))
            if half is halves[-1]:  # all is stored, and what needs that travels while the last queries are made
                if self._indexer:
                    keys, values, scale = (_join(parts) for parts in zip(*index_inputs, strict=True))
                    cross_layer.selected = self._indexer(keys, Activations(values, scale), cross_layer.cos_sin, batch)
                if parallel.goes_by_token:
                    context = parallel.start_gathering(cache, exchanges)
            queries.append(self._make_queries(query_latent))
            if parallel.goes_by_token:
                cos_sin = cross_layer.cos_sin_of(half.tokens)
                sent.append(parallel.send_queries(self._into_latent_space(queries.pop(), cos_sin), half.tokens, batch))
        assert cross_layer.selected is not None
        selection = Selection(cross_layer.selected, self._pool_tokens)
        if parallel.goes_by_token:
            outputs = parallel.attend_to_sent(sent, context, cache, batch, selection, self._softmax_scale)
            return map(self._out_of_latent_space, outputs)
        exchanges.wait_for_all()
        attended = self._attend_absorbed(torch.cat(queries), cross_layer.cos_sin, cache, batch.metadata, selection)
        return split_in_halves(attended, halves)

    def _index_input(self, query_latent: Normed) -> Activations:
        assert self._indexer is not None
        if self._indexer.q_proj.input_group == self._q_proj.input_group:
            return query_latent.quantised
        return self._indexer.q_proj.quantise_input(query_latent.plain)


def _join(parts: Sequence[Any]) -> Any:
    """The halves of a tensor, or of None."""
    return None if parts[0] is None else torch.cat(list(parts))
