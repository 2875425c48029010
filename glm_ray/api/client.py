"""An ingress's side of a request: get a reservation, submit, receive tokens, replay, and give everything back."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from msgspec.structs import replace

from glm_ray.api.stream import TokenStream
from glm_ray.api.timeline import Timeline
from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Capacity, Cleared, Grant, OpenRequests, Refusal, Restore, Seat, Unreserve, Vacate
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.requests import Abort, Failed, Request, Submit, Token
from glm_ray.ipc.transport import Send
from glm_ray.log import logger

# Before each replay in a row. Admission hears of a death a little later than an ingress does.
_DELAYS_AFTER_DEATH_S = (0.5, 2.0, 4.0)
_DELAYS_AFTER_FAILURE_S = (0.1, 0.1, 0.1)
ADMISSION_TIMEOUT_S = 120.0

Later = Callable[[float, Callable[[], None]], object]
CanvasOf = Callable[[bytes], Awaitable[bytes]]  # from an image's digest


def _on_the_loop(delay_s: float, call: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(delay_s, call)


class EngineClient:
    def __init__(self, send: Send, later: Later = _on_the_loop) -> None:
        self.admission: str | None = None
        self.capacity = Capacity(None)
        self.counters = Counters()
        self.open_requests = 0
        self.unflushed_traces = 0  # it confirms a drain only when there are none
        self._reported_open = OpenRequests(0)
        self._send, self._later = send, later
        self._streams: dict[str, TokenStream] = {}  # by the id of the attempt under way
        self._delayed_replays: set[str] = set()  # replays that have not asked for room yet
        self._canvas_sources: dict[TokenStream, CanvasOf] = {}  # of the requests that have images
        self._pixel_answers: dict[str, list[asyncio.Task[None]]] = {}  # by the id of the attempt that wants them
        self._connections = 0

    def connect(self, admission: str) -> None:
        """A new Admission is told what was granted before, and then what still waits."""
        self.admission, self._connections = admission, self._connections + 1
        self._reported_open = OpenRequests(0)
        self._send(admission, Hello())
        for stream in self._streams.values():
            if stream.replicas:
                self._send(admission, Restore(stream.reservation, dict(stream.replicas)))
        for request_id in [request_id for request_id in self._streams if request_id not in self._delayed_replays]:
            self._reserve(request_id)

    def report(self) -> None:
        """Sends the counters, or keeps them for the next Admission. No request is counted before it shows as open."""
        open_requests = OpenRequests(self.open_requests, self.capacity.draining and not self.unflushed_traces)
        if self.admission and open_requests != self._reported_open:
            self._reported_open = open_requests
            self._send(self.admission, open_requests)
        if self.admission and self.counters:
            self._send(self.admission, self.counters.take())

    def check_queue(self, key: bytes, priority: int) -> None:
        """Refuses what would find no place in the queue, before any work is spent on it. Any thread may call this."""
        if (full := self.capacity.full_queue) and priority >= full.priorities_to_beat.get(key, math.inf):
            raise RequestError(full.reason, 429, cause="queue_full")

    @asynccontextmanager
    async def generate(
        self,
        request: Request,
        timeline: Timeline | None = None,
        seat: Seat | None = None,
        canvas_of: CanvasOf | None = None,
    ) -> AsyncIterator[TokenStream]:
        """Enters once the request is admitted. However it is left, all that it held is freed, but for its seat."""
        stream = self._streams[request.id] = TokenStream(request, timeline, seat)
        if canvas_of:
            self._canvas_sources[stream] = canvas_of
        try:
            if self.admission is None:
                self._queue_here(stream)
            self._reserve(request.id)
            while not stream.admitted:
                await stream.wait()
            yield stream
        finally:
            self._canvas_sources.pop(stream, None)
            stream.note_end_of_attempt()
            self._end_attempt(stream, payer="" if stream.timeline.output_tokens else stream.timeline.payer)

    def vacate(self, seat: Seat) -> None:
        self._tell_admission(Vacate(seat.id))

    def handle(self, sender: str, message: Message) -> None:
        if isinstance(message, Token | Grant | Refusal | Failed):
            if stream := self._streams.get(message.request_id):
                self._update(stream, sender, message)
            elif isinstance(message, Token) and not message.finish_reason:
                self._send(sender, Abort(message.request_id))  # the first Abort overtook the KV transfer
        elif isinstance(message, WantPixels):
            if stream := self._streams.get(message.request_id):
                answer = asyncio.ensure_future(self._send_pixels(stream, sender, message))
                self._pixel_answers.setdefault(message.request_id, []).append(answer)
        elif isinstance(message, Capacity):
            # A new Admission may not have heard from the replicas yet.
            self.capacity = replace(message, max_model_len=message.max_model_len or self.capacity.max_model_len)
        elif isinstance(message, PeerLost):
            self._lose(sender)

    async def _send_pixels(self, stream: TokenStream, replica: str, wanted: WantPixels) -> None:
        """The replica would wait for ever, so a failure ends the request."""
        try:
            canvas = await self._canvas_sources[stream](wanted.digest)
            self._send(replica, Pixels(wanted.request_id, wanted.digest, canvas))
        except Exception as error:
            logger.error("Failed to decode an image of %s again: %s", wanted.request_id, type(error).__name__)
            stream.fail(RequestError(f"The server failed with {type(error).__name__} while decoding an image.", 500))

    def _queue_here(self, stream: TokenStream) -> None:
        """Until Admission is back, this ingress keeps the queue's bounds."""
        max_queued, limit_s = self.capacity.max_queued_requests, self.capacity.max_queue_seconds
        if sum(not other.admitted for other in self._streams.values()) > max_queued:
            message = f"The queue is full (max_queued_requests: {max_queued}): Admission is being replaced."
            raise RequestError(message, 429, cause="queue_full")

        def give_up() -> None:
            if not stream.admitted:
                message = f"This request waited longer than max_queue_seconds ({limit_s:g}): Admission was replaced."
                stream.fail(RequestError(message, 503, cause="queue_timeout"))

        self._later(limit_s, give_up)

    def _reserve(self, request_id: str) -> None:
        """Asks Admission for room, unless the attempt has ended or has been granted some."""
        self._delayed_replays.discard(request_id)
        stream = self._streams.get(request_id)
        if stream and stream.replicas is None and not stream.error:
            self._tell_admission(stream.reservation)
            if self.admission is None:
                self._later(ADMISSION_TIMEOUT_S, partial(self._stop_waiting, self._connections))

    def _tell_admission(self, message: Message) -> None:
        if self.admission:
            self._send(self.admission, message)

    def _update(self, stream: TokenStream, sender: str, message: Token | Grant | Refusal | Failed) -> None:
        match message:
            case Token() if stream.replicas:
                stream.put(message)
                if stream.clear_of_suspicion():
                    self._tell_admission(Cleared(message.request_id))
                if message.finish_reason:
                    stream.note_end_of_attempt()
                    stream.replicas = {}
                    return
                if message.index == 0:
                    if "prefill" in stream.replicas:
                        stream.note_phase("transfer")
                    if sender == stream.replicas.get("decode"):
                        stream.note_phase("decode")
                if "prefill" in stream.replicas and sender == stream.replicas.get("decode"):
                    del stream.replicas["prefill"]
                    self._tell_admission(Unreserve(message.request_id, only_prefill=True))
            case Grant(_, addresses, max_tokens, replica_ids) if sender == self.admission and stream.replicas is None:
                request = replace(stream.attempt, max_tokens=max_tokens) if max_tokens else stream.attempt
                if "prefill" in addresses:
                    if "decode" in addresses:  # it could die after the KV transfer, and before its first message
                        self._send(addresses["decode"], Hello())
                    self._send(addresses["prefill"], Submit(request, addresses.get("decode")))
                else:
                    self._send(addresses["decode"], Submit(request))
                # This comes last, so that the loop sends the prompt before the reply's headers.
                stream.grant(addresses, replica_ids)
            case Refusal(_, status, reason, cause):
                stream.fail(RequestError(reason, status, cause=cause))
            case Failed(_, reason, by_death, is_preempted) if stream.replicas:
                self._replay(stream, reason, by_death, is_failure=not is_preempted)

    def _replay(self, stream: TokenStream, reason: str, after_death: bool, is_failure: bool = True) -> None:
        delays_s = _DELAYS_AFTER_DEATH_S if after_death else _DELAYS_AFTER_FAILURE_S
        stream.note_end_of_attempt(failure=reason)
        # A suspect keeps its place for a while, or the next one would be sent to the replica that it has just killed.
        self._end_attempt(stream, _DELAYS_AFTER_DEATH_S[1] if stream.reservation.max_suspects else 0)
        stream.begin_attempt(after_death, is_failure)
        self._streams[stream.attempt.id] = stream
        if stream.failures > len(delays_s):
            message = f"The request was tried {stream.failures} times. The last time, {reason}."
            stream.timeline.attempts.pop()  # it is never made
            stream.fail(RequestError(message, 503, cause="replays_exhausted"))
        else:
            self.counters.add("replays")
            logger.warning("Replaying as %s, because %s.", stream.attempt.id, reason)
            self._delayed_replays.add(stream.attempt.id)
            self._later(delays_s[stream.failures - 1] if is_failure else 0, partial(self._reserve, stream.attempt.id))

    def _end_attempt(self, stream: TokenStream, hold_s: float = 0, payer: str = "") -> None:
        del self._streams[stream.attempt.id]
        for answer in self._pixel_answers.pop(stream.attempt.id, ()):
            answer.cancel()
        replicas = stream.replicas or {}
        for role, replica in replicas.items():
            has_the_prompt = role == "prefill" or "prefill" not in replicas
            self._send(replica, Abort(stream.attempt.id, payer if has_the_prompt else ""))
        unreserve = partial(self._tell_admission, Unreserve(stream.attempt.id))
        if hold_s:
            self._later(hold_s, unreserve)
        else:
            unreserve()

    def _lose(self, peer: str) -> None:
        if peer == self.admission:
            self.admission, self.capacity = None, replace(self.capacity, lacks_a_pool=True, full_queue=None)
            self._later(ADMISSION_TIMEOUT_S, partial(self._stop_waiting, self._connections))
        for stream in list(self._streams.values()):
            if role := next((role for role, replica in (stream.replicas or {}).items() if replica == peer), None):
                self._replay(stream, f"its {role} replica died", after_death=True)

    def _stop_waiting(self, connections: int) -> None:
        """Admission keeps the deadlines of those that wait, unless it is gone itself."""
        if connections != self._connections:  # a new Admission has connected since this timer was set
            return
        for stream in self._streams.values():
            if stream.replicas is None:
                stream.fail(RequestError(f"Admission died, and was not back in {ADMISSION_TIMEOUT_S:g} s.", 503))
