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
_FEWEST_BLOCKS = 16
_REPLAY_ROWS = 2048  # a decode replica that gets its prompts from prefill computes chunks only to replay


@dataclass(frozen=True)
class GpuMemory:
    """Measured on a rank that has its weights and its communication buffers."""

    room_bytes: int  # what is left of its budget
    row_bytes: int  # scratch per row of a step
    sequence_bytes: int  # scratch per sequence of a step: its logits


def page_size(settings: Settings) -> int:
    return settings.page_size or (64 if settings.device == "cuda" else 16)


def resolve(
    settings: Settings, role: Role, max_positions: int, page_bytes: int, gpu: GpuMemory | None, state_bytes: int = 0
) -> Limits:
    """`gpu` is None on CPU, where the sizes are small so that two cores stay responsive."""
    tokens_per_page = page_size(settings)
    rows = settings.max_prefill_tokens or (_rows_that_fit(gpu) if gpu else 512)
    if not settings.takes_prompts(role):
        rows = min(rows, _REPLAY_ROWS)
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // settings.tensor_parallel_size
    cpu_budget_bytes = 4 * GIB // settings.tensor_parallel_size

    # Graphs keep their own copy of their scratch. The quarter is for the allocator's gaps.
    graphed_rows = min(rows, MOST_GRAPHED_CHUNK_ROWS) if settings.takes_prompts(role) else 0
    chunk_bytes = (rows + graphed_rows) * gpu.row_bytes * 5 // 4 if gpu else 0
    stream_bytes = (gpu.row_bytes + gpu.sequence_bytes) * (2 if role == "decode" else 1) * 5 // 4 if gpu else 0
    room_bytes = gpu.room_bytes if gpu else host_bytes
    max_num_seqs, num_checkpoints = settings.max_num_seqs or (1024 if gpu else 32), 0
    if state_bytes:
        wanted_pages = -(-max(settings.max_total_tokens or 0, settings.max_model_len or 0) // tokens_per_page)
        free_bytes = gpu.room_bytes - chunk_bytes if gpu else cpu_budget_bytes
        max_num_seqs, num_checkpoints = _blocks(
            settings, role, max_num_seqs, free_bytes, (wanted_pages + 1) * page_bytes, state_bytes + stream_bytes
        )
    scratch_bytes = chunk_bytes + max_num_seqs * stream_bytes
    all_state_bytes = (max_num_seqs + 1 + num_checkpoints) * state_bytes

    fitting_tokens = ((room_bytes - scratch_bytes - all_state_bytes) // page_bytes - 1) * tokens_per_page
    state_keys = [key for key in ("max_num_seqs", "max_state_checkpoints") if state_bytes and getattr(settings, key)]
    if fitting_tokens <= 0:
        state = f" and recurrent state {all_state_bytes / GIB:.1f} GiB" if state_bytes else ""
        raise DeploymentError(
            f"Each shard has {room_bytes / GIB:.1f} GiB beside its weights. A step needs {scratch_bytes / GIB:.1f} GiB"
            f"{state}, so no KV fits. Lower max_prefill_tokens{', max_state_checkpoints' * bool(num_checkpoints)} or "
            "max_num_seqs, or raise tensor_parallel_size or gpu_memory_fraction."
        )
    _check_sizes(settings, fitting_tokens, state_keys)
    if gpu:
        tokens = settings.max_total_tokens or min(fitting_tokens, max_num_seqs * max_positions)
    else:
        affordable = cpu_budget_bytes // page_bytes * tokens_per_page
        tokens = settings.max_total_tokens or max(min(16384, affordable), settings.max_model_len or 0)

    # A pool that was asked for is never exceeded, unless by the rest of the longest request's last page.
    num_pages = max(1, tokens // tokens_per_page, -(-(settings.max_model_len or 0) // tokens_per_page))
    max_model_len = settings.max_model_len or min(max_positions, num_pages * tokens_per_page)
    return Limits(tokens_per_page, num_pages, max_model_len, rows, max_num_seqs, state_bytes > 0, num_checkpoints)


def _blocks(
    settings: Settings, role: Role, most: int, free_bytes: int, pool_bytes: int, block_bytes: int
) -> tuple[int, int]:
    """Slots and checkpoints. On `auto` each has a floor, and they share two fifths of what that and the pool leave.

    The floor doesn't depend on the pool, so the largest pool that an error names does fit.
    """
    floor = max(1, min(_FEWEST_BLOCKS, most, free_bytes // block_bytes // 6))
    saves = settings.prefix_cache and settings.takes_prompts(role)
    slots, checkpoints = settings.max_num_seqs or floor, (settings.max_state_checkpoints or floor) * saves
    extra = max(0, (free_bytes - pool_bytes) // block_bytes - slots - checkpoints - 1) * 2 // 5
    more_checkpoints = saves and not settings.max_state_checkpoints
    # A prefill replica's slots are soon free again, so there checkpoints are worth more.
    more_slots = min(most - slots, extra // (1 if not more_checkpoints else 4 if role == "prefill" else 2))
    return slots + more_slots, min(2 * most, checkpoints + extra - more_slots) if more_checkpoints else checkpoints


def smallest(limits: list[Limits]) -> Limits:
    """What every rank can hold."""
    return Limits(*map(min, zip(*map(msgspec.structs.astuple, limits), strict=True)))


def _rows_that_fit(gpu: GpuMemory) -> int:
    """The largest power of two whose scratch leaves three quarters of the room to the KV pool."""
    rows = _MOST_GPU_ROWS
    while rows > 256 and rows * gpu.row_bytes > gpu.room_bytes // 4:
        rows //= 2
    return rows


def _check_sizes(settings: Settings, fitting_tokens: int, state_keys: list[str]) -> None:
    for key in ("max_total_tokens", "max_model_len"):
        if (wanted := getattr(settings, key) or 0) > fitting_tokens:
            raise DeploymentError(
                f"{key} is {wanted}, but the KV of only {fitting_tokens} tokens fits in memory. "
                f"Set it to {fitting_tokens} or auto{''.join(f', or lower {each}' for each in state_keys)}."
            )
