"""What the replies of all protocols share."""

import secrets
import time
from dataclasses import dataclass

import msgspec

from glm_ray.api.chat.tools import Json
from glm_ray.api.generation import Generation, Piece
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

# JSON allows these raw, but clients that use Python's splitlines would cut an event at them.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_type(error: RequestError, own_types: dict[int, str]) -> str:
    return (_ERROR_TYPES | own_types).get(error.status, "invalid_request_error")


def error_body(error: RequestError) -> Json:
    """OpenAI's."""
    kind = error_type(error, {500: "server_error", 503: "server_error"})
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def event(body: Json) -> bytes:
    data = msgspec.json.encode(body)
    for line_end, escaped in () if data.isascii() else _LINE_ENDS:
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
    """Either `whole` is called, or the other methods, which return a stream's bytes."""

    repeats_prompt = False  # so that a choice's first piece may be much work
    reports_tokens = False  # by their ids or log-probabilities

    def __init__(self, generation: Generation, model: ServedModel) -> None:
        self.generation, self.model, self.created = generation, model, int(time.time())
        self._last_pieces: dict[int, Piece] = {}

    def whole(self, choices: list[Piece]) -> Json:
        raise NotImplementedError

    def events(self, index: int, piece: Piece) -> bytes:
        raise NotImplementedError

    def waiting(self) -> bytes:
        """Keeps the connection from looking idle."""
        raise NotImplementedError

    def ending(self) -> bytes:
        raise NotImplementedError

    def failure(self, error: RequestError) -> bytes:
        raise NotImplementedError

    def note(self, index: int, piece: Piece) -> None:
        self._last_pieces[index] = piece

    def usage(self) -> Usage:
        """Of the pieces noted so far. A prompt counts once, however many choices it has."""
        n = self.generation.n
        usage = Usage(sum(len(request.prompt) for request in self.generation.choices[::n]))
        for index, piece in self._last_pieces.items():
            last = piece.tokens[-1]
            usage.cached_tokens += 0 if index % n else last.cached_tokens
            usage.output_tokens += last.index + 1
            usage.reasoning_tokens += piece.reasoning_tokens
            usage.joules += last.joules
        return usage
