"""Resolves the `auto` sizes of one rank from its memory. No torch."""

import os
from dataclasses import dataclass

import msgspec

from glm_ray.errors import DeploymentError
from glm_ray.messages import Limits
from glm_ray.settings import Role, Settings

GIB = 2**30
MOST_GRAPHED_CHUNK_ROWS = 2048  # longer chunks keep the card busy while their kernels are launched
_MOST_GPU_ROWS = 16384
_REPLAY_ROWS = 2048  # a decode replica that gets its prompts from prefill computes chunks only to replay


@dataclass(frozen=True)
class GpuMemory:
    """Measured on a rank that has its weights and its communication buffers."""

    room_bytes: int  # what is left of its budget
    row_bytes: int  # scratch per row of a step
    sequence_bytes: int  # scratch per sequence of a step: its logits


def page_size(settings: Settings) -> int:
    return settings.page_size or (64 if settings.device == "cuda" else 16)


def resolve(settings: Settings, role: Role, max_positions: int, page_bytes: int, gpu: GpuMemory | None) -> Limits:
    """`gpu` is None on CPU, where the sizes are small so that two cores stay responsive."""
    tokens_per_page = page_size(settings)
    max_num_seqs = settings.max_num_seqs or (1024 if gpu else 32)
    rows = settings.max_prefill_tokens or (_rows_that_fit(gpu) if gpu else 512)
    if not settings.takes_prompts(role):
        rows = min(rows, _REPLAY_ROWS)

    if gpu:
        # Graphs keep their own copy of their scratch. The quarter is for the allocator's gaps.
        batch_bytes = max_num_seqs * (gpu.row_bytes + gpu.sequence_bytes) * (2 if role == "decode" else 1)
        graphed_rows = min(rows, MOST_GRAPHED_CHUNK_ROWS) if settings.takes_prompts(role) else 0
        scratch_bytes = ((rows + graphed_rows) * gpu.row_bytes + batch_bytes) * 5 // 4
        fitting_tokens = ((gpu.room_bytes - scratch_bytes) // page_bytes - 1) * tokens_per_page
        if fitting_tokens <= 0:
            raise DeploymentError(
                f"The weights leave {gpu.room_bytes / GIB:.1f} GiB of each shard's budget, and a step needs "
                f"{scratch_bytes / GIB:.1f} GiB, so no KV fits. Lower max_prefill_tokens or max_num_seqs, "
                "or raise tensor_parallel_size or gpu_memory_fraction."
            )
        _check_sizes(settings, fitting_tokens)
        tokens = settings.max_total_tokens or min(fitting_tokens, max_num_seqs * max_positions)
    else:
        affordable = 4 * GIB // settings.tensor_parallel_size // page_bytes * tokens_per_page
        tokens = settings.max_total_tokens or max(min(16384, affordable), settings.max_model_len or 0)
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        _check_sizes(settings, host_bytes // settings.tensor_parallel_size // page_bytes * tokens_per_page)

    # A pool that was asked for is never exceeded, unless by the rest of the longest request's last page.
    num_pages = max(1, tokens // tokens_per_page, -(-(settings.max_model_len or 0) // tokens_per_page))
    max_model_len = settings.max_model_len or min(max_positions, num_pages * tokens_per_page)
    return Limits(tokens_per_page, num_pages, max_model_len, rows, max_num_seqs)


def smallest(limits: list[Limits]) -> Limits:
    """What every rank can hold."""
    return Limits(*map(min, zip(*map(msgspec.structs.astuple, limits), strict=True)))


def _rows_that_fit(gpu: GpuMemory) -> int:
    """The largest power of two whose scratch leaves three quarters of the room to the KV pool."""
    rows = _MOST_GPU_ROWS
    while rows > 256 and rows * gpu.row_bytes > gpu.room_bytes // 4:
        rows //= 2
    return rows


def _check_sizes(settings: Settings, fitting_tokens: int) -> None:
    for key in ("max_total_tokens", "max_model_len"):
        if (wanted := getattr(settings, key) or 0) > fitting_tokens:
            raise DeploymentError(
                f"{key} is {wanted}, but the KV of only {fitting_tokens} tokens fits in memory. "
                f"Set it to {fitting_tokens} or auto."
            )
