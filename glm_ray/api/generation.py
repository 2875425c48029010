"""The internal request that every protocol maps onto, and its tokens turned into pieces of a reply."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from glm_ray.api.stream import TokenStream
from glm_ray.api.tokenizer import Detokenizer, Tokenizer
from glm_ray.messages import Request, Token


@dataclass(frozen=True)
class Generation:
    request: Request
    stop: list[str]
    include_stop_in_text: bool = False
    skip_special_tokens: bool = True
    priority: int = 0


@dataclass
class Piece:
    text: str
    tokens: list[Token]
    offsets: list[int]  # where each token begins in the reply's text
    finish_reason: str | None


class _StopStrings:
    """Holds back the end of the text for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.found = False
        self.held = ""
        self._stops, self._include_stop = stops, include_stop

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text, self.held = self.held + text, ""
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            end, start = min(matches)  # the first to be complete, however the text was cut into tokens
            return text[: end if self._include_stop else start]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(undecided, len(text))
        self.held = text[cut:]
        return text[:cut]


async def pieces(generation: Generation, stream: TokenStream, tokenizer: Tokenizer) -> AsyncIterator[Piece]:
    """One piece for each batch of tokens. The last has a finish reason."""
    detokenizer = Detokenizer(tokenizer, generation.skip_special_tokens)
    stops = _StopStrings(generation.stop, generation.include_stop_in_text)
    length = 0
    while True:
        piece = Piece("", [], [], None)
        for token in await stream.read():
            piece.tokens.append(token)
            piece.offsets.append(length)
            is_silent = token.finish_reason == "stop" and not generation.include_stop_in_text
            text = "" if is_silent else detokenizer.push(token.token_id)
            if token.finish_reason:
                text += detokenizer.flush()
            length += len(text)
            piece.text += stops.push(text)
            if stops.found or token.finish_reason:
                piece.text += stops.held
                piece.finish_reason = "stop" if stops.found else token.finish_reason
                yield piece
                return
        yield piece
