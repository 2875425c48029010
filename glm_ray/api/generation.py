"""The internal request that every protocol maps onto, and its tokens turned into pieces of a reply."""

from array import array
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glm_ray.api.chat.tags import Opening
from glm_ray.api.chat.tools import Tool
from glm_ray.api.images.files import RequestImages
from glm_ray.api.parsing.parser import Delta, OutputParser, merge_deltas
from glm_ray.api.parsing.stop_strings import StopStrings
from glm_ray.api.stream import TokenStream
from glm_ray.api.tokenization.tokenizer import Detokenizer, Tokenizer
from glm_ray.ipc.requests import Request, Token


@dataclass(frozen=True)
class Generation:
    """One API request: what the engine is to run for each choice, and how the output is to be read."""

    id: str
    choices: list[Request]  # the `n` choices of the first prompt, then those of the second, and so on
    n: int
    stop: list[str]
    min_tokens: int
    include_stop_in_text: bool
    skip_special_tokens: bool
    opening: Opening = "continuing"
    tools: list[Tool] = field(default_factory=list)  # that the output may call
    parallel_tool_calls: bool = True
    is_verbatim: bool = False  # the answer must match the client's regex, choice or grammar, whitespace included
    images: RequestImages | None = None  # the files of those in the prompt


@dataclass
class Piece:
    """Consecutive tokens of one choice, and the reasoning, text and tool calls that they add to it."""

    deltas: list[Delta] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the output's text
    # These three are set only in a choice's last piece.
    finish_reason: str | None = None  # stop, length or tool_calls
    stop_string: str | None = None
    reasoning_tokens: int = 0

    @property
    def is_first(self) -> bool:
        return self.tokens[0].index == 0


class ChoiceDecoder:
    """Detokenises one choice, splits it into reasoning, text and tool calls, and ends it at a stop string."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._generation = generation
        self._detokenizer = Detokenizer(tokenizer, generation.skip_special_tokens)
        self._stop_strings = StopStrings(generation.stop, generation.include_stop_in_text)
        self._parser = OutputParser(generation.opening, generation.tools, generation.is_verbatim)
        self._token_offsets = array("q")
        self._num_characters = 0
        self._num_calls = 0

    def piece(self, tokens: list[Token]) -> Piece:
        """Takes the choice's next tokens. If one of them ends the choice, those after it are dropped."""
        piece = Piece()
        for token in tokens:
            piece.tokens.append(token)
            piece.offsets.append(self._num_characters)
            self._token_offsets.append(self._num_characters)
            piece.finish_reason = self._add_token(token, piece.deltas)
            if piece.finish_reason:
                piece.stop_string = self._stop_strings.found
                piece.reasoning_tokens = self._count_tokens_in(self._parser.reasoning_span)
                break
        if len(piece.deltas) > 1:
            piece.deltas = merge_deltas(piece.deltas)
        return piece

    def _count_tokens_in(self, characters: range) -> int:
        return bisect_left(self._token_offsets, characters.stop) - bisect_left(self._token_offsets, characters.start)

    def _add_token(self, token: Token, deltas: list[Delta]) -> str | None:
        """Appends the token's deltas to `deltas`. Returns the finish reason, if the choice ends here."""
        generation = self._generation
        new_deltas = self._parser.feed(self._detokenize(token))
        if token.finish_reason:
            new_deltas += self._parser.finish(is_cut=token.finish_reason == "length")
        if generation.stop and token.index >= generation.min_tokens:
            new_deltas = self._cut_at_stop_string(new_deltas, is_last=token.finish_reason is not None)

        for delta in new_deltas:
            if delta.kind == "call":
                if self._num_calls and not generation.parallel_tool_calls:
                    return "tool_calls"
                self._num_calls += 1
            deltas.append(delta)

        if self._stop_strings.found:
            return "tool_calls" if self._num_calls else "stop"
        if token.finish_reason and self._parser.is_within_call:
            return "length"  # Whatever cut the call off, this is the one reason for which clients don't run it.
        if token.finish_reason == "stop" and self._num_calls:
            return "tool_calls"
        return token.finish_reason

    def _detokenize(self, token: Token) -> str:
        is_hidden_stop_token = token.finish_reason == "stop" and not self._generation.include_stop_in_text
        text = "" if is_hidden_stop_token else self._detokenizer.push(token.token_id)
        if token.finish_reason:
            text += self._detokenizer.flush()
        self._num_characters += len(text)
        return text

    def _cut_at_stop_string(self, deltas: list[Delta], is_last: bool) -> list[Delta]:
        """Stop strings apply to the answer's text: not to reasoning, and not within calls, which they would spoil."""
        stop_strings = self._stop_strings
        kept = []
        for delta in deltas:
            if delta.kind == "text":
                kept.append(Delta("text", stop_strings.push(delta.text)))
            else:
                kept += [Delta("text", stop_strings.release()), delta]
            if stop_strings.found:
                break
        if stop_strings.found and not self._num_calls and all(delta.kind != "call" for delta in kept):
            # The answer has ended without a call of its own, so those that ended the reasoning count.
            kept += self._parser.calls_ending_reasoning
        if is_last:
            kept.append(Delta("text", stop_strings.release()))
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
    decoder = ChoiceDecoder(generation, tokenizer)
    while True:
        piece = decoder.piece(await stream.read())
        yield piece
        if piece.finish_reason:
            return
