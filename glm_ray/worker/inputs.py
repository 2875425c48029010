"""Turns a `SchedulerOutput` into tensors on the device.

A step's inputs are the rows of one int32 matrix, so that they cost one copy to the device. They always go to the same
buffer, because CUDA graphs read them at the addresses that they had in the capture.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from glm_ray.integers import cdiv, round_up
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import HostAttentionMetadata, upload_into
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.memory.sizing import MAX_VERIFIED_TOKENS
from glm_ray.worker.page_tables import PageTables

Array = TypeVar("Array", np.ndarray, Tensor)

ALIGNMENT_ELEMENTS = 4  # keeps every input on a 16-byte boundary; Triton would compile again for one that is not


class StepInputs(NamedTuple, Generic[Array]):
    """Of a step whose positions the host knows."""

    # For each token:
    token_ids: Array  # 0 where it is fed back
    is_fed_back: Array  # the token is its slot's last sample, which the host has not seen yet
    positions: Array
    token_slots: Array
    slot_mapping: Array
    # For each sample. A sequence has one, or in a verify step `tokens_per_seq`, which for a chunk are all the same.
    slots: Array
    logits_indices: Array  # of the token that it follows
    lengths: Array  # up to and with that token
    has_next_token: Array  # the prompt goes on, and the draft layer is to take its next token in place of the sample
    next_token_ids: Array


_NUM_TOKEN_INPUTS = StepInputs._fields.index("slots")


def fill_next_tokens(step: SchedulerOutput, has_next_token: np.ndarray, next_token_ids: np.ndarray) -> None:
    """Both have an entry for each of the step's sequences, and are all zero so far."""
    for index, token_id in enumerate(step.next_token_ids, step.num_fed_back):
        if token_id is not None:
            has_next_token[index], next_token_ids[index] = 1, token_id


def _sequences_of(step: SchedulerOutput, spare_slot: int) -> tuple[list[int], list[int], list[int]]:
    """Slots, query lengths and lengths, as `HostAttentionMetadata` has them: a verified token counts as a sequence."""
    if not step.drafts:
        return step.slots, step.query_lens, step.lengths
    slots, lengths, num_fed_back, tokens_per_seq = [], [], step.num_fed_back, step.tokens_per_seq
    for slot, query_len, length in zip(step.slots[:num_fed_back], step.query_lens, step.lengths, strict=False):
        padding = tokens_per_seq - query_len
        slots += [slot] * query_len + [spare_slot] * padding
        lengths += [*range(length - query_len + 1, length + 1)] + [1] * padding
    query_lens = [1] * len(slots) + step.query_lens[num_fed_back:]
    return slots + step.slots[num_fed_back:], query_lens, lengths + step.lengths[num_fed_back:]


class InputBuffers:
    """Each step's inputs overwrite those of the one before."""

    def __init__(self, limits: Limits, cache: KVCacheTensors, page_tables: PageTables, device: torch.device) -> None:
        self._cache, self._page_tables = cache, page_tables
        max_verified_tokens = MAX_VERIFIED_TOKENS if limits.speculative_tokens else 0
        max_samples = max(limits.max_num_seqs, max_verified_tokens)
        max_tokens = round_up(limits.max_prefill_tokens + max_samples, ALIGNMENT_ELEMENTS)
        self._buffer = torch.zeros(len(StepInputs._fields) * max_tokens, dtype=torch.int32, device=device)
        # Views of that buffer, by graph size. They are kept because making them takes the host several microseconds.
        self._decode_graph_inputs: dict[int, StepInputs[Tensor]] = {}

    def prepare(
        self, step: SchedulerOutput, padded_tokens: int, is_decode_graph: bool = False
    ) -> tuple[StepInputs[Tensor], HostAttentionMetadata]:
        """Padding is token 0 at position 0, of the spare slot and page.

        A decode graph holds attention and sampling too, so there each token of padding is a sequence of its own.
        """
        cache, page_size = self._cache, self._page_tables.page_size
        padding_seqs = padded_tokens - len(step.slots) if is_decode_graph else 0
        fed_back_tokens = step.num_fed_back * (tokens_per_seq := step.tokens_per_seq)
        live_slots, live_query_lens, live_lengths = _sequences_of(step, cache.spare_slot)
        slots = np.array(live_slots + [cache.spare_slot] * padding_seqs)
        query_lens = np.array(live_query_lens + [1] * padding_seqs)
        lengths = np.array(live_lengths + [1] * padding_seqs)
        query_ends = query_lens.cumsum()
        num_tokens, num_samples = int(query_ends[-1]), len(step.slots) * tokens_per_seq + padding_seqs
        # A sequence's last token has index `query_end - 1` in the step, and position `length - 1`.
        positions = np.arange(num_tokens) + np.repeat(lengths - query_ends, query_lens)
        token_slots = np.repeat(slots, query_lens)

        width = round_up(max(padded_tokens, num_samples), ALIGNMENT_ELEMENTS)
        matrix = np.zeros((len(StepInputs._fields), width), np.int32)
        host = StepInputs(*matrix)
        host.token_ids[fed_back_tokens : num_tokens - padding_seqs] = step.token_ids
        host.is_fed_back[:fed_back_tokens] = 1
        host.positions[:num_tokens] = positions
        host.token_slots[:num_tokens] = token_slots
        host.token_slots[num_tokens:] = cache.spare_slot
        host.slot_mapping[:num_tokens] = self._page_tables.slot_mapping_on_host(token_slots, positions)
        host.slot_mapping[num_tokens:] = cache.spare_page * page_size
        sampled: slice | np.ndarray = slice(None)  # each sample's sequence
        if step.drafts:
            sampled = np.r_[:fed_back_tokens, np.arange(fed_back_tokens, len(slots)).repeat(tokens_per_seq)]
        host.slots[:num_samples] = slots[sampled]
        host.logits_indices[:num_samples] = query_ends[sampled] - 1
        host.lengths[:num_samples] = lengths[sampled]
        fill_next_tokens(step, host.has_next_token[::tokens_per_seq], host.next_token_ids[::tokens_per_seq])
        on_device = self._buffer[: matrix.size].view(matrix.shape)
        upload_into(matrix, on_device)
        if is_decode_graph and padded_tokens in self._decode_graph_inputs:
            inputs = self._decode_graph_inputs[padded_tokens]
        else:
            by_token = on_device[:_NUM_TOKEN_INPUTS, :padded_tokens]
            inputs = StepInputs(*by_token, *on_device[_NUM_TOKEN_INPUTS:, :num_samples])
            if is_decode_graph:
                self._decode_graph_inputs[padded_tokens] = inputs

        # A capture has no sequences, and gets the page tables' whole width: buffers that a graph keeps are sized by it.
        max_pages = cdiv(int(lengths.max()), page_size) if step.slots else None
        pages = self._page_tables.on_host[slots, :max_pages]
        saves = [(slot, length, cache.first_checkpoint + checkpoint) for slot, length, checkpoint in step.saves]
        verified_tokens = fed_back_tokens if step.drafts else 0
        return inputs, HostAttentionMetadata(
            query_lens, lengths, pages, page_size, slots, saves, is_decode_graph, True, verified_tokens, tokens_per_seq
        )
