"""MLA over the whole context.

Absorbed attention costs twice the arithmetic for each pair of tokens, and expanding costs much for each key. So decode
tokens and short chunks are absorbed, and long chunks expand their context into keys and values, a piece at a time.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.integers import cdiv
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, MlaCache, upload
from glm_ray.models.interface import Batch, BuildContext
from glm_ray.models.layers.attention.context_parallel import ContextParallel
from glm_ray.models.layers.attention.interface import CrossLayerState
from glm_ray.models.layers.attention.mla import MlaAttention
from glm_ray.models.layers.linear import Normed
from glm_ray.models.layers.rope import MlaRope

MIN_EXPANDED_QUERY_TOKENS = 128
CONTEXT_PIECE_TOKENS = 16384


class _ExpandedChunk(NamedTuple):
    tokens: slice  # of the step; no more than a piece, so that only the last piece of context needs the causal mask
    context_length: int  # up to and with the last of them
    pages: Tensor


class DenseMlaPlan:
    """Which tokens of the step under way take which path, and the buffer that all layers expand into."""

    def __init__(self, context: BuildContext[MlaConfig]) -> None:
        config = context.config
        width = context.group.share(config.num_attention_heads).size * (config.qk_head_dim + config.v_head_dim)
        self.expanded = torch.empty((CONTEXT_PIECE_TOKENS, width), dtype=context.dtype, device=context.device)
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
            pages = upload(host_metadata.pages[sequence], self.expanded.device)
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
        attended = batch.outside_graph(partial(self._attend, projected.cache, batch.metadata), projected.q)
        return self._project_output(attended)

    def _attend(self, cache: MlaCache, metadata: AttentionMetadata, q: Tensor) -> Tensor:
        outputs = []
        if num_absorbed := self._plan.num_absorbed_tokens:
            outputs.append(self._attend_absorbed(q[:num_absorbed], cache, metadata, None))
        for chunk in self._plan.chunks:
            outputs.append(self._attend_expanded(q[chunk.tokens], cache, chunk))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_expanded(self, q: Tensor, cache: MlaCache, chunk: _ExpandedChunk) -> Tensor:
        """Go backwards through the pieces of context, and merge their outputs by their log-sum-exps."""
        attend = self._ops.dense_attention
        if self._config.softmax_gain != 1:
            q.mul_(self._config.softmax_gain)
        output, log_sum_exp = attend(q, *self._expand_piece(cache, chunk.pages, chunk.context_length), causal=True)
        for stop in range(chunk.context_length - CONTEXT_PIECE_TOKENS, 0, -CONTEXT_PIECE_TOKENS):
            piece_output, piece_log_sum_exp = attend(q, *self._expand_piece(cache, chunk.pages, stop), causal=False)
            output.lerp_(piece_output, (piece_log_sum_exp - log_sum_exp).sigmoid().to(q.dtype)[..., None])
            log_sum_exp = torch.logaddexp(log_sum_exp, piece_log_sum_exp)
        return output

    def _expand_piece(self, cache: MlaCache, pages: Tensor, stop: int) -> tuple[Tensor, Tensor]:
        """Keys and values [tokens, heads, width] of the piece of context that ends at position `stop`."""
        start, page_size = max(0, stop - CONTEXT_PIECE_TOKENS), cache.latents.shape[1] * self._parallel.group.size
        pages = pages[start // page_size : cdiv(stop, page_size)]
        dtype, num_heads = self._expansion.dtype, len(self._query_to_latent)
        cached = self._parallel.gather(torch.cat([part[pages].to(dtype) for part in cache if part is not None], 2))
        cached = cached[start % page_size :][: stop - start]  # [tokens, rank + rope width]
        expanded = torch.mm(cached, self._expansion.T, out=self._plan.expanded[: len(cached)])
        keys, values = expanded.split(self._key_value_widths, 1)
        return keys.unflatten(1, (num_heads, -1)), values.unflatten(1, (num_heads, -1))
