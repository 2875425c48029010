"""What every step loop of rank 0 does: take requests, plan, and take in results. No network, and no torch."""

from abc import ABC, abstractmethod
from typing import Protocol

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


def _drafts_of(step: SchedulerOutput, launched: Launched) -> list[list[int]]:
    """Each sequence's drafts, without padding."""
    drafts = step.without_padding(launched.drafts()) if step.drafts else []
    return drafts + [[]] * (len(step.slots) - len(drafts))


class BaseEngine(ABC):
    def __init__(
        self,
        scheduler: Scheduler,
        governor: Governor | None,
        processors: LogitsProcessors | None,
        copier: Copier | None,
    ) -> None:
        self.scheduler = scheduler
        self.refused: list[Refusal] = []  # requests that it had to end, for the caller to take
        self.wanted_pixels: list[WantPixels] = scheduler.images.wanted_pixels if scheduler.images else []  # likewise
        self._governor, self._processors, self._copier = governor, processors, copier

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

    @abstractmethod
    def step(self) -> list[Token] | None:
        """Launches a step if it can, and returns the tokens of those that completed. None: nothing to do for now."""

    def _check_images(self, request: Request) -> None:
        if self.scheduler.images is None:
            raise ValueError("the request has images, and this replica has no vision tower")
        if max(image.num_tokens for image in request.images) > (max_tokens := self.scheduler.images.max_image_tokens):
            raise ValueError(f"an image has more tokens than this replica's limit, {max_tokens}")

    def _refresh_grammars(self) -> None:
        if self._processors:
            self._processors.refresh()
            self._refuse_failed_grammars(self._processors)

    def _plan(self) -> ScheduledBatch | None:
        if self._copier:
            self.scheduler.host_advanced(self._copier.progress())
        token_budget = self._governor.permit(self.scheduler) if self._governor else no_token_budget
        batch = self.scheduler.plan(token_budget) if token_budget else None
        if self._copier:
            for order in self.scheduler.kv_cache.host.take_orders():
                self._copier.start(order)
        return batch

    def _resample(self, batch: ScheduledBatch, launched: Launched, processed: list[int]) -> None:
        """Call it before the step's output is taken: a token sampled under a failed grammar must not be kept."""
        assert self._processors is not None
        launched.resample(self._processors.adjustments(batch.sequences, _drafts_of(batch.step, launched), processed))
        self._refuse_failed_grammars(self._processors)

    def _refuse_failed_grammars(self, processors: LogitsProcessors) -> None:
        while processors.failures:
            sequence, cause = processors.failures.pop()
            reason = f"The grammar for this request's schema failed: {cause}"
            self.refused.append(Refusal(sequence.request.id, 400, reason))
            self.scheduler.end(sequence)

    def _wait(self, launched: Launched) -> ModelRunnerOutput:
        while (drafter := self.scheduler.drafter) and drafter.index_a_slice() and not launched.done():
            pass  # prompts are indexed in the time that would go to waiting
        return launched.wait()

    def _take_output(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> list[Token]:
        tokens = self.scheduler.complete(batch, output)
        while self.scheduler.not_finite:
            sequence = self.scheduler.not_finite.pop()
            self.refused.append(Refusal(sequence.request.id, 500, _NOT_FINITE, "non_finite_logits"))
        if self._governor:
            self._governor.completed()
        return tokens


def _tokens_to_sample(request: Request, sends_kv: bool) -> int:
    return 1 if sends_kv else request.max_tokens
