"""Keeps each slot's sampling settings and last token on the device, and brings results back to the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from glm_ray.distributed.group import Group
from glm_ray.ipc.requests import Sampling
from glm_ray.kernels.interface import KernelBackend, Sampled, SamplingTable, upload
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.scheduler.batch import ModelRunnerOutput

_COLDEST = 1e-5  # below this a temperature counts as greedy: dividing by it could overflow
_SMALLEST_TOP_P = 1e-30  # still above zero in float32
RESAMPLED_TOKENS_AT_ONCE = 64


class Sampler:
    def __init__(self, ops: KernelBackend, group: Group, num_slots: int, device: torch.device) -> None:
        self._ops, self._group, self._device = ops, group, device
        self.last_token_ids = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self._floats = np.zeros((num_slots, 3), np.float32)
        self._integers = np.zeros((num_slots, 3), np.uint32)
        self._table = SamplingTable(
            torch.zeros((num_slots, 3), dtype=torch.float32, device=device),
            torch.zeros((num_slots, 3), dtype=torch.int32, device=device),
        )

    def start(self, starts: list[tuple[int, Sampling]]) -> None:
        for slot, sampling in starts:
            temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
            self._floats[slot] = temperature, max(sampling.top_p, _SMALLEST_TOP_P), sampling.min_p
            seed_high, seed_low = divmod(sampling.seed % 2**64, 2**32)
            self._integers[slot] = min(sampling.top_k, 2**31 - 1), seed_low, seed_high
        if starts:
            self._table.floats.copy_(upload(self._floats, self._device))
            self._table.integers.copy_(upload(self._integers.view(np.int32), self._device))

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Sampled:
        """Rank 0 alone samples, so ranks can't drift apart. `positions` are those of the new tokens."""
        if self._group.rank == 0:
            sampled = self._ops.sample(logits, slots, positions, self._table)
        else:
            sampled = Sampled(torch.zeros_like(slots), logits.new_zeros(len(slots)))
        self.last_token_ids[slots] = self._group.broadcast(sampled.token_ids)
        return sampled

    def resample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, sampled: Sampled, adjustments: list[Adjustment]
    ) -> None:
        """Draw some of `sampled` again, from changed copies of their logits. The normalisers stay the model's own."""
        for start in range(0, len(adjustments) * (self._group.rank == 0), RESAMPLED_TOKENS_AT_ONCE):
            rows, changed = self._changed(logits, adjustments[start : start + RESAMPLED_TOKENS_AT_ONCE])
            sampled.token_ids[rows] = self._ops.sample(changed, slots[rows], positions[rows], self._table).token_ids
            del changed
        self.last_token_ids[slots] = self._group.broadcast(sampled.token_ids)

    def _changed(self, logits: Tensor, adjustments: list[Adjustment]) -> tuple[Tensor, Tensor]:
        vocab_size, sets = logits.shape[1], []

        def place(tokens: np.ndarray | None) -> int:
            if tokens is None:
                return -1
            sets.append(tokens)
            return len(sets) - 1

        choices = np.array([(each.row, place(each.allowed), place(each.repeated)) for each in adjustments], np.int32)
        penalties = np.array([each.repetition_penalty for each in adjustments], np.float32)
        bits = np.stack(sets) if sets else np.zeros((1, -(-vocab_size // 32)), np.int32)
        operands = [upload(array, self._device) for array in (choices, penalties, bits)]
        changed = self._ops.process_logits(logits, *operands)
        metadata = np.concatenate([each.token_ids + index * vocab_size for index, each in enumerate(adjustments)])
        if len(metadata):
            amounts = np.concatenate([each.amounts for each in adjustments])
            changed.view(-1).index_add_(0, upload(metadata, self._device), upload(amounts, self._device))
        return operands[0][:, 0], changed


class Fetch:
    """Tensors on their way to the host."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self.tensors


class Pending:
    """A launched step's samples. Those of a steered step leave only after `resample`.

    `finish` is the work that needs the final tokens. In a speculative step it returns each sequence's accepted drafts.
    """

    def __init__(
        self,
        logits: Tensor,
        sampled: Sampled,
        top_logprobs: int,
        prompt_scores: Tensor | None,
        redraw: Callable[[list[Adjustment]], None] | None,
        finish: Callable[[], Tensor | None] | None,
        drafts: Fetch | None = None,
    ) -> None:
        self._prompt_scores = None if prompt_scores is None else prompt_scores.to("cpu", non_blocking=True)
        self._drafts = drafts
        if redraw:
            self._unsteered = redraw, logits, sampled, top_logprobs, finish
        else:
            self._fetch(logits, sampled, top_logprobs, finish)

    def drafts(self) -> list[list[int]]:
        return self._drafts.wait()[0].tolist() if self._drafts else []

    @torch.inference_mode()
    def resample(self, adjustments: list[Adjustment]) -> None:
        redraw, logits, sampled, top_logprobs, finish = self._unsteered
        del self._unsteered
        redraw(adjustments)
        self._fetch(logits, sampled, top_logprobs, finish)

    def _fetch(
        self, logits: Tensor, sampled: Sampled, top_logprobs: int, finish: Callable[[], Tensor | None] | None
    ) -> None:
        accepted = finish() if finish else None
        self._accepted = None if accepted is None else accepted.to("cpu", non_blocking=True)
        token_ids, normalisers = (tensor[: len(logits), None] for tensor in sampled)
        results = [token_ids, logits.gather(1, token_ids.long()) - normalisers]
        if top_logprobs:
            top = logits.topk(min(top_logprobs, logits.shape[1]))
            results += [top.indices, top.values - normalisers]
        self._results = Fetch(results)

    def done(self) -> bool:
        return self._results.done()

    def wait(self) -> ModelRunnerOutput:
        token_ids, logprobs, *top = self._results.wait()
        top_logprobs = None
        if top:
            rows = zip(top[0].tolist(), top[1].tolist(), strict=True)
            top_logprobs = [list(zip(ids, values, strict=True)) for ids, values in rows]
        scores = None if self._prompt_scores is None else self._prompt_scores.numpy()
        accepted = None if self._accepted is None else self._accepted.tolist()
        return ModelRunnerOutput(token_ids[:, 0].tolist(), logprobs[:, 0].tolist(), top_logprobs, scores, accepted)
