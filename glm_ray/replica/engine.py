"""The step loop of rank 0 in a replica of one stage, without any network. No torch.

It plans a step while the one before it runs, unless that one is long: what arrives meanwhile then joins the next.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from glm_ray.errors import RequestError
from glm_ray.ipc.requests import Request, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.power.governor import Governor
from glm_ray.replica.base_engine import PAUSE_S, BaseEngine, Launched
from glm_ray.replica.host_copies import Copier
from glm_ray.sampling.logits_processors import LogitsProcessors, processed_indices
from glm_ray.scheduler.batch import ScheduledBatch
from glm_ray.scheduler.scheduler import Scheduler


class _RunningStep(NamedTuple):
    batch: ScheduledBatch
    launched: Launched
    is_long: bool


class Engine(BaseEngine):
    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[SchedulerOutput], Launched],
        governor: Governor | None = None,
        processors: LogitsProcessors | None = None,
        copier: Copier | None = None,
    ) -> None:
        super().__init__(scheduler, governor, processors, copier)
        self._launch = launch
        self._in_flight: _RunningStep | None = None
        self._awaiting_resample: _RunningStep | None = None
        self._planned: ScheduledBatch | None = None  # a long step, which waits for the one in flight
        self._alone_since_s: float | None = None  # when the latest step was launched, if no other was in flight

    def step(self) -> list[Token] | None:
        if batch := self._planned:
            self._planned = None
            return self._start(batch, is_long=True)
        if tokens := self._process_logits():
            return tokens
        if self._in_flight and self._in_flight.is_long:
            return self._complete()
        batch = self._plan()
        if batch is None:
            return self._complete() if self._in_flight else None
        is_long = self.scheduler.target is not None and self.scheduler.target.is_long(batch.step)
        if is_long and self._in_flight:  # whose tokens must not wait while so many kernels are launched
            self._planned = batch
            return self._complete()
        return self._start(batch, is_long)

    def generate(self, requests: Iterable[Request]) -> dict[str, list[Token]]:
        """Runs these requests to their end, and returns the tokens of each.

        If one of them can't be added, it raises ValueError and adds none. If one is refused on the way, because of its
        grammar or its logits, it ends the others and raises RequestError. Either way the engine can be used again.
        """
        requests = list(requests)
        for request_id, count in Counter(request.id for request in requests).items():
            if count > 1:
                raise ValueError(f"request id {request_id} is given {count} times")
        for request in requests:
            self.check(request)
        outputs: dict[str, list[Token]] = {self.add(request).request.id: [] for request in requests}
        num_refused_before = len(self.refused)
        while (tokens := self.step()) is not None or self.is_waiting:
            if tokens is None:
                time.sleep(PAUSE_S)
            for token in tokens or ():
                outputs[token.request_id].append(token)
            if len(self.refused) > num_refused_before:
                for request_id in outputs:
                    self.abort(request_id)
        if refusals := self.refused[num_refused_before:]:
            del self.refused[num_refused_before:]
            first = refusals[0]
            raise RequestError(f"Request {first.request_id}: {first.reason}", first.status, cause=first.cause)
        return outputs

    def _start(self, batch: ScheduledBatch, is_long: bool) -> list[Token]:
        """No step completes before the launch, which may tell other replicas of all that the caller has seen end."""
        if self._governor:
            self._governor.launched(batch)
        target = self.scheduler.target
        self._alone_since_s = target.clock() if target and not self._in_flight else None
        running = _RunningStep(batch, self._launch(batch.step), is_long)
        tokens = self._complete()
        if batch.step.processes_logits:
            # That is left to the next call, so that the tokens of the step before don't wait for it.
            self._awaiting_resample = running
            return tokens
        return tokens + self._leave_running(running)

    def _process_logits(self) -> list[Token]:
        """Finishes the step that waits for its adjustments, and gets the grammars ready for the next one."""
        tokens = []
        if running := self._awaiting_resample:
            self._awaiting_resample = None
            self._resample(running.batch, running.launched, processed_indices(running.batch.sequences))
            tokens = self._leave_running(running)
        self._refresh_grammars()
        return tokens

    def _leave_running(self, running: _RunningStep) -> list[Token]:
        """Returns the step's tokens only if it is done already, as on CPU. Otherwise the next step is planned first."""
        self._in_flight = running
        return self._complete() if running.launched.done() else []

    def _complete(self) -> list[Token]:
        """Waits for the step in flight, if there is one."""
        if self._in_flight is None:
            return []
        running, self._in_flight = self._in_flight, None
        output = self._wait(running.launched)
        if (target := self.scheduler.target) and self._alone_since_s is not None:
            target.learn(running.batch.step, target.clock() - self._alone_since_s)
        return self._take_output(running.batch, output)
