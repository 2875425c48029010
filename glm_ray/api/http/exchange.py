"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glm_ray.api.client import EngineClient
from glm_ray.api.generation import Generation, Piece, pieces
from glm_ray.api.grammars.validation import NotCachedError, cached_only
from glm_ray.api.http.bodies import Bodies, Upload, while_connected
from glm_ray.api.http.event_stream import EventStream
from glm_ray.api.http.keys import Caller
from glm_ray.api.http.lanes import SHORT_BYTES, Lanes, ThreadPoolName, lane_of
from glm_ray.api.http.output_collector import OutputCollector
from glm_ray.api.http.record import RequestRecord
from glm_ray.api.http.tracing import Tracer
from glm_ray.api.images.files import RequestImages
from glm_ray.api.images.intake import ImageIntake
from glm_ray.api.json_text import Json, write_long_json
from glm_ray.api.protocols.reply import Reply
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.api.served_model import ServedModel
from glm_ray.api.size_checks import check_expanded_size
from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Seat
from glm_ray.log import logger

NOT_READY = "The model is not ready: it is loading, or a replica is being replaced. See /status."
DRAINING = "The server is shutting down. It finishes the requests that it has, and takes no new ones."
_NO_DECODE = "This deployment has no Decode replica, so it serves only max_tokens: 1."
# An entry of a reply is a token or one of its top log-probabilities.
_LONG_REPLY_ENTRIES = 1024  # From here up, a reply is written on a thread.
_HUGE_REPLY_ENTRIES = 2**17


class _Prepared(NamedTuple):
    """All that is kept of a request once its prompts are tokenised."""

    reply: Reply
    is_streamed: bool


def unexpected(error: Exception) -> RequestError:
    return RequestError(f"The server failed with {type(error).__name__}; its log has the details.", 500)


def _as_request_error(error: Exception) -> RequestError:
    return error if isinstance(error, RequestError) else unexpected(error)


@contextmanager
def _counting_cancellation(record: RequestRecord) -> Iterator[None]:
    """Goes around every wait before the usage is counted, and none after, so that a request counts only once."""
    try:
        yield
    except (asyncio.CancelledError, ClientDisconnect):
        record.cancel()
        raise


def _thread_pool_for_reply(reply: Reply, num_output_entries: int = 0) -> ThreadPoolName:
    num_entries = num_output_entries
    if reply.repeats_prompt:
        for request in reply.generation.choices:
            num_entries += len(request.prompt) * (1 + (request.prompt_logprobs or 0))
    return "huge" if num_entries >= _HUGE_REPLY_ENTRIES else "quick"


class Exchange:
    """The handler of a generating route. It is plain ASGI so that one call spans a request, to its last byte."""

    def __init__(
        self,
        request_type: type[ApiRequest],
        model: ServedModel,
        client: EngineClient,
        bodies: Bodies,
        lanes: Lanes,
        intake: ImageIntake,
        tracer: Tracer | None,
    ) -> None:
        self._request_type = request_type
        self._model = model
        self._client = client
        self._bodies = bodies
        self._thread_pools = lanes
        self._intake = intake
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._client.capacity.draining:
            refusal = RequestError(DRAINING, 503)
            # A drain waits for traces, so clients that keep retrying must add none.
            RequestRecord(scope, self._client, tracer=None).fail(refusal)
            raise refusal
        record = RequestRecord(scope, self._client, self._tracer)
        self._client.open_requests += 1
        try:
            with self._bodies.upload() as upload:
                with _counting_cancellation(record):
                    await self._bodies.read(Request(scope, receive), upload)
                with suppress(ClientDisconnect):
                    await while_connected(receive, self._answer(upload, record, scope, receive, send))
        except ClientDisconnect:
            raise
        except Exception as error:
            record.fail(_as_request_error(error))
            raise
        finally:
            self._client.open_requests -= 1

    async def _answer(self, upload: Upload, record: RequestRecord, scope: Scope, receive: Receive, send: Send) -> None:
        record.started_s = time.monotonic()
        images = RequestImages(self._model)
        with _counting_cancellation(record):
            reply, is_streamed = await self._intake.prepare(
                images, partial(self._prepare, upload, record, images), partial(self._bodies.reserve_more, upload)
            )
        self._bodies.drop_content(upload, has_images=bool(images.files))
        record.begin(reply.generation)
        if not self._client.capacity.decodes and any(request.max_tokens > 1 for request in reply.generation.choices):
            raise RequestError(_NO_DECODE, 503)
        if is_streamed:
            await self._stream_reply(reply, EventStream(send), record)
        else:
            body = await self._whole_reply(reply, record)
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _prepare(self, upload: Upload, record: RequestRecord, images: RequestImages) -> _Prepared:
        """Parses, renders and tokenises a request, wherever that holds up other requests least.

        The queue may fill while this waits for a thread, so each step first looks at the queue.
        """
        self._check_queue_before_parsing(upload, record)
        if lane_of(upload.content) == "huge":
            return await self._prepare_on_thread("huge", upload, record, images)
        with suppress(NotCachedError), cached_only():
            return await self._prepare_with_cached_grammars(upload, record, images)
        # It has a new grammar, so it starts again on the threads that may wait for the compiler.
        return await self._prepare_on_thread("grammar", upload, record, images)

    async def _prepare_with_cached_grammars(
        self, upload: Upload, record: RequestRecord, images: RequestImages
    ) -> _Prepared:
        if not self._thread_pools.suits_the_loop(upload.content):
            return await self._prepare_on_thread("slow", upload, record, images)
        with self._thread_pools.on_the_loop():
            api_request = self._parse(upload, record, images)
            if not api_request.has_schemas and (len(upload.content) <= SHORT_BYTES or api_request.is_light):
                return self._build_reply(api_request, record)
        self._client.check_queue(record.caller.key, api_request.priority)
        pool_name: ThreadPoolName = "slow" if api_request.has_schemas else "quick"
        return await self._thread_pools.run(pool_name, partial(self._build_reply, api_request, record))

    async def _prepare_on_thread(
        self, pool_name: ThreadPoolName, upload: Upload, record: RequestRecord, images: RequestImages
    ) -> _Prepared:
        """One job does it all: a parsed body is many times its size, so those must not pile up between two jobs."""
        return await self._thread_pools.run(
            pool_name, lambda: self._build_reply(self._parse(upload, record, images), record)
        )

    def _check_queue_before_parsing(self, upload: Upload, record: RequestRecord) -> None:
        """A body that never mentions a priority has the default one."""
        if self._client.capacity.full_queue and b'"priority"' not in upload.content:
            self._client.check_queue(record.caller.key, record.caller.allowed_priority(0))

    def _parse(self, upload: Upload, record: RequestRecord, images: RequestImages) -> ApiRequest:
        self._check_queue_before_parsing(upload, record)
        api_request = self._request_type.parse(upload.content)
        api_request.priority = record.caller.allowed_priority(api_request.priority)
        api_request.keep_images_in(images)
        return api_request

    def _build_reply(self, api_request: ApiRequest, record: RequestRecord) -> _Prepared:
        self._client.check_queue(record.caller.key, api_request.priority)
        max_model_len = self._client.capacity.max_model_len
        if max_model_len is None:
            raise RequestError(NOT_READY, 503)
        api_request.keep_cache_for(record.caller.cache_owner)
        api_request.schedule_as(record.caller.key)
        api_request.identify_as(record.id)
        reply = api_request.reply(self._model, max_model_len)
        check_expanded_size(reply, api_request.prompt_field)
        return _Prepared(reply, api_request.stream)

    async def _whole_reply(self, reply: Reply, record: RequestRecord) -> bytes:
        collector = OutputCollector(len(reply.generation.choices), reply.reports_tokens)

        async def collect(index: int, piece: Piece) -> None:
            collector.add(index, piece)

        def build_body() -> Json:
            return reply.whole(collector.choices())

        with _counting_cancellation(record):
            await self._generate(reply.generation, record, collect)
            if reply.repeats_prompt or max(collector.num_tokens, collector.num_entries) >= _LONG_REPLY_ENTRIES:
                pool_name = _thread_pool_for_reply(reply, collector.num_entries)
                encoded = await self._thread_pools.run(pool_name, lambda: write_long_json(build_body()))
            else:
                encoded = msgspec.json.encode(build_body())
        self._count_usage(reply, record)
        return encoded

    async def _stream_reply(self, reply: Reply, stream: EventStream, record: RequestRecord) -> None:
        async def write(index: int, piece: Piece) -> None:
            if reply.repeats_prompt and piece.is_first:
                pool_name = _thread_pool_for_reply(reply)
                await stream.write(await self._thread_pools.run(pool_name, partial(reply.events, index, piece)))
            elif events := reply.events(index, piece):
                await stream.write(events)

        keeping_alive = asyncio.ensure_future(stream.keep_alive(reply))
        try:
            with _counting_cancellation(record):
                await self._generate(reply.generation, record, write, on_admission=stream.begin)
            last_events = reply.final_events()
            self._count_usage(reply, record)
        except Exception as error:
            if not stream.has_begun:
                raise
            if not isinstance(error, RequestError):
                logger.exception("Failed to stream %s", reply.generation.id)
            record.fail(_as_request_error(error))
            last_events = reply.error_events(_as_request_error(error))
        finally:
            keeping_alive.cancel()
        await stream.write(last_events, is_last=True)

    async def _generate(
        self,
        generation: Generation,
        record: RequestRecord,
        on_piece: Callable[[int, Piece], Awaitable[None]],
        on_admission: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Runs all choices, and calls `on_piece` with a choice's index and each of its pieces. One failure ends all."""

        canvas_of = partial(self._intake.canvas, generation.images) if generation.images else None

        async def run_choice(index: int, seat: Seat | None) -> None:
            timeline = record.timelines[index]
            async with self._client.generate(generation.choices[index], timeline, seat, canvas_of) as stream:
                if on_admission:
                    await on_admission()
                last_piece_s = record.started_s
                async for piece in pieces(generation, stream, self._model.tokenizer):
                    now_s = time.monotonic()
                    self._observe_latency(piece, now_s - last_piece_s)
                    last_piece_s, timeline.finish_reason = now_s, piece.finish_reason
                    await on_piece(index, piece)

        with self._seated(generation, record.caller) as seat:
            if len(generation.choices) == 1:
                await run_choice(0, seat)
                return
            try:
                async with asyncio.TaskGroup() as group:
                    for index in range(len(generation.choices)):
                        group.create_task(run_choice(index, seat))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    @contextmanager
    def _seated(self, generation: Generation, caller: Caller) -> Iterator[Seat | None]:
        """It ends before the reply does, so that a client at its limit can send its next request at once."""
        if caller.max_requests is None:
            yield None
            return
        seat = Seat(generation.choices[0].id, caller.name, caller.max_requests)
        try:
            yield seat
        finally:
            self._client.vacate(seat)

    def _observe_latency(self, piece: Piece, waited_s: float) -> None:
        """Tokens that are read together share the wait for them. Those that come with the first took no time."""
        counters, num_tokens = self._client.counters, len(piece.tokens)
        if not piece.is_first:
            counters.observe("inter_token", waited_s / num_tokens, num_tokens)
            return
        counters.observe("time_to_first_token", waited_s)
        if num_tokens > 1:
            counters.observe("inter_token", 0.0, num_tokens - 1)

    def _count_usage(self, reply: Reply, record: RequestRecord) -> None:
        """Reports it ahead of the reply's last bytes, so that a client that has its reply finds it in /metrics."""
        record.complete(reply.usage())
        self._client.report()
