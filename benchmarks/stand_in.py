"""The real application, on a stand-in for a GPU that is about as fast as an H200 with `glm-4.6-rank`."""

import time
from typing import Any

from ray import serve

from glm_ray.app import build_with
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.replica.rank import Rank
from glm_ray.sampling.logits_processors import Adjustment
from glm_ray.scheduler.batch import ModelRunnerOutput

_STEP_S, _TOKEN_S = 1.3e-3, 7e-6


class TimedStep:
    def __init__(self, step: SchedulerOutput, ends_at_s: float) -> None:
        self._step, self._ends_at_s = step, ends_at_s

    def drafts(self) -> list[list[int]]:
        return []

    def resample(self, adjustments: list[Adjustment]) -> None:
        pass

    def done(self) -> bool:
        return time.monotonic() >= self._ends_at_s

    def wait(self) -> ModelRunnerOutput:
        time.sleep(max(0.0, self._ends_at_s - time.monotonic()))
        return ModelRunnerOutput(
            [1000 + length for length in self._step.lengths], [0.0] * len(self._step.lengths), None
        )


class StandInRank(Rank):
    def allocate(self, limits: Limits, weights_id: str) -> RankContact:
        contact, self._free_at_s = super().allocate(limits, weights_id), 0.0
        vars(self._worker.runner)["launch"] = self._launch
        return contact

    def _launch(self, step: SchedulerOutput) -> TimedStep:
        self._free_at_s = max(self._free_at_s, time.monotonic()) + _STEP_S + _TOKEN_S * sum(step.query_lens)
        return TimedStep(step, self._free_at_s)


def build(args: dict[str, Any]) -> serve.Application:
    return build_with(args, StandInRank)
