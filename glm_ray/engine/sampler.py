"""Keeps each slot's sampling settings and last token on the device, and brings results back to the host."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from glm_ray.engine.scheduler import Samples
from glm_ray.kernels.operands import Sampled, SamplingTable, upload
from glm_ray.messages import Sampling
from glm_ray.models.parallel import Group

_COLDEST = 1e-5  # below this a temperature counts as greedy: dividing by it could overflow
_SMALLEST_TOP_P = 1e-30  # still above zero in float32


class Sampler:
    def __init__(self, ops: ModuleType, group: Group, num_slots: int, device: torch.device) -> None:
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


class Pending:
    """A launched step's samples, on their way to the host."""

    def __init__(self, logits: Tensor, sampled: Sampled, top_logprobs: int) -> None:
        token_ids, normalisers = (tensor[: len(logits), None] for tensor in sampled)
        results = [token_ids, logits.gather(1, token_ids.long()) - normalisers]
        if top_logprobs:
            top = logits.topk(min(top_logprobs, logits.shape[1]))
            results += [top.indices, top.values - normalisers]
        self._results = [tensor.to("cpu", non_blocking=True) for tensor in results]
        self._event = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> Samples:
        if self._event is not None:
            self._event.synchronize()
        token_ids, logprobs, *top = self._results
        top_logprobs = None
        if top:
            rows = zip(top[0].tolist(), top[1].tolist(), strict=True)
            top_logprobs = [list(zip(ids, values, strict=True)) for ids, values in rows]
        return Samples(token_ids[:, 0].tolist(), logprobs[:, 0].tolist(), top_logprobs)
