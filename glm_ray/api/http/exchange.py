"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glm_ray.api.chat.tools import Json
from glm_ray.api.client import EngineClient
from glm_ray.api.generation import SHARED_PROMPT_TOKENS, Generation, Piece, pieces
from glm_ray.api.grammars.validation import NotCachedError, cached_only
from glm_ray.api.http.bodies import Bodies, Upload, while_connected
from glm_ray.api.http.lanes import SHORT_BYTES, Lanes, ThreadPoolName, lane_of
from glm_ray.api.http.output_collector import OutputCollector
from glm_ray.api.json_text import write_long_json
from glm_ray.api.protocols.reply import Reply
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.api.size_checks import check_expanded_size
from glm_ray.errors import RequestError
from glm_ray.log import logger

KEEP_ALIVE_S = 5.0
CACHE_OWNER = "glm_ray.cache_owner"  # in a request's ASGI scope: the digest of its API key, if keys are kept apart
NOT_READY = "The model is not ready: it is loading, or a replica is being replaced. See /status."
_NO_DECODE = "This deployment has no Decode replica, so it serves only max_tokens: 1."
_INLINE_TOKENS = 1024
_HUGE_REPLY_ENTRIES = 2**17


def unexpected(error: Exception) -> RequestError:
    return RequestError(f"The server failed with {type(error).__name__}; its log has the details.", 500)


def _lane_of_reply(reply: Reply, output_entries: int = 0) -> ThreadPoolName:
    repeated = reply.generation.choices if reply.repeats_prompt else []
    prompt_entries = sum(len(request.prompt) * (1 + (request.prompt_logprobs or 0)) for request in repeated)
    return "huge" if prompt_entries + output_entries >= _HUGE_REPLY_ENTRIES else "quick"


class _EventStream:
    """Its headers wait for admission, so that a prompt refusal has its status, but no longer than a keep-alive."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send, self._turn, self._is_quiet = send, asyncio.Lock(), True

    async def write(self, events: bytes, more: bool = True) -> None:
        self._is_quiet = self._is_quiet and not events
        async with self._turn:
            if not self.has_begun:
                self.has_begun = True
                headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
                headers.append((b"x-accel-buffering", b"no"))
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            if events or not more:
                await self._send({"type": "http.response.body", "body": events, "more_body": more})

    async def keep_alive(self, reply: Reply) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_quiet:
                await self.write(reply.waiting())
            self._is_quiet = True


class Exchange:
    """A generating route. It is plain ASGI so that one scope spans the request, from queue to last byte."""

    def __init__(
        self, request_type: type[ApiRequest], model: ServedModel, client: EngineClient, bodies: Bodies, lanes: Lanes
    ) -> None:
        self._request_type, self._model, self._client = request_type, model, client
        self._bodies, self._lanes = bodies, lanes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._client.open_requests += 1
        try:
            with self._bodies.upload() as upload:
                with self._counting_a_cancel():
                    await self._bodies.read(Request(scope, receive), upload)
                with suppress(ClientDisconnect):
                    await while_connected(receive, self._answer(upload, scope, receive, send))
        except ClientDisconnect:
            raise
        except Exception as error:
            self._count_refusal(error)
            raise
        finally:
            self._client.open_requests -= 1

    async def _answer(self, upload: Upload, scope: Scope, receive: Receive, send: Send) -> None:
        started_s = time.monotonic()
        with self._counting_a_cancel():
            reply, is_streamed = await self._prepare(upload, scope.get(CACHE_OWNER, b""))
        self._bodies.finish_with(upload)
        if not self._client.capacity.decodes and any(request.max_tokens > 1 for request in reply.generation.choices):
            raise RequestError(_NO_DECODE, 503)
        if is_streamed:
            await self._stream(reply, _EventStream(send), started_s)
        else:
            await Response(await self._whole(reply, started_s), media_type="application/json")(scope, receive, send)

    async def _prepare(self, upload: Upload, cache_owner: bytes) -> tuple[Reply, bool]:
        """The queue may fill while this waits for a thread, so each step looks at it first."""

        def check_queue_unparsed() -> None:
            if self._client.capacity.full_queue and b'"priority"' not in upload.content:
                self._client.check_queue(priority=0)

        def parse() -> ApiRequest:
            check_queue_unparsed()
            return self._request_type.parse(upload.content)

        def prepare(api_request: ApiRequest) -> tuple[Reply, bool]:
            self._client.check_queue(api_request.priority)
            if (max_model_len := self._client.capacity.max_model_len) is None:
                raise RequestError(NOT_READY, 503)
            api_request.keep_cache_for(cache_owner)
            reply = api_request.reply(self._model, max_model_len)
            check_expanded_size(reply, api_request.prompt_field)
            return reply, api_request.stream

        def prepare_in_one_go() -> tuple[Reply, bool]:
            """Parsed bodies are many times their size, and must not pile up in a queue."""
            return prepare(parse())

        check_queue_unparsed()
        if lane_of(upload.content) == "huge":
            return await self._lanes.run("huge", prepare_in_one_go)
        with suppress(NotCachedError), cached_only():
            if not self._lanes.suits_the_loop(upload.content):
                return await self._lanes.run("slow", prepare_in_one_go)
            with self._lanes.on_the_loop():
                api_request = parse()
                if not api_request.has_schemas and (len(upload.content) <= SHORT_BYTES or api_request.is_light):
                    return prepare(api_request)
            self._client.check_queue(api_request.priority)
            return await self._lanes.run("slow" if api_request.has_schemas else "quick", partial(prepare, api_request))
        return await self._lanes.run("grammar", prepare_in_one_go)

    async def _whole(self, reply: Reply, started_s: float) -> bytes:
        collector = OutputCollector(len(reply.generation.choices), reply.reports_tokens)

        async def keep(index: int, piece: Piece | None) -> None:
            if piece:
                collector.add(index, piece)

        def whole() -> Json:
            return reply.whole(collector.choices())

        with self._counting_a_cancel():
            await self._generate(reply.generation, keep, started_s)
            if reply.repeats_prompt or max(collector.num_tokens, collector.num_entries) >= _INLINE_TOKENS:
                lane = _lane_of_reply(reply, collector.num_entries)
                encoded = await self._lanes.run(lane, lambda: write_long_json(whole()))
            else:
                encoded = msgspec.json.encode(whole())
        self._count_usage(reply)
        return encoded

    async def _stream(self, reply: Reply, stream: _EventStream, started_s: float) -> None:
        async def write(index: int, piece: Piece | None) -> None:
            if piece is None:
                await stream.write(b"")
            elif reply.repeats_prompt and piece.is_first:
                await stream.write(await self._lanes.run(_lane_of_reply(reply), partial(reply.events, index, piece)))
            elif events := reply.events(index, piece):
                await stream.write(events)

        keeping_alive = asyncio.ensure_future(stream.keep_alive(reply))
        try:
            with self._counting_a_cancel():
                await self._generate(reply.generation, write, started_s)
            ending = reply.ending()
            self._count_usage(reply)
        except Exception as error:
            if not stream.has_begun:
                raise
            if not isinstance(error, RequestError):
                logger.exception("Failed to stream %s", reply.generation.id)
            self._count_refusal(error)
            ending = reply.failure(error if isinstance(error, RequestError) else unexpected(error))
        finally:
            keeping_alive.cancel()
        await stream.write(ending, more=False)

    async def _generate(
        self, generation: Generation, take: Callable[[int, Piece | None], Awaitable[None]], started_s: float
    ) -> None:
        """Calls `take` with None when a choice is admitted, and then with its pieces. One failure ends all."""
        prefilled = [asyncio.Event() for _ in generation.choices[:: generation.n]]

        async def choose(index: int) -> None:
            request, prompt_is_done = generation.choices[index], prefilled[index // generation.n]
            if index % generation.n and len(request.prompt) >= SHARED_PROMPT_TOKENS:
                await prompt_is_done.wait()
            async with self._client.generate(request, generation.priority) as stream:
                await take(index, None)
                last_s = started_s
                async for piece in pieces(generation, stream, self._model.tokenizer):
                    last_s = self._time(piece, last_s)
                    prompt_is_done.set()
                    await take(index, piece)

        if len(generation.choices) == 1:
            await choose(0)
            return
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(generation.choices)):
                    group.create_task(choose(index))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    @contextmanager
    def _counting_a_cancel(self) -> Iterator[None]:
        """Around every wait before the usage is counted, and none after."""
        try:
            yield
        except (asyncio.CancelledError, ClientDisconnect):
            self._client.counters.add("cancelled_requests")
            raise

    def _time(self, piece: Piece, last_s: float) -> float:
        """Tokens that are read together share the wait for them. Returns the time now."""
        now_s, count, counters = time.monotonic(), len(piece.tokens), self._client.counters
        if piece.is_first:
            counters.observe("time_to_first_token", now_s - last_s)
            count, last_s = count - 1, now_s
        if count:
            counters.observe("inter_token", (now_s - last_s) / count, count)
        return now_s

    def _count_usage(self, reply: Reply) -> None:
        """From the reply's own usage, and ahead of its last bytes, so that a client can find it in /metrics."""
        usage, counters = reply.usage(), self._client.counters
        counters.add("requests")
        counters.add("prompt_tokens", usage.prompt_tokens)
        counters.add("cached_tokens", usage.cached_tokens)
        counters.add("generation_tokens", usage.output_tokens)
        self._client.report()

    def _count_refusal(self, error: Exception) -> None:
        self._client.counters.add(
            "refusals", label=error.cause if isinstance(error, RequestError) else "internal_error"
        )
