"""Ranks whose GPU is a stand-in: a step takes a time in proportion to its tokens and to its stage's layers.

The scheduler, the processes and the encrypted links are the real ones.
"""

import os
import time
from typing import NamedTuple

from benchmarks.stand_in import TimedStep
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.replica.rank import Rank

TOKEN_S_VARIABLE = "STAND_IN_TOKEN_S"  # for a token to pass all layers
_TOKEN_BYTES = 6144 * 2 // 8  # a TP8 rank's share of GLM-5.2's activations


class _HandedOver(NamedTuple):
    launched: TimedStep
    num_tokens: int
    keep: None = None

    def own_share(self) -> bytes:
        self.launched.wait()
        return bytes(self.num_tokens * _TOKEN_BYTES)


class StageStandIn(Rank):
    def allocate(self, limits: Limits, weights_id: str) -> RankContact:
        contact, self._free_at_s = super().allocate(limits, weights_id), 0.0
        self._token_s = float(os.environ[TOKEN_S_VARIABLE]) / self._settings.pipeline_parallel_size
        vars(self._worker.stage_runner)["launch"] = self._launch
        return contact

    def _launch(self, step: SchedulerOutput, share: bytearray | None = None) -> TimedStep | _HandedOver:
        self._free_at_s = max(self._free_at_s, time.monotonic()) + self._token_s * step.num_tokens
        launched = TimedStep(step, self._free_at_s)
        return launched if self._worker.stage.is_last else _HandedOver(launched, step.num_tokens)
