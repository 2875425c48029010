"""A launched step's results, on their way from the device to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from glm_ray.kernels.interface import Sampled
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.scheduler.batch import ModelRunnerOutput


class HostCopy:
    """Copies that are queued behind the device's work, and that nothing waits for until `wait`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self.tensors


class DeviceOutput(NamedTuple):
    logits: Tensor  # [samples, vocabulary]
    sampled: Sampled  # may go on with a graph's padding
    # The work that needs the final tokens. In a verify step it returns each sequence's count of accepted drafts.
    finish: Callable[[], Tensor | None]


class PendingOutput:
    """If the step has logits processors, `resample` is given, and no sample leaves the device until it has run."""

    def __init__(
        self,
        output: DeviceOutput,
        top_logprobs: int,
        resample: Callable[[list[Adjustment]], None] | None,
        prompt_scores: Tensor | None = None,
        drafts: HostCopy | None = None,
    ) -> None:
        self._top_logprobs, self._drafts = top_logprobs, drafts
        # This copy and that of the accepted counts need no event, since the samples' is recorded after them.
        self._prompt_scores = None if prompt_scores is None else prompt_scores.to("cpu", non_blocking=True)
        if resample:
            self._awaiting_processors = output, resample
        else:
            self._finish_and_copy(output)

    def drafts(self) -> list[list[int]]:
        return self._drafts.wait()[0].tolist() if self._drafts else []

    @torch.inference_mode()
    def resample(self, adjustments: list[Adjustment]) -> None:
        output, resample = self._awaiting_processors
        del self._awaiting_processors  # the logits must be freed before the next step takes its scratch
        resample(adjustments)
        self._finish_and_copy(output)

    def done(self) -> bool:
        return self._samples.done()

    def wait(self) -> ModelRunnerOutput:
        token_ids, logprobs, *top = self._samples.wait()
        top_logprobs = None
        if top:
            top_ids, top_values = top[0].tolist(), top[1].tolist()
            top_logprobs = [list(zip(*sample, strict=True)) for sample in zip(top_ids, top_values, strict=True)]
        scores = None if self._prompt_scores is None else self._prompt_scores.numpy()
        accepted = None if self._accepted is None else self._accepted.tolist()
        return ModelRunnerOutput(token_ids[:, 0].tolist(), logprobs[:, 0].tolist(), top_logprobs, scores, accepted)

    def _finish_and_copy(self, output: DeviceOutput) -> None:
        logits, sampled, finish = output
        accepted = finish()
        self._accepted = None if accepted is None else accepted.to("cpu", non_blocking=True)
        token_ids, normalisers = (tensor[: len(logits), None] for tensor in sampled)
        results = [token_ids, logits.gather(1, token_ids) - normalisers]
        if self._top_logprobs:
            top = logits.topk(min(self._top_logprobs, logits.shape[1]))
            results += [top.indices, top.values - normalisers]
        self._samples = HostCopy(results)
