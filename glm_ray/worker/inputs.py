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
from glm_ray.kernels.interface import HostAttentionMetadata, upload
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.worker.page_tables import PageTables

Array = TypeVar("Array", np.ndarray, Tensor)

_ALIGNMENT_ELEMENTS = 4  # keeps every input on a 16-byte boundary; Triton would compile again for one that is not


class StepInputs(NamedTuple, Generic[Array]):
    """Of a step whose positions the host knows."""

    # For each token:
    token_ids: Array  # 0 where it is fed back
    is_fed_back: Array  # the token is its slot's last sample, which the host has not seen yet
    positions: Array
    token_slots: Array
    slot_mapping: Array
    # For each sequence:
    slots: Array
    logits_indices: Array  # of its last token
    lengths: Array


_NUM_TOKEN_INPUTS = StepInputs._fields.index("slots")


class SpeculativeInputs(NamedTuple, Generic[Array]):
    """For each sequence of a speculative step. The device works out its tokens and their positions."""

    slots: Array
    num_drafts: Array
    is_fed_back: Array
    token_ids: Array  # its first token, and that token's position. Both are ignored if it is fed back
    positions: Array
    has_next_token: Array  # see `NextTokens`
    next_token_ids: Array


class NextTokens(NamedTuple):
    """For each sequence, the token after the step's last one, which the draft layer needs.

    It is known if the prompt goes on. Otherwise it is the one that the step samples.
    """

    is_known: list[bool]
    token_ids: list[int]

    @classmethod
    def of(cls, step: SchedulerOutput) -> "NextTokens":
        token_ids = [None] * (len(step.slots) - len(step.next_token_ids)) + step.next_token_ids
        return cls([token_id is not None for token_id in token_ids], [token_id or 0 for token_id in token_ids])


class InputBuffers:
    """Each step's inputs overwrite those of the one before."""

    def __init__(self, limits: Limits, cache: KVCacheTensors, page_tables: PageTables, device: torch.device) -> None:
        self._cache, self._page_tables, self._device = cache, page_tables, device
        max_tokens = round_up(limits.max_prefill_tokens + limits.max_num_seqs, _ALIGNMENT_ELEMENTS)
        self._buffer = torch.zeros(len(StepInputs._fields) * max_tokens, dtype=torch.int32, device=device)
        # Views of that buffer, by graph size. They are kept because making them takes the host several microseconds.
        self._decode_graph_inputs: dict[int, StepInputs[Tensor]] = {}
        shape = (len(SpeculativeInputs._fields), round_up(limits.max_num_seqs, _ALIGNMENT_ELEMENTS))
        self._speculative_buffer = torch.zeros(shape, dtype=torch.int32, device=device)

    def prepare(
        self, step: SchedulerOutput, padded_tokens: int, is_decode_graph: bool = False
    ) -> tuple[StepInputs[Tensor], HostAttentionMetadata]:
        """Padding is token 0 at position 0, of the spare slot and page.

        A decode graph holds attention and sampling too, so there each token of padding is a sequence of its own.
        """
        cache, page_size = self._cache, self._page_tables.page_size
        padding_seqs = padded_tokens - len(step.slots) if is_decode_graph else 0
        slots = np.array(step.slots + [cache.spare_slot] * padding_seqs)
        query_lens = np.array(step.query_lens + [1] * padding_seqs)
        lengths = np.array(step.lengths + [1] * padding_seqs)
        query_ends = query_lens.cumsum()
        num_tokens, num_seqs = int(query_ends[-1]), len(slots)
        # A sequence's last token has index `query_end - 1` in the step, and position `length - 1`.
        positions = np.arange(num_tokens) + np.repeat(lengths - query_ends, query_lens)
        token_slots = np.repeat(slots, query_lens)

        matrix = np.zeros((len(StepInputs._fields), round_up(padded_tokens, _ALIGNMENT_ELEMENTS)), np.int32)
        host = StepInputs(*matrix)
        host.token_ids[step.num_fed_back : num_tokens - padding_seqs] = step.token_ids
        host.is_fed_back[: step.num_fed_back] = 1
        host.positions[:num_tokens] = positions
        host.token_slots[:num_tokens] = token_slots
        host.token_slots[num_tokens:] = cache.spare_slot
        host.slot_mapping[:num_tokens] = self._page_tables.slot_mapping_on_host(token_slots, positions)
        host.slot_mapping[num_tokens:] = cache.spare_page * page_size
        host.slots[:num_seqs] = slots
        host.logits_indices[:num_seqs] = query_ends - 1
        host.lengths[:num_seqs] = lengths
        on_device = self._buffer[: matrix.size].view(matrix.shape)
        on_device.copy_(upload(matrix, self._device))
        if is_decode_graph and padded_tokens in self._decode_graph_inputs:
            inputs = self._decode_graph_inputs[padded_tokens]
        else:
            by_token, by_seq = on_device[:_NUM_TOKEN_INPUTS, :padded_tokens], on_device[_NUM_TOKEN_INPUTS:, :num_seqs]
            inputs = StepInputs(*by_token, *by_seq)
            if is_decode_graph:
                self._decode_graph_inputs[padded_tokens] = inputs

        # A capture has no sequences, and gets the page tables' whole width: buffers that a graph keeps are sized by it.
        max_pages = cdiv(int(lengths.max()), page_size) if step.slots else None
        pages = self._page_tables.on_host[slots, :max_pages]
        saves = [(slot, length, cache.first_checkpoint + checkpoint) for slot, length, checkpoint in step.saves]
        return inputs, HostAttentionMetadata(query_lens, lengths, pages, page_size, slots, saves, is_decode_graph)

    def prepare_speculative(self, step: SchedulerOutput) -> None:
        """Fill `speculative_inputs`. A sequence of padding has one token, at position 0 of the spare slot."""
        num_seqs = len(step.slots)
        matrix = np.zeros(self._speculative_buffer.shape, np.int32)
        host = SpeculativeInputs(*matrix)
        host.slots[:num_seqs] = step.slots
        host.slots[num_seqs:] = self._cache.spare_slot
        host.num_drafts[:num_seqs] = np.subtract(step.query_lens, 1)
        host.is_fed_back[: step.num_fed_back] = 1
        host.token_ids[step.num_fed_back : num_seqs] = step.token_ids
        host.positions[:num_seqs] = np.subtract(step.lengths, step.query_lens)
        host.has_next_token[:num_seqs], host.next_token_ids[:num_seqs] = NextTokens.of(step)
        self._speculative_buffer.copy_(upload(matrix, self._device))

    def speculative_inputs(self, padded_seqs: int) -> SpeculativeInputs[Tensor]:
        return SpeculativeInputs(*self._speculative_buffer[:, :padded_seqs])
