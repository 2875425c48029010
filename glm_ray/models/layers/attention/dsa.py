"""DeepSeek sparse attention (DSA): MLA in which all heads attend only to the positions that an indexer selects."""

from torch import Tensor

from glm_ray.config.model_config import DsaConfig
from glm_ray.kernels.interface import Selection
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.models.layers.attention.indexer import Indexer
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.attention.mla import MlaAttention
from glm_ray.models.layers.attention.selector import Selector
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
            index_input = query_latent.quantised
            if self._indexer.q_proj.input_group != self._q_proj.input_group:
                index_input = self._indexer.q_proj.quantise_input(query_latent.plain)
            cross_layer.selected = self._indexer(x.plain, index_input, cross_layer.cos_sin, batch)
        assert cross_layer.selected is not None
        selection = Selection(cross_layer.selected, self._pool_tokens)
        metadata = cross_layer.selected_for or batch.metadata

        def attend(q: Tensor) -> Tensor:
            return self._attend_absorbed(q, cache, metadata, selection)

        attended = batch.outside_graph(attend, q) if self._parallel.follows_plan(len(q)) else attend(q)
        return self._project_output(attended)
