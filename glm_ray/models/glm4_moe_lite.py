"""GLM-4.7-Flash: latent attention over the whole context.

Absorbed attention costs twice the arithmetic for each pair of tokens, and expanding costs much for each key. So
single rows and short chunks are absorbed, and long chunks expand their context, one bounded stretch at a time.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.config.model_config import MlaConfig
from glm_ray.kernels.interface import Activations, AttentionMetadata, HostAttentionMetadata, MlaCache, upload
from glm_ray.models.decoder import Decoder
from glm_ray.models.interface import Batch, Parts
from glm_ray.models.layers.attention.mla import MlaAttention, Rope

MIN_EXPANDED_ROWS = 128
STRETCH_TOKENS = 16384


class _Chunk(NamedTuple):
    rows: slice  # no more than a stretch, so that the last stretch holds all their own keys
    length: int
    pages: Tensor


class _Plan:
    def __init__(self, parts: Parts[MlaConfig]) -> None:
        config, loader = parts.config, parts.loader
        width = parts.group.share(config.num_attention_heads).size * (config.qk_head_dim + config.v_head_dim)
        self.expanded = torch.empty((STRETCH_TOKENS, width), dtype=loader.dtype, device=loader.device)
        self.absorbed_rows = 0
        self.chunks: list[_Chunk] = []

    def update(self, host_metadata: HostAttentionMetadata) -> None:
        short = int((host_metadata.query_lens < MIN_EXPANDED_ROWS).sum())
        self.absorbed_rows = first = int(host_metadata.query_lens[:short].sum())
        self.chunks = []
        for index in range(short, len(host_metadata.query_lens)):
            stop, pages = (
                first + int(host_metadata.query_lens[index]),
                upload(host_metadata.pages[index], self.expanded.device),
            )
            for start in range(first, stop, STRETCH_TOKENS):
                end = min(stop, start + STRETCH_TOKENS)
                self.chunks.append(_Chunk(slice(start, end), int(host_metadata.lengths[index]) - (stop - end), pages))
            first = stop


class DenseAttention(MlaAttention):
    def __init__(self, parts: Parts[MlaConfig], prefix: str, layer: int, rope: Rope, plan: _Plan) -> None:
        super().__init__(parts, prefix, layer, rope)
        self._plan = plan

    def __call__(self, plain: Tensor, x: Activations, batch: Batch) -> Tensor:
        q, cache, _ = self._queries(x, batch)
        return self._output(batch.outside_graph(partial(self._attend, cache, batch.metadata), q))

    def _attend(self, cache: MlaCache, metadata: AttentionMetadata, q: Tensor) -> Tensor:
        short = self._plan.absorbed_rows
        outputs = [self._absorbed(q[:short], cache, metadata, None)] if short else []
        outputs += [self._expanded(q[chunk.rows], cache, chunk) for chunk in self._plan.chunks]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _expanded(self, q: Tensor, cache: MlaCache, chunk: _Chunk) -> Tensor:
        if self._config.softmax_gain != 1:
            q.mul_(self._config.softmax_gain)
        out, log_sums = self._ops.dense_attention(q, *self._stretch(cache, chunk.pages, chunk.length), causal=True)
        for stop in range(chunk.length - STRETCH_TOKENS, 0, -STRETCH_TOKENS):
            part, part_log_sums = self._ops.dense_attention(q, *self._stretch(cache, chunk.pages, stop), causal=False)
            out.lerp_(part, (part_log_sums - log_sums).sigmoid().to(q.dtype)[..., None])
            log_sums = torch.logaddexp(log_sums, part_log_sums)
        return out

    def _stretch(self, cache: MlaCache, pages: Tensor, stop: int) -> list[Tensor]:
        """Keys and values [tokens, heads, width] of the stretch that ends at `stop`."""
        first, page_size = max(0, stop - STRETCH_TOKENS), cache.latents.shape[1]
        pages = pages[first // page_size : (stop - 1) // page_size + 1]
        rows = torch.cat([part[pages].to(self._expand.dtype) for part in cache if part is not None], 2).flatten(0, 1)
        rows = rows[first % page_size :][: stop - first]
        expanded = torch.mm(rows, self._expand.T, out=self._plan.expanded[: len(rows)])
        return [x.unflatten(1, (len(self._to_keys), -1)) for x in expanded.split(self._key_value_widths, 1)]


class Glm4MoeLite(Decoder):
    def __init__(self, parts: Parts[MlaConfig]) -> None:
        self._plan, rope = _Plan(parts), Rope(parts)
        super().__init__(parts, lambda prefix, layer: DenseAttention(parts, prefix, layer, rope, self._plan))

    def plan(self, host_metadata: HostAttentionMetadata) -> None:
        self._plan.update(host_metadata)
