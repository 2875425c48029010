"""What the replies of all protocols share."""

import secrets
import time
from dataclasses import dataclass

import msgspec

from glm_ray.api.generation import Generation, Piece
from glm_ray.api.json_text import Json
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

# JSON allows these raw, but clients that use Python's splitlines would cut an event at them.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_type(error: RequestError, protocol_types: dict[int, str]) -> str:
    """`protocol_types` has the names, by status, on which the protocols differ."""
    return (_ERROR_TYPES | protocol_types).get(error.status, "invalid_request_error")


def error_body(error: RequestError) -> Json:
    """OpenAI's."""
    kind = error_type(error, {500: "server_error", 503: "server_error"})
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def event(body: Json) -> bytes:
    """A server-sent event."""
    data = msgspec.json.encode(body)
    if not data.isascii():
        for line_end, escaped in _LINE_ENDS:
            data = data.replace(line_end, escaped)
    return b"data: " + data + b"\n\n"


def named_event(body: Json) -> bytes:
    return f"event: {body['type']}\n".encode() + event(body)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    joules: float = 0.0


class Reply:
    """Writes a Generation's output in one protocol's format.

    If it is not streamed, only `whole` is called. A stream is made of what the methods for events return.
    """

    repeats_prompt = False  # If so, a choice's first piece may be much work to write.
    reports_tokens = False  # by their ids or log-probabilities

    def __init__(self, generation: Generation, model: ServedModel) -> None:
        self.generation = generation
        self.model = model
        self.created = int(time.time())
        self._last_pieces: dict[int, Piece] = {}  # by choice

    def whole(self, choices: list[Piece]) -> Json:
        """From one piece for each choice, which holds all of its output."""
        raise NotImplementedError

    def events(self, index: int, piece: Piece) -> bytes:
        """For the next piece of the choice with this index. There may be none."""
        raise NotImplementedError

    def keep_alive_event(self) -> bytes:
        raise NotImplementedError

    def final_events(self) -> bytes:
        raise NotImplementedError

    def error_events(self, error: RequestError) -> bytes:
        """These end a stream in place of the final events."""
        raise NotImplementedError

    def record_usage(self, index: int, piece: Piece) -> None:
        self._last_pieces[index] = piece

    def usage(self) -> Usage:
        """Of the pieces recorded so far. A prompt counts once, however many choices it has."""
        n = self.generation.n
        usage = Usage(prompt_tokens=sum(len(request.prompt) for request in self.generation.choices[::n]))
        for index, piece in self._last_pieces.items():
            last_token = piece.tokens[-1]
            if index % n == 0:
                usage.cached_tokens += last_token.cached_tokens
            usage.output_tokens += last_token.index + 1
            usage.reasoning_tokens += piece.reasoning_tokens
            usage.joules += last_token.joules
        return usage
