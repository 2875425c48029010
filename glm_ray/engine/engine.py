"""The step loop of rank 0, without any network: plan a step while the one before it runs."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from glm_ray.engine.governor import Governor
from glm_ray.engine.scheduler import Plan, Samples, Scheduler, any_rows
from glm_ray.engine.sequence import Sequence
from glm_ray.messages import Request, Step, Token


class Launched(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> Samples: ...


class Engine:
    def __init__(
        self, scheduler: Scheduler, launch: Callable[[Step], Launched], governor: Governor | None = None
    ) -> None:
        self.scheduler = scheduler
        self._launch, self._governor = launch, governor
        self._in_flight: deque[tuple[Plan, Launched]] = deque()

    def add(self, request: Request, *, hands_over: bool = False, receiving: bool = False) -> Sequence:
        """Raises ValueError for a request that would wait for ever, or run off its page table."""
        sequence = Sequence(request, 1 if hands_over else request.max_tokens, receiving)
        length, most = len(request.prompt) + sequence.max_tokens, self.scheduler.limits.max_model_len
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if length > most:
            raise ValueError(f"the request has {length} tokens, and this replica's max_model_len is {most}")
        if request.id in self.scheduler.live:
            raise ValueError(f"request id {request.id} is in use")
        self.scheduler.add(sequence)
        return sequence

    def step(self) -> list[Token] | None:
        """Launch a step if there is one, and return the tokens of those that completed. None: nothing to do now."""
        row_limit = self._governor.permit(self.scheduler) if self._governor else any_rows
        plan = self.scheduler.plan(row_limit) if row_limit else None
        if plan:
            if self._governor:
                self._governor.launched(plan)
            self._in_flight.append((plan, self._launch(plan.step)))
        elif not self._in_flight:
            return None
        tokens = []
        while self._in_flight and (self._in_flight[0][0] is not plan or self._in_flight[0][1].done()):
            completed, launched = self._in_flight.popleft()
            tokens += self.scheduler.complete(completed, launched.wait())
            if self._governor:
                self._governor.completed()
        return tokens

    def generate(self, requests: Iterable[Request]) -> dict[str, list[Token]]:
        """Run these requests to their end."""
        outputs: dict[str, list[Token]] = {self.add(request).request.id: [] for request in requests}
        while (tokens := self.step()) is not None:
            for token in tokens:
                outputs[token.request_id].append(token)
        return outputs
