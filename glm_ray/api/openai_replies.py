"""Pieces of a reply in OpenAI's shapes, whole and streamed."""

import time
from collections.abc import Iterator
from typing import Any

from glm_ray.api.generation import Piece
from glm_ray.api.openai_requests import OpenAiRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.messages import Request

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def error_body(error: RequestError) -> Json:
    kind = {404: "not_found_error", 429: "rate_limit_error"}.get(error.status, "invalid_request_error")
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Reply:
    whole_object: str
    chunk_object: str

    def __init__(self, asked: OpenAiRequest, request: Request, model: ServedModel) -> None:
        self._asked, self._request, self._tokenizer = asked, request, model.tokenizer
        self._header = {"id": request.id, "created": int(time.time()), "model": model.name}

    def whole(self, pieces: list[Piece]) -> Json:
        piece = Piece(
            "".join(each.text for each in pieces),
            [token for each in pieces for token in each.tokens],
            [offset for each in pieces for offset in each.offsets],
            pieces[-1].finish_reason,
        )
        return self._body(self.whole_object, piece) | {"usage": self._usage(piece)}

    def chunks(self, piece: Piece) -> Iterator[Json]:
        reports_tokens = self._asked.return_token_ids or self._asked.num_logprobs is not None
        if piece.text or piece.finish_reason or reports_tokens or piece.tokens[0].index == 0:
            yield self._body(self.chunk_object, piece)
        if piece.finish_reason and self._asked.stream_options.include_usage:
            yield self._header | {"object": self.chunk_object, "choices": [], "usage": self._usage(piece)}

    def _content(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _holder_of_prompt_ids(self, body: Json) -> Json:
        raise NotImplementedError

    def _body(self, kind: str, piece: Piece) -> Json:
        logprobs = None if self._asked.num_logprobs is None else self._logprobs(piece)
        choice = {
            "index": 0,
            **self._content(piece),
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }
        body = self._header | {"object": kind, "choices": [choice]}
        if self._asked.return_token_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
            if piece.tokens[0].index == 0:
                self._holder_of_prompt_ids(body)["prompt_token_ids"] = self._request.prompt
        return body

    def _usage(self, last: Piece) -> Json:
        prompt_tokens, completion_tokens = len(self._request.prompt), last.tokens[-1].index + 1
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": last.tokens[-1].cached_tokens},
        } | ({"estimated_joules": round(joules, 3)} if (joules := last.tokens[-1].joules) else {})

    def _spell(self, token_id: int) -> str:
        if self._asked.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._tokenizer.token_bytes(token_id).decode(errors="replace")


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        alternatives = []
        for token in piece.tokens:
            by_spelling: dict[str, float] = {}  # of tokens that are spelt alike, the likeliest
            for token_id, logprob in [*token.top_logprobs, (token.token_id, token.logprob)]:
                by_spelling.setdefault(self._spell(token_id), max(logprob, _LOWEST_LOGPROB))
            alternatives.append(by_spelling)
        return {
            "tokens": [self._spell(token.token_id) for token in piece.tokens],
            "token_logprobs": [max(token.logprob, _LOWEST_LOGPROB) for token in piece.tokens],
            "top_logprobs": alternatives,
            "text_offset": piece.offsets,
        }

    def _holder_of_prompt_ids(self, body: Json) -> Json:
        return body["choices"][0]


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece) -> Json:
        role = {"role": "assistant"} if piece.tokens[0].index == 0 else {}
        return {"delta" if self._asked.stream else "message": role | {"content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "content": [
                self._entry(token.token_id, token.logprob)
                | {"top_logprobs": [self._entry(*alternative) for alternative in token.top_logprobs]}
                for token in piece.tokens
            ]
        }

    def _entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token_id))
        return {
            "token": self._spell(token_id),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": token_bytes,
        }

    def _holder_of_prompt_ids(self, body: Json) -> Json:
        return body
