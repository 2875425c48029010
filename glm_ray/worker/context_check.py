"""Holds attention over a divided cache to attention over a whole one, on a replica's real links and kernels.

Every rank makes up the same cache, so each can work out alone what the exchanges should give its own heads.
"""

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.model_config import DsaConfig, MlaConfig
from glm_ray.config.parallel import ParallelLayout
from glm_ray.errors import DeploymentError
from glm_ray.kernels import reference
from glm_ray.kernels.interface import AttentionMetadata, HostAttentionMetadata, MlaCache, Selection
from glm_ray.models.interface import RankContext
from glm_ray.models.layers.attention.context_parallel import ContextParallel

_CHUNK_TOKENS = 131  # enough to follow a plan, and with a remainder that goes by position
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}  # relative, for one head of one token


def check_divided_attention(context: RankContext[MlaConfig], page_size: int) -> None:
    """The step has a sequence of one token, of which most ranks hold nothing, and a chunk that selects."""
    config, group = context.config, context.context_group
    length = _CHUNK_TOKENS + (config.index_topk if isinstance(config, DsaConfig) else page_size)
    layout = ParallelLayout(context.group.size, group.size)
    host_metadata, metadata = _step(layout, length, page_size, context.device)
    num_pages, num_tokens = host_metadata.pages.size, len(metadata.positions)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = context.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(context.device).to(dtype)

    rank, rope_width = config.kv_lora_rank, config.qk_rope_head_dim
    whole = MlaCache(normal(num_pages, page_size, rank, dtype=context.kv_dtype), None)
    own = MlaCache(whole.latents[:, group.rank :: group.size].contiguous(), None)
    if rope_width:
        rope_keys = normal(num_pages, page_size, rope_width)
        whole = whole._replace(rope_keys=rope_keys)
        own = own._replace(rope_keys=rope_keys[:, group.rank :: group.size].contiguous())
    selection = None
    if isinstance(config, DsaConfig):
        count, pool = config.index_topk // config.pool_tokens, config.pool_tokens
        selection = Selection(metadata.positions.new_empty((num_tokens, count)), pool)
        reference.select_best(normal(num_tokens, length // pool), metadata, selection, 0, page_size)

    parallel = ContextParallel(context, gathered_tokens=(num_pages // 4 + 1) * page_size if selection else 0)
    if selection:
        parallel.plan_by_token(host_metadata, first_sequence=1)
    generator.manual_seed(1 + context.group.rank)
    heads, scale = context.group.share(config.num_attention_heads).size, 2 * rank**-0.5
    q = normal(num_tokens, heads, rank + rope_width).transpose(0, 1)
    actual = parallel.attend(q, own, metadata, selection, scale).float()
    expected = reference.mla_attention(q, whole, metadata, selection, scale).float()
    error = float(((actual - expected).norm(dim=2) / expected.norm(dim=2)).max())
    if not torch.equal(parallel.gather(own.latents.to(q.dtype)), whole.latents.to(q.dtype).flatten(0, 1)):
        raise _mismatch(context, "gathered other latents than the ranks had sent")
    if not error < _TOLERANCE[context.dtype]:
        raise _mismatch(context, f"got attention that is {error:.1%} off the undivided result")


def _step(
    layout: ParallelLayout, length: int, page_size: int, device: torch.device
) -> tuple[HostAttentionMetadata, AttentionMetadata]:
    query_lens, lengths, slots = np.array([1, _CHUNK_TOKENS]), np.array([1, length]), np.arange(2)
    tables = np.arange(2 * (length // page_size + 1), dtype=np.int32)[::-1].reshape(2, -1).copy()
    positions, token_slots = np.append(0, np.arange(length - _CHUNK_TOKENS, length)), np.repeat(slots, query_lens)
    slot_mapping = layout.slot_mapping(tables, token_slots, positions, page_size)
    arrays = (positions, token_slots, slot_mapping, tables)
    metadata = AttentionMetadata(*(torch.tensor(array, dtype=torch.int32, device=device) for array in arrays))
    return HostAttentionMetadata(query_lens, lengths, tables, page_size, slots), metadata


def _mismatch(context: RankContext[MlaConfig], what: str) -> DeploymentError:
    return DeploymentError(
        f"In the preflight of context_parallel_size: {context.context_group.size}, rank {context.group.rank} {what}. "
        "The links between the GPUs may be faulty. To serve without dividing the cache, set context_parallel_size: 1."
    )
