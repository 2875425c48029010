"""Runs one call's requests on an engine, to their end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from glm_ray.api.generation import ChoiceDecoder, Piece
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.errors import GenerationError
from glm_ray.ipc.admission import Refusal
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.requests import Request, Token
from glm_ray.offline.outputs import Prepared, RequestOutput, request_output
from glm_ray.replica.base_engine import PAUSE_S


class BatchEngine(Protocol):
    """`Engine` in this process, or `ChildEngine` for one in child processes."""

    refused: list[Refusal]
    wanted_pixels: list[WantPixels]

    def add(self, request: Request) -> object: ...

    def abort(self, request_id: str) -> None: ...

    def supply(self, pixels: Pixels) -> None: ...

    def step(self) -> list[Token] | None: ...


@dataclass
class _Choice:
    prompt_index: int
    request: Request
    decoder: ChoiceDecoder
    may_stop_early: bool  # at a stop string, which the engine can't see
    undecoded: list[Token] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)


class Batch:
    def __init__(self, engine: BatchEngine, prompts: list[Prepared], tokenizer: Tokenizer) -> None:
        self.finished_choices = self.output_tokens = 0
        self._engine, self._prompts, self._tokenizer = engine, prompts, tokenizer
        self._running: dict[str, _Choice] = {}
        self._failures: dict[int, str] = {}  # by prompt
        self._choices = [
            [
                _Choice(index, request, ChoiceDecoder(prompt.generation, tokenizer), bool(prompt.generation.stop))
                for request in prompt.generation.choices
            ]
            for index, prompt in enumerate(prompts)
        ]

    def run(self, after_step: Callable[[], None]) -> list[RequestOutput]:
        """If `after_step` raises, the requests are aborted, and the engine is fit for the next batch."""
        try:
            self._submit_prompts()
            while self._running:
                self._step()
                after_step()
        finally:
            for request_id in self._running:
                self._engine.abort(request_id)
        return self._outputs()

    def _submit_prompts(self) -> None:
        for choices in self._choices:
            for choice in choices:
                self._running[choice.request.id] = choice
                self._engine.add(choice.request)

    def _step(self) -> None:
        tokens = self._engine.step()
        if tokens is None:
            time.sleep(PAUSE_S)
        for token in tokens or ():
            if choice := self._running.get(token.request_id):  # an aborted request's last tokens may still come
                self._take(choice, token)
        while self._engine.refused:
            refusal = self._engine.refused.pop()
            self._fail(refusal.request_id, refusal.reason)
        while self._engine.wanted_pixels:
            self._supply(self._engine.wanted_pixels.pop(0))

    def _fail(self, request_id: str, reason: str) -> None:
        if choice := self._running.pop(request_id, None):
            self._failures.setdefault(choice.prompt_index, reason)
            self.finished_choices += 1

    def _supply(self, wanted: WantPixels) -> None:
        if (choice := self._running.get(wanted.request_id)) is None:
            return
        images = self._prompts[choice.prompt_index].generation.images
        assert images
        try:
            canvas = images.canvas(wanted.digest)
        except Exception as error:  # The engine would wait for ever, and the other prompts can go on.
            self._engine.abort(wanted.request_id)
            self._fail(wanted.request_id, f"Decoding one of its images again failed with {type(error).__name__}.")
        else:
            self._engine.supply(Pixels(wanted.request_id, wanted.digest, canvas))

    def _take(self, choice: _Choice, token: Token) -> None:
        self.output_tokens += 1
        choice.undecoded.append(token)
        if not (token.finish_reason or choice.may_stop_early):
            return  # text is cheaper to make in one go
        choice.pieces.append(choice.decoder.piece(choice.undecoded))
        choice.undecoded = []
        if choice.pieces[-1].finish_reason:
            del self._running[token.request_id]
            self.finished_choices += 1
            if not token.finish_reason:
                self._engine.abort(token.request_id)

    def _outputs(self) -> list[RequestOutput]:
        outputs = {
            index: request_output(prompt, [choice.pieces for choice in choices], self._tokenizer)
            for index, (prompt, choices) in enumerate(zip(self._prompts, self._choices, strict=True))
            if index not in self._failures
        }
        if self._failures:
            raise GenerationError(self._failures, [outputs.get(index) for index in range(len(self._prompts))])
        return list(outputs.values())
