"""MLA over the whole context.

Absorbed attention costs twice the arithmetic for each pair of tokens, and expanding costs much for each key. So decode
tokens and short chunks are absorbed, and long chunks expand their context into keys and values, a piece at a time.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionMetadata, ExpandedKeys, HostAttentionMetadata, MlaCache, upload
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.attention.mla import MlaAttention
from glm_ray.models.layers.halves import Half, split_in_halves
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.rope import MlaRope

MIN_EXPANDED_QUERY_TOKENS = 128
CONTEXT_PIECE_TOKENS = 16384


class _ExpandedChunk(NamedTuple):
    tokens: slice  # of the step; no more than a piece, so that only the last piece of context needs the causal mask
    context_length: int  # up to and with the last of them
    pages: Tensor


class DenseMlaPlan:
    """Which tokens of the step under way take which path, and the buffers that all layers expand into."""

    def __init__(self, context: BuildContext[MlaConfig]) -> None:
        config = context.config
        heads = context.group.share(config.num_attention_heads).size
        new_buffer = partial(torch.empty, dtype=context.dtype, device=context.device)
        self.keys = new_buffer((CONTEXT_PIECE_TOKENS, heads, config.qk_head_dim))
        self.values = new_buffer((CONTEXT_PIECE_TOKENS, heads, config.v_head_dim))
        self.num_absorbed_tokens = 0
        self.chunks: list[_ExpandedChunk] = []

    def update(self, host_metadata: HostAttentionMetadata) -> None:
        query_lens = host_metadata.query_lens  # in rising order
        num_absorbed_seqs = int((query_lens < MIN_EXPANDED_QUERY_TOKENS).sum())
        self.num_absorbed_tokens = int(query_lens[:num_absorbed_seqs].sum())
        self.chunks = []
        first_token = self.num_absorbed_tokens
        for sequence in range(num_absorbed_seqs, len(query_lens)):
            stop_token = first_token + int(query_lens[sequence])
            pages = upload(host_metadata.pages[sequence], self.keys.device)
            for start in range(first_token, stop_token, CONTEXT_PIECE_TOKENS):
                stop = min(stop_token, start + CONTEXT_PIECE_TOKENS)
                context_length = int(host_metadata.lengths[sequence]) - (stop_token - stop)
                self.chunks.append(_ExpandedChunk(slice(start, stop), context_length, pages))
            first_token = stop_token


class DenseMlaAttention(MlaAttention):
    def __init__(
        self, context: BuildContext[MlaConfig], prefix: str, layer: int, rope: MlaRope, plan: DenseMlaPlan
    ) -> None:
        super().__init__(context, prefix, layer, rope, ContextParallel(context))
        self._plan = plan

    def __call__(self, x: Normed, batch: Batch, cross_layer: CrossLayerState) -> Tensor:
        projected = self._project_and_cache(x, batch, cross_layer)
        attend = partial(self._attend, cross_layer.cos_sin, projected.cache, batch.metadata)
        attended = batch.outside_graph(attend, projected.q)
        return self._project_output(attended)

    def attend_in_halves(self, halves: Sequence[Half], batch: Batch, cross_layer: CrossLayerState) -> Iterable[Tensor]:
        queries = []
        for half in halves:
            query_latent, cache = self._store(half.receive()[0], half.tokens, batch, cross_layer)
            queries.append(self._make_queries(query_latent))
        return split_in_halves(self._attend(cross_layer.cos_sin, cache, batch.metadata, torch.cat(queries)), halves)

    def _attend(self, cos_sin: Tensor | None, cache: MlaCache, metadata: AttentionMetadata, q: Tensor) -> Tensor:
        outputs = []
        if num_absorbed := self._plan.num_absorbed_tokens:
            outputs.append(self._attend_absorbed(q[:num_absorbed], cos_sin, cache, metadata, None))
        for chunk in self._plan.chunks:
            if cos_sin is not None:
                self._ops.rotate_ends(q[chunk.tokens], cos_sin[chunk.tokens])
            outputs.append(self._attend_expanded(q[chunk.tokens], cache, chunk))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_expanded(self, q: Tensor, cache: MlaCache, chunk: _ExpandedChunk) -> Tensor:
        """Go backwards through the pieces of context, and merge their outputs by their log-sum-exps."""
        if self._config.softmax_gain != 1:
            q.mul_(self._config.softmax_gain)
        total = None
        for stop in range(chunk.context_length, 0, -CONTEXT_PIECE_TOKENS):
            piece = self._expand_piece(cache, chunk.pages, stop)
            total = self._ops.expanded_attention(q, piece, causal=total is None, earlier=total)
        assert total is not None
        return total.output

    def _expand_piece(self, cache: MlaCache, pages: Tensor, stop: int) -> ExpandedKeys:
        """The piece of context that ends at position `stop`."""
        start, page_size = max(0, stop - CONTEXT_PIECE_TOKENS), cache.latents.shape[1] * self._parallel.group.size
        pages = pages[start // page_size : cdiv(stop, page_size)]
        heads, _, nope_width = self._to_latent.shape
        keys, values = self._plan.keys[: stop - start], self._plan.values[: stop - start]

        def read(part: Tensor) -> Tensor:
            gathered = self._parallel.gather(part.index_select(0, pages))
            return gathered[start % page_size :][: stop - start].to(keys.dtype)

        latents = read(cache.latents)
        torch.bmm(latents.expand(heads, -1, -1), self._to_latent, out=keys[..., :nope_width].transpose(0, 1))
        torch.mm(latents, self._to_values.flatten(0, 1).T, out=values.flatten(1))
        return ExpandedKeys(keys, None if cache.rope_keys is None else read(cache.rope_keys), values)
