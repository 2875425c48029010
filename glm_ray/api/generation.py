"""The internal request that every protocol maps onto, and its tokens turned into pieces of a reply."""

from array import array
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glm_ray.api.chat.tags import Opening
from glm_ray.api.chat.tools import Tool
from glm_ray.api.parsing.parser import Delta, OutputParser
from glm_ray.api.stream import TokenStream
from glm_ray.api.tokenization.tokenizer import Detokenizer, Tokenizer
from glm_ray.ipc.requests import Request, Token

SHARED_PROMPT_TOKENS = 256  # From here up, a prompt's other choices wait until they can find it cached.


@dataclass(frozen=True)
class Generation:
    id: str
    choices: list[Request]  # `n` in a row for each prompt
    n: int
    stop: list[str]
    min_tokens: int
    include_stop_in_text: bool
    skip_special_tokens: bool
    priority: int
    opening: Opening = "continuing"
    tools: list[Tool] = field(default_factory=list)  # that the output may call
    is_parallel: bool = True
    is_verbatim: bool = False  # the answer must match the client's regex, choice or grammar, blanks and all


@dataclass
class Piece:
    deltas: list[Delta] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the output's text
    # Only in a choice's last:
    finish_reason: str | None = None  # stop, length or tool_calls
    stop_string: str | None = None
    reasoning_tokens: int = 0

    @property
    def is_first(self) -> bool:
        return self.tokens[0].index == 0


def merge_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    runs: list[tuple[Delta, list[str]]] = []
    for delta in deltas:
        if not runs or runs[-1][0].kind != delta.kind:
            runs.append((delta, []))
        runs[-1][1].append(delta.text)
    return [Delta(first.kind, "".join(texts)) for first, texts in runs]


class _StopStrings:
    """Holds back the end of the text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.found: str | None = None
        self._held = ""
        self._stops, self._include_stop = sorted(stops), include_stop
        self._longest = max(map(len, stops), default=0)

    def push(self, text: str) -> str:
        text = self.release() + text
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(matches)  # the first to be complete, however the text was cut into tokens
            self.found = text[start:end]
            return text[: end if self._include_stop else start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        cut = next((at for at in starts if self._begins_a_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class ChoiceDecoder:
    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._detokenizer = Detokenizer(tokenizer, generation.skip_special_tokens)
        self._stops = _StopStrings(generation.stop, generation.include_stop_in_text)
        self._parser = OutputParser(generation.opening, generation.tools, generation.is_verbatim)
        self._offsets, self._length, self._calls = array("q"), 0, 0

    def piece(self, tokens: list[Token]) -> Piece:
        piece = Piece()
        for token in tokens:
            piece.tokens.append(token)
            piece.offsets.append(self._length)
            self._offsets.append(self._length)
            piece.finish_reason = self._add(token, piece.deltas)
            if piece.finish_reason:
                span, piece.stop_string = self._parser.reasoning_span, self._stops.found
                piece.reasoning_tokens = bisect_left(self._offsets, span.stop) - bisect_left(self._offsets, span.start)
                break
        if len(piece.deltas) > 1:
            piece.deltas = merge_deltas(piece.deltas)
        return piece

    def _add(self, token: Token, deltas: list[Delta]) -> str | None:
        """Returns the finish reason."""
        generation, stops, parser = self._generation, self._stops, self._parser
        is_silent = token.finish_reason == "stop" and not generation.include_stop_in_text
        text = "" if is_silent else self._detokenizer.push(token.token_id)
        if token.finish_reason:
            text += self._detokenizer.flush()
        self._length += len(text)
        new, reason = parser.feed(text), token.finish_reason
        if reason:
            new += parser.finish(is_cut=reason == "length")
        if generation.stop and token.index >= generation.min_tokens:
            new = self._up_to_stop(new, is_last=reason is not None)
        for delta in new:
            self._calls += delta.kind == "call"
            if self._calls > 1 and not generation.is_parallel:
                return "tool_calls"
            deltas.append(delta)
        if stops.found:
            reason = "stop"
        elif reason and parser.is_within_call:
            return "length"  # whatever cut it off: this is the one reason on which clients don't run a call
        return "tool_calls" if reason == "stop" and self._calls else reason

    def _up_to_stop(self, deltas: list[Delta], is_last: bool) -> list[Delta]:
        """Stop strings apply to the answer's text: not to reasoning, and not within calls, which they would spoil."""
        stops, kept = self._stops, []
        for delta in deltas:
            if delta.kind == "text":
                kept.append(Delta("text", stops.push(delta.text)))
            else:
                kept += [Delta("text", stops.release()), delta]
            if stops.found:
                break
        if stops.found and not self._calls and all(delta.kind != "call" for delta in kept):
            kept += self._parser.closing_calls  # the answer has ended without a call of its own
        if is_last:
            kept.append(Delta("text", stops.release()))
        return [delta for delta in kept if delta.text]


class PromptScore(NamedTuple):
    token_id: int
    logprob: float
    rank: int
    top_logprobs: list[tuple[int, float]]  # token ids and their log-probabilities, the likeliest first


def prompt_scores(request: Request, first_token: Token, count: int) -> Iterator[PromptScore]:
    """For each token of a scored prompt but the first, with `count` top log-probabilities."""
    num_scored_tokens = len(request.prompt) - 1
    if num_scored_tokens == 0:
        return
    table = np.frombuffer(first_token.prompt_scores, np.float32).reshape(num_scored_tokens, -1, 2)
    for token_id, entries in zip(request.prompt[1:], table[:, : 1 + count], strict=True):
        (rank, logprob), *top = entries.tolist()
        yield PromptScore(token_id, logprob, int(rank), [(int(top_id), top_logprob) for top_id, top_logprob in top])


async def pieces(generation: Generation, stream: TokenStream, tokenizer: Tokenizer) -> AsyncIterator[Piece]:
    """One piece for each batch of a choice's tokens. The last has a finish reason."""
    choice = ChoiceDecoder(generation, tokenizer)
    while True:
        piece = choice.piece(await stream.read())
        yield piece
        if piece.finish_reason:
            return
