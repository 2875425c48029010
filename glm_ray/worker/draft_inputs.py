"""What the device is told of the sequences whose drafts a step verifies: one matrix, always in the same buffer."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glm_ray.integers import round_up
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kernels.interface import upload
from glm_ray.memory.sizing import max_speculating_seqs
from glm_ray.worker.inputs import ALIGNMENT_ELEMENTS, Array, fill_next_tokens


class DraftRows(NamedTuple, Generic[Array]):
    """For each sequence."""

    slots: Array
    num_drafts: Array
    num_proposed: Array  # the same if the draft layer makes them, and otherwise 0
    is_fed_back: Array
    token_ids: Array  # its first token, or 0 if that is fed back
    positions: Array  # of that token, if the step before accepted none of its drafts
    is_uncertain: Array  # that step had drafts, and the host hasn't seen how many it accepted
    has_next_token: Array  # as in `StepInputs`
    next_token_ids: Array


_NUM_ROWS = len(DraftRows._fields)


class DraftInputs:
    def __init__(self, limits: Limits, spare_slot: int, device: torch.device) -> None:
        self.max_seqs = round_up(max_speculating_seqs(limits.max_num_seqs, 1), ALIGNMENT_ELEMENTS)
        self._spare_slot = spare_slot
        shape = (_NUM_ROWS + 2 * limits.speculative_tokens, self.max_seqs)
        self._buffer = torch.zeros(shape, dtype=torch.int32, device=device)
        self.copied = self._buffer[_NUM_ROWS:].T  # [sequences, tokens], as in `Drafts`

    def fill(self, step: SchedulerOutput, num_seqs: int) -> None:
        """From the step's first sequences. One of padding has one token, at position 0 of the spare slot."""
        matrix, num_fed_back = np.zeros(self._buffer.shape, np.int32), step.num_fed_back
        host = DraftRows(*matrix[:_NUM_ROWS])
        host.slots[:num_seqs] = step.slots[:num_seqs]
        host.slots[num_seqs:] = self._spare_slot
        host.num_drafts[:num_seqs] = host.num_proposed[:num_seqs] = np.subtract(step.query_lens[:num_seqs], 1)
        host.is_fed_back[:num_fed_back] = 1
        host.positions[:num_seqs] = np.subtract(step.lengths, step.query_lens)[:num_seqs]
        if num_seqs > num_fed_back:
            host.token_ids[num_fed_back:num_seqs] = step.token_ids
            fill_next_tokens(step, host.has_next_token[:num_seqs], host.next_token_ids[:num_seqs])
        if step.drafts:
            host.positions[:num_fed_back] -= np.array(step.drafts.in_flight, np.int32)
            host.is_uncertain[:num_fed_back] = np.sign(step.drafts.in_flight)
            for index, copied in enumerate(step.drafts.copied):
                if copied:
                    host.num_proposed[index] = 0
                    matrix[_NUM_ROWS : _NUM_ROWS + len(copied), index] = copied
        self._buffer.copy_(upload(matrix, self._buffer.device))

    def first(self, num_seqs: int) -> DraftRows[Tensor]:
        return DraftRows(*self._buffer[:_NUM_ROWS, :num_seqs])

    def aligned(self, num_seqs: int) -> DraftRows[Tensor]:
        """At least so many, and enough that each row of a matrix as wide starts where a kernel expects it to."""
        return self.first(round_up(num_seqs, ALIGNMENT_ELEMENTS))
