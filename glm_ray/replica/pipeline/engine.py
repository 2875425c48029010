"""Rank 0's step loop in a replica of several stages. It keeps a step in flight for each."""

from collections import deque
from typing import NamedTuple

from glm_ray.ipc.requests import Token
from glm_ray.power.governor import Governor
from glm_ray.replica.base_engine import BaseEngine
from glm_ray.replica.host_copies import Copier
from glm_ray.replica.pipeline.stages import Stages
from glm_ray.sampling.logits_processors import LogitsProcessors, processed_indices
from glm_ray.scheduler.batch import ScheduledBatch
from glm_ray.scheduler.scheduler import Scheduler


class _Entered(NamedTuple):
    batch: ScheduledBatch
    processed: list[int]  # which of its sequences have their logits processed. Their later chunks may change that


class PipelinedEngine(BaseEngine):
    def __init__(
        self,
        scheduler: Scheduler,
        stages: Stages,
        governor: Governor | None = None,
        processors: LogitsProcessors | None = None,
        copier: Copier | None = None,
    ) -> None:
        super().__init__(scheduler, governor, processors, copier)
        self._stages = stages
        self._entered: deque[_Entered] = deque()

    def step(self) -> list[Token] | None:
        """The first stage gets its next step before the last does, since rank 0 then waits for its own.

        None also stands for waiting for an earlier stage, whose activations come as a message.
        """
        self._refresh_grammars()
        if self._has_room() and (batch := self._plan()):
            if self._governor:
                self._governor.launched(batch)
            self._entered.append(_Entered(batch, processed_indices(batch.sequences)))
            self._stages.enter(batch.step)
            return []
        if self._stages.has_arrived:
            return self._run_last_stage(*self._entered.popleft())
        drafter = self.scheduler.drafter
        return [] if drafter and drafter.index_a_slice() else None

    def _has_room(self) -> bool:
        """One step more keeps the stages busy while activations cross a link. But a stream would wait behind it."""
        has_streams = any(entered.batch.step.num_fed_back for entered in self._entered)
        return len(self._entered) < self._stages.count + (not has_streams)

    def _run_last_stage(self, batch: ScheduledBatch, processed: list[int]) -> list[Token]:
        target = self.scheduler.target
        started_s = target.clock() if target else 0.0
        launched = self._stages.launch()
        if batch.step.processes_logits:
            self._resample(batch, launched, processed)
        output = self._wait(launched)
        if target:  # the stages are alike, and a stream's token has to pass them all
            target.learn(batch.step, (target.clock() - started_s) * self._stages.count)
        return self._take_output(batch, output)
