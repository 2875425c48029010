"""The step loop of rank 0, without any network. No torch.

It plans a step while the one before it runs, unless that one is long: what arrives meanwhile then joins the next.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Refusal
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.requests import Request, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.power.governor import Governor
from glm_ray.replica.host_copies import Copier
from glm_ray.sampling.logits_processors import Adjustment, LogitsProcessors
from glm_ray.scheduler.batch import ModelRunnerOutput, ScheduledBatch
from glm_ray.scheduler.budget import no_token_budget
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Sequence, Status

PAUSE_S = 0.001  # between two calls of `Engine.step`, while it `is_waiting`
_NOT_FINITE = (
    "The model's logits for this request are not finite (NaN or infinite), so it has no next token. "
    "The checkpoint may be damaged, or a GPU faulty."
)


class Launched(Protocol):
    """A step that the model runner has started, and that may still be running on the device."""

    def drafts(self) -> list[list[int]]:
        """The drafts of each sequence that feeds back, padded to one length, in a step that processes logits.

        It waits only for the drafting, and not for the verification.
        """

    def resample(self, adjustments: list[Adjustment]) -> None:
        """Finishes a step that processes logits. Call it before `done` and `wait`, and before the next launch."""

    def done(self) -> bool: ...

    def wait(self) -> ModelRunnerOutput: ...


class _RunningStep(NamedTuple):
    batch: ScheduledBatch
    launched: Launched
    is_long: bool

    def drafts(self) -> list[list[int]]:
        """Each sequence's drafts, without padding."""
        step = self.batch.step
        if not step.drafts:
            return [[]] * len(step.slots)
        padded, query_lens = self.launched.drafts(), step.query_lens[: step.num_fed_back]
        drafts = [tokens[: query_len - 1] for tokens, query_len in zip(padded, query_lens, strict=True)]
        return drafts + [[]] * (len(step.slots) - len(drafts))


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[SchedulerOutput], Launched],
        governor: Governor | None = None,
        processors: LogitsProcessors | None = None,
        copier: Copier | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.refused: list[Refusal] = []  # requests that it had to end, for the caller to take
        self.wanted_pixels: list[WantPixels] = scheduler.images.wanted_pixels if scheduler.images else []  # likewise
        self._launch, self._governor, self._processors, self._copier = launch, governor, processors, copier
        self._in_flight: _RunningStep | None = None
        self._awaiting_resample: _RunningStep | None = None
        self._planned: ScheduledBatch | None = None  # a long step, which waits for the one in flight
        self._alone_since_s: float | None = None  # when the latest step was launched, if no other was in flight

    @property
    def is_waiting(self) -> bool:
        """Whether there will be work soon, even if no request comes: it waits for watts, a copy or a grammar."""
        if self.scheduler.kv_cache.host.is_copying:
            return True
        if self._governor and self._governor.is_pacing and self.scheduler.live:
            return True
        return self._processors is not None and self._processors.is_waiting

    def check(self, request: Request, *, sends_kv: bool = False, receiving: bool = False) -> None:
        """Raises the ValueError that `add` would: for a request that would wait for ever, or outgrow its page table."""
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one output token")
        length = len(request.prompt) + _tokens_to_sample(request, sends_kv)
        max_model_len = self.scheduler.limits.max_model_len
        if length > max_model_len:
            raise ValueError(f"the request has {length} tokens, and this replica's max_model_len is {max_model_len}")
        if request.id in self.scheduler.live:
            raise ValueError(f"request id {request.id} is in use")
        if request.images and not receiving:
            self._check_images(request)
        if request.logits_processing:
            if self._processors is None:
                raise ValueError("the request needs logits processors, and this engine has none")
            self._processors.check(request.logits_processing)

    def add(self, request: Request, *, sends_kv: bool = False, receiving: bool = False) -> Sequence:
        """With `sends_kv` it stops after the first token. With `receiving` the prompt's KV comes from elsewhere."""
        self.check(request, sends_kv=sends_kv, receiving=receiving)
        status = Status.WAITING_TO_RECEIVE if receiving else Status.WAITING
        sequence = Sequence(request, _tokens_to_sample(request, sends_kv), status)
        if self._processors and request.logits_processing:
            self._processors.add(sequence, request.logits_processing)
        self.scheduler.add(sequence)
        return sequence

    def abort(self, request_id: str) -> None:
        """Ends a request, unless it has ended already. No more of its tokens come.

        Its memory and its id are free once the steps in flight are complete, which takes further calls of `step`.
        """
        if sequence := self.scheduler.live.get(request_id):
            self.scheduler.end(sequence)

    def supply(self, pixels: Pixels) -> None:
        """Answers one of `wanted_pixels`. Its request may have ended meanwhile."""
        if self.scheduler.images and (sequence := self.scheduler.live.get(pixels.request_id)):
            self.scheduler.images.supply(sequence, pixels)

    def step(self) -> list[Token] | None:
        """Launches a step if it can, and returns the tokens of those that completed. None: nothing to do for now."""
        if batch := self._planned:
            self._planned = None
            return self._start(batch, is_long=True)
        if self._processors and (tokens := self._process_logits(self._processors)):
            return tokens
        if self._in_flight and self._in_flight.is_long:
            return self._complete()
        if self._copier:
            self.scheduler.host_advanced(self._copier.progress())
        token_budget = self._governor.permit(self.scheduler) if self._governor else no_token_budget
        batch = self.scheduler.plan(token_budget) if token_budget else None
        if self._copier:
            for order in self.scheduler.kv_cache.host.take_orders():
                self._copier.start(order)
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

    def _check_images(self, request: Request) -> None:
        if self.scheduler.images is None:
            raise ValueError("the request has images, and this replica has no vision tower")
        if max(image.num_tokens for image in request.images) > (max_tokens := self.scheduler.images.max_image_tokens):
            raise ValueError(f"an image has more tokens than this replica's limit, {max_tokens}")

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

    def _process_logits(self, processors: LogitsProcessors) -> list[Token]:
        """Finishes the step that waits for its adjustments, and gets the grammars ready for the next one."""
        tokens = []
        if running := self._awaiting_resample:
            self._awaiting_resample = None
            running.launched.resample(processors.adjustments(running.batch.sequences, running.drafts()))
            # This comes first, because a token that was sampled under a failed grammar must not be kept.
            self._refuse_failed_grammars(processors)
            tokens = self._leave_running(running)
        processors.refresh()
        self._refuse_failed_grammars(processors)
        return tokens

    def _refuse_failed_grammars(self, processors: LogitsProcessors) -> None:
        while processors.failures:
            sequence, cause = processors.failures.pop()
            reason = f"The grammar for this request's schema failed: {cause}"
            self.refused.append(Refusal(sequence.request.id, 400, reason))
            self.scheduler.end(sequence)

    def _leave_running(self, running: _RunningStep) -> list[Token]:
        """Returns the step's tokens only if it is done already, as on CPU. Otherwise the next step is planned first."""
        self._in_flight = running
        return self._complete() if running.launched.done() else []

    def _complete(self) -> list[Token]:
        """Waits for the step in flight, if there is one."""
        if self._in_flight is None:
            return []
        running, self._in_flight = self._in_flight, None
        while (drafter := self.scheduler.drafter) and drafter.index_a_slice() and not running.launched.done():
            pass  # prompts are indexed in the time that would go to waiting
        output = running.launched.wait()
        if (target := self.scheduler.target) and self._alone_since_s is not None:
            target.learn(running.batch.step, target.clock() - self._alone_since_s)
        tokens = self.scheduler.complete(running.batch, output)
        while self.scheduler.not_finite:
            sequence = self.scheduler.not_finite.pop()
            self.refused.append(Refusal(sequence.request.id, 500, _NOT_FINITE, "non_finite_logits"))
        if self._governor:
            self._governor.completed()
        return tokens


def _tokens_to_sample(request: Request, sends_kv: bool) -> int:
    return 1 if sends_kv else request.max_tokens
