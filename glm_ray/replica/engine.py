"""The step loop of rank 0, without any network: plan a step while the one before it runs."""

from collections.abc import Callable, Iterable
from typing import Protocol

from glm_ray.ipc.admission import Refusal
from glm_ray.ipc.requests import Request, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.power.governor import Governor
from glm_ray.sampling.logits_processors import Adjustment, LogitsProcessors
from glm_ray.scheduler.batch import ModelRunnerOutput, ScheduledBatch
from glm_ray.scheduler.scheduler import Scheduler, no_token_budget
from glm_ray.scheduler.sequence import Sequence

_NOT_FINITE = (
    "The model's logits for this request are not finite (NaN or infinite), so it has no next token. "
    "The checkpoint may be damaged, or a GPU faulty."
)


class Launched(Protocol):
    def drafts(self) -> list[list[int]]:
        """Of each sequence of a steered, speculative step, padded to one length. It waits only for the drafting."""

    def resample(self, adjustments: list[Adjustment]) -> None:
        """Completes a steered step. Call it before `done` and `wait`, and before the next launch."""

    def done(self) -> bool: ...

    def wait(self) -> ModelRunnerOutput: ...


def _drafts(step: SchedulerOutput, launched: Launched) -> list[list[int]]:
    if not step.is_speculative or max(step.query_lens) == 1:
        return [[]] * len(step.slots)
    return [own[: rows - 1] for own, rows in zip(launched.drafts(), step.query_lens, strict=True)]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[SchedulerOutput], Launched],
        governor: Governor | None = None,
        processors: LogitsProcessors | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.refused: list[Refusal] = []  # of requests that it has ended, for the caller to take
        self._launch, self._governor, self._processors = launch, governor, processors
        self._in_flight: tuple[ScheduledBatch, Launched] | None = None
        self._unsteered: tuple[ScheduledBatch, Launched] | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether there will be work soon, even if no message comes."""
        is_pacing = self._governor and self._governor.is_pacing and self.scheduler.live
        return bool(is_pacing or (self._processors and self._processors.is_waiting))

    def add(self, request: Request, *, sends_kv: bool = False, receiving: bool = False) -> Sequence:
        """Raises ValueError for a request that would wait for ever, or run off its page table."""
        sequence = Sequence(request, 1 if sends_kv else request.max_tokens, receiving)
        length, most = len(request.prompt) + sequence.max_tokens, self.scheduler.limits.max_model_len
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        if length > most:
            raise ValueError(f"the request has {length} tokens, and this replica's max_model_len is {most}")
        if request.id in self.scheduler.live:
            raise ValueError(f"request id {request.id} is in use")
        if request.logits_processing:
            if self._processors is None:
                raise ValueError("this engine has no guides, so it can't steer")
            self._processors.add(sequence, request.logits_processing)
        self.scheduler.add(sequence)
        return sequence

    def step(self) -> list[Token] | None:
        """Launch a step if there is one, and return the tokens of those that completed. None: nothing to do now."""
        if self._processors and (tokens := self._steer(self._processors)):
            return tokens
        token_budget = self._governor.permit(self.scheduler) if self._governor else no_token_budget
        plan = self.scheduler.plan(token_budget) if token_budget else None
        if plan is None:
            return self._complete() if self._in_flight else None
        if self._governor:
            self._governor.launched(plan)
        launched = self._launch(plan.step)
        tokens = self._complete()
        if plan.step.processes_logits:  # on the next call, so that these tokens don't wait for it
            self._unsteered = plan, launched
            return tokens
        return tokens + self._let_run(plan, launched)

    def generate(self, requests: Iterable[Request]) -> dict[str, list[Token]]:
        """Run these requests to their end."""
        outputs: dict[str, list[Token]] = {self.add(request).request.id: [] for request in requests}
        while (tokens := self.step()) is not None or self.is_waiting:
            for token in tokens or ():
                outputs[token.request_id].append(token)
        return outputs

    def _steer(self, processors: LogitsProcessors) -> list[Token]:
        tokens = []
        if self._unsteered:
            (plan, launched), self._unsteered = self._unsteered, None
            launched.resample(processors.adjustments(plan.sequences, _drafts(plan.step, launched)))
            self._refuse(processors)  # first: a token that was drawn under a failed grammar must not be kept
            tokens = self._let_run(plan, launched)
        processors.refresh()
        self._refuse(processors)
        return tokens

    def _refuse(self, processors: LogitsProcessors) -> None:
        while processors.failures:
            sequence, cause = processors.failures.pop()
            self.refused.append(
                Refusal(sequence.request.id, 400, f"The grammar for this request's schema failed: {cause}")
            )
            self.scheduler.end(sequence)

    def _let_run(self, plan: ScheduledBatch, launched: Launched) -> list[Token]:
        self._in_flight = plan, launched
        return self._complete() if launched.done() else []

    def _complete(self) -> list[Token]:
        if self._in_flight is None:
            return []
        (plan, launched), self._in_flight = self._in_flight, None
        tokens = self.scheduler.complete(plan, launched.wait())
        while self.scheduler.not_finite:
            sequence = self.scheduler.not_finite.pop()
            self.refused.append(Refusal(sequence.request.id, 500, _NOT_FINITE, "non_finite_logits"))
        if self._governor:
            self._governor.completed()
        return tokens
