"""The HTTP routes, as an ASGI application."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from glm_ray.api.chat.tools import Json
from glm_ray.api.client import EngineClient
from glm_ray.api.http.bodies import Bodies, Upload, while_connected
from glm_ray.api.http.exchange import DRAINING, NOT_READY, Exchange, unexpected
from glm_ray.api.http.keys import ApiKeys, caller_of, note_caller
from glm_ray.api.http.lanes import SHORT_BYTES, Lanes, lane_of
from glm_ray.api.http.request_ids import REPLY_HEADER, request_id_of, with_request_ids
from glm_ray.api.http.tracing import flushing_at_the_end, tracer_from_environment
from glm_ray.api.images.files import RequestImages
from glm_ray.api.images.intake import ImageIntake
from glm_ray.api.json_text import write_long_json
from glm_ray.api.protocols import reply
from glm_ray.api.protocols.anthropic import messages_reply
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.api.protocols.openai.responses import ResponsesRequest
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.api.protocols.tokens import count_tokens, detokenize, tokenize
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.ipc.counters import Counters, KeyUsage
from glm_ray.version import VERSION

_OPEN_PATHS = ("/health", "/ready", "/metrics")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}

_Answer = Callable[[bytes, bytes, RequestImages], Json]  # from a body, its cache's owner, and a place for its images


class Overview(Protocol):
    """Of the whole deployment."""

    async def status(self) -> Json: ...

    async def metrics(self, model_name: str, shows_keys: bool) -> bytes: ...


def _json(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def _path(scope: Scope) -> str:
    """Within the application, which may have a route prefix."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The request's body was cut off.")
    elif not isinstance(error, RequestError):
        error = unexpected(error)
    is_anthropic = _path(request.scope).startswith("/v1/messages")
    response = _json((messages_reply if is_anthropic else reply).error_body(error), error.status)
    response.headers[REPLY_HEADER] = request_id_of(request.scope)  # Starlette sends a 500 past all middleware
    return response


def _guarded(app: ASGIApp, keys: ApiKeys, counters: Counters, shares_cache: bool) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http":
            try:
                key_digest = keys.check((request := Request(scope)).headers)
                note_caller(scope, key_digest, keys.terms(key_digest), shares_cache)
            except RequestError as error:
                if _path(scope) not in _OPEN_PATHS:
                    counters.add("refusals", label=error.cause)
                    answer = await error_response(request, error)
        await answer(scope, receive, send)

    return guard


def create_app(
    model: ServedModel,
    client: EngineClient,
    overview: Overview,
    keys: ApiKeys | None = None,
    share_cache_between_keys: bool = False,
) -> Starlette:
    created, bodies, lanes, intake = int(time.time()), Bodies(), Lanes(), ImageIntake()
    tracer = tracer_from_environment()

    def description(name: str) -> Json:
        openai = {"id": name, "object": "model", "created": created, "owned_by": "glm-ray"}
        anthropic = {"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(created, UTC)}
        return openai | anthropic | {"max_model_len": client.capacity.max_model_len}

    async def models(_: Request) -> Response:
        return _json({"object": "list", "data": list(map(description, model.names)), "has_more": False})

    async def one_model(request: Request) -> Response:
        model.check_name(name := request.path_params["name"])
        return _json(description(name))

    async def health(_: Request) -> Response:
        return _json({"status": "alive"})

    async def ready(_: Request) -> Response:
        if client.capacity.draining:
            raise RequestError(DRAINING, 503)
        if client.capacity.max_model_len is None or client.capacity.lacks_a_pool:
            raise RequestError(NOT_READY, 503)
        if client.capacity.obstacle:
            raise RequestError(client.capacity.obstacle, 503)
        return _json({"status": "ready"})

    async def status(_: Request) -> Response:
        return _json({"version": VERSION} | await overview.status())

    async def version(_: Request) -> Response:
        return _json({"version": VERSION})

    async def metrics(request: Request) -> Response:
        shows_keys = bool(caller_of(request.scope).name)
        if keys and shows_keys:
            for name in keys.names:  # Prometheus sees no rise in a series that does not start at zero
                client.counters.charge(name, "completed", KeyUsage(0, 0, 0, 0, 0.0))
        client.report()
        text = await overview.metrics(model.name, shows_keys)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def without_engine(answer: _Answer) -> Callable[[Request], Awaitable[Response]]:
        async def attempt(upload: Upload, owner: bytes, images: RequestImages) -> bytes:
            if len(upload.content) <= SHORT_BYTES and lanes.suits_the_loop(upload.content):
                with lanes.on_the_loop():
                    return msgspec.json.encode(answer(upload.content, owner, images))
            lane = lane_of(upload.content)
            return await lanes.run(lane, lambda: write_long_json(answer(upload.content, owner, images)))

        async def respond(request: Request, upload: Upload) -> Response:
            await bodies.read(request, upload)
            owner, images = caller_of(request.scope).cache_owner, RequestImages(model)
            reserve = partial(bodies.reserve_more, upload)
            working = intake.prepare(images, partial(attempt, upload, owner, images), reserve)
            return Response(await while_connected(request.receive, working), media_type="application/json")

        async def route(request: Request) -> Response:
            try:
                with bodies.upload() as upload:
                    return await respond(request, upload)
            except RequestError as error:
                client.counters.add("refusals", label=error.cause)
                raise

        return route

    def with_engine(request_type: type[ApiRequest]) -> ASGIApp:
        return Exchange(request_type, model, client, bodies, lanes, intake, tracer)

    posts: dict[str, Any] = {
        "/v1/completions": with_engine(CompletionRequest),
        "/v1/chat/completions": with_engine(ChatRequest),
        "/v1/responses": with_engine(ResponsesRequest),
        "/v1/messages": with_engine(MessagesRequest),
        "/v1/messages/count_tokens": without_engine(partial(count_tokens, model=model)),
        "/tokenize": without_engine(
            lambda body, owner, images: tokenize(body, owner, images, model, client.capacity.max_model_len)
        ),
        "/detokenize": without_engine(lambda body, *_: detokenize(body, model)),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/status", status),
        Route("/version", version),
        Route("/metrics", metrics),
    ]
    middleware = (
        [Middleware(_guarded, keys, client.counters, share_cache_between_keys)] if keys and keys.are_set else []
    )
    return Starlette(
        routes=routes,
        lifespan=lambda _: flushing_at_the_end(tracer, client),
        middleware=[Middleware(with_request_ids), *middleware],
        exception_handlers=dict.fromkeys((RequestError, HTTPException, ClientDisconnect, Exception), error_response),
    )
