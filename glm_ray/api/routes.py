"""The HTTP routes, as an ASGI application."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from glm_ray.api.client import EngineClient
from glm_ray.api.generation import Piece, pieces
from glm_ray.api.openai_replies import ChatReply, CompletionReply, Json, Reply, error_body
from glm_ray.api.openai_requests import ChatRequest, CompletionRequest, OpenAiRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

MOST_BODY_BYTES = 32 * 2**20
_INLINE_BODY_BYTES = 8192  # longer prompts are tokenised in a thread, so that other streams go on
_NOT_READY = "The model is not ready: it is loading, or a replica is being replaced. See /status."
_NO_DECODE = "This deployment has no Decode replica, so it serves only max_tokens: 1."


def _json(body: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "5"} if status in (429, 503) else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError(f"The server failed with {type(error).__name__}; its log has the details.", 500)
    return _json(error_body(error), error.status)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise RequestError(f"The request's body is larger than {MOST_BODY_BYTES // 2**20} MiB.", 413)
    return bytes(body)


class _Generate:
    """A generating route. It is plain ASGI so that one scope spans the request, from queue to last byte."""

    def __init__(
        self,
        asked_type: type[OpenAiRequest],
        reply_type: type[Reply],
        model: ServedModel,
        client: EngineClient,
    ) -> None:
        self._asked_type, self._reply_type, self._model, self._client = asked_type, reply_type, model, client

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        answering = asyncio.ensure_future(self._answer(body, scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # all that can come after the body
        try:
            await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            disconnect.cancel()

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        asked = self._asked_type.parse(body)
        max_model_len = self._client.capacity.max_model_len
        if max_model_len is None:
            raise RequestError(_NOT_READY, 503)
        if len(body) <= _INLINE_BODY_BYTES:
            generation = asked.generation(self._model, max_model_len)
        else:
            generation = await asyncio.to_thread(asked.generation, self._model, max_model_len)
        if generation.request.max_tokens > 1 and not self._client.capacity.decodes:
            raise RequestError(_NOT_READY if self._client.capacity.lacks_a_pool else _NO_DECODE, 503)
        reply = self._reply_type(asked, generation.request, self._model)
        async with self._client.generate(generation.request, generation.priority) as stream:
            produced = pieces(generation, stream, self._model.tokenizer)
            if asked.stream:
                await self._stream(reply, produced, send)
                return
            whole = reply.whole([piece async for piece in produced])
        await _json(whole)(scope, receive, send)

    async def _stream(self, reply: Reply, produced: AsyncIterator[Piece], send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending = b"data: [DONE]\n\n"
        try:
            async for piece in produced:
                if events := b"".join(map(_event, reply.chunks(piece))):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except RequestError as error:
            ending = _event(error_body(error)) + ending
        await send({"type": "http.response.body", "body": ending})


def create_app(model: ServedModel, client: EngineClient, fetch_status: Callable[[], Awaitable[Json]]) -> Starlette:
    created = int(time.time())

    def card() -> Json:
        fixed = {"id": model.name, "object": "model", "created": created, "owned_by": "glm-ray"}
        return fixed | {"max_model_len": client.capacity.max_model_len}

    async def models(_: Request) -> Response:
        return _json({"object": "list", "data": [card()]})

    async def one_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return _json(card())

    async def health(_: Request) -> Response:
        return _json({"status": "alive"})

    async def ready(_: Request) -> Response:
        if client.capacity.max_model_len is None or client.capacity.lacks_a_pool:
            raise RequestError(_NOT_READY, 503)
        if client.capacity.obstacle:
            raise RequestError(client.capacity.obstacle, 503)
        return _json({"status": "ready"})

    async def status(_: Request) -> Response:
        return _json(await fetch_status())

    routes = [
        Route("/v1/completions", _Generate(CompletionRequest, CompletionReply, model, client), methods=["POST"]),
        Route("/v1/chat/completions", _Generate(ChatRequest, ChatReply, model, client), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/status", status),
    ]
    return Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys((RequestError, HTTPException, Exception), _error_response),
    )
