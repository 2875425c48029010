"""One request's tokens as its client sees them, however many attempts it takes to make them."""

import asyncio
import time
import zlib
from array import array
from collections.abc import Iterator

from msgspec.structs import replace

from glm_ray.api.timeline import Attempt, PhaseName, Timeline
from glm_ray.config.settings import Role
from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Reserve, Seat
from glm_ray.ipc.images import fingerprint
from glm_ray.ipc.requests import Request, Token

# A request whose replicas keep dying is a suspect: it may be what kills them. The more failures in a row it has, the
# fewer suspects may share its replica, so that only the one at fault uses up its attempts.
_MAX_SUSPECTS_BY_FAILURES = {2: 16, 3: 1}
_TOKENS_THAT_CLEAR_A_SUSPECT = 32  # An attempt that made so many was not what killed the replicas before it.
_MIN_PREFIX_STEP_TOKENS = 16
_MAX_PREFIX_STEP_TOKENS = 1024  # A session is told from others with its system prompt once it has added this many.


def _prefix_fingerprints(request: Request) -> Iterator[tuple[int, int]]:
    """The length and checksum of the prompt's first 16, 32, 48, 64, 96, 128, ... tokens, for Admission to route by."""
    prompt = memoryview(array("I", request.prompt))
    length, checksum = 0, zlib.crc32(request.cache_salt)
    while True:
        next_power_of_two = 2 ** length.bit_length()
        step = min(max(_MIN_PREFIX_STEP_TOKENS, next_power_of_two // 4), _MAX_PREFIX_STEP_TOKENS)
        if length + step > len(prompt):
            return
        checksum = zlib.crc32(prompt[length : length + step], checksum)
        if request.images:
            checksum = zlib.crc32(fingerprint(request.images, length, length + step), checksum)
        length += step
        yield length, checksum


class TokenStream:
    """When an attempt fails, the next one replays the request: its prompt ends with the output so far.

    Sampling noise depends only on the seed and the position, so a replay goes on as the first attempt would have.
    """

    def __init__(self, request: Request, timeline: Timeline | None = None, seat: Seat | None = None) -> None:
        self.timeline = timeline or Timeline()
        self.timeline.attempts.append(Attempt({"queue": time.monotonic()}))
        self.admitted = False  # at least once
        self.replicas: dict[Role, str] | None = None  # that hold something for this attempt; None until it is granted
        self.failures = 0  # in a row
        self.error: RequestError | None = None
        self._request, self._seat = request, seat
        self._output_ids: list[int] = []
        self._num_replays = 0
        self._num_replayed_tokens = 0  # of the output, which earlier attempts made
        self._joules_before_attempt = 0.0
        self._has_seen_a_death = False  # among its failures in a row
        self._unread: list[Token] = []
        self._changed = asyncio.Event()
        self.attempt = request
        self.reservation = self._reservation_for_attempt()

    @property
    def _num_tokens_in_attempt(self) -> int:
        return len(self._output_ids) - self._num_replayed_tokens

    def begin_attempt(self, after_death: bool = False, is_failure: bool = True) -> None:
        """Begins a replay. It has its own id, so that nothing late from the attempt before is mistaken for its own."""
        if self._num_tokens_in_attempt >= _TOKENS_THAT_CLEAR_A_SUSPECT:
            self.failures, self._has_seen_a_death = 0, False
        if is_failure:
            self.failures += 1
        if after_death:
            self._has_seen_a_death = True

        request, output_ids = self._request, self._output_ids
        self._num_replays += 1
        self._num_replayed_tokens = len(output_ids)
        self._joules_before_attempt = self.timeline.joules
        self.timeline.attempts.append(Attempt({"queue": time.monotonic()}))
        self.replicas = None
        self.attempt = replace(
            request,
            id=f"{request.id}/{self._num_replays}",
            prompt=request.prompt + output_ids,
            max_tokens=request.max_tokens - len(output_ids),
            prompt_logprobs=None if output_ids else request.prompt_logprobs,  # The first token has brought them.
            replayed_tokens=len(output_ids),
        )
        self.reservation = self._reservation_for_attempt()

    def _reservation_for_attempt(self) -> Reserve:
        return Reserve(
            request_id=self.attempt.id,
            prompt_tokens=len(self.attempt.prompt),
            max_tokens=self.attempt.max_tokens,
            priority=self.attempt.priority,
            is_replay=self.admitted,
            # A prompt that is scored takes nothing from the cache.
            prefixes=list(_prefix_fingerprints(self.attempt)) if self.attempt.prompt_logprobs is None else [],
            max_suspects=_MAX_SUSPECTS_BY_FAILURES.get(self.failures) if self._has_seen_a_death else None,
            key=self.attempt.key,
            seat=self._seat,
        )

    def clear_of_suspicion(self) -> bool:
        """True once, when a suspect has made enough tokens."""
        if not self.reservation.max_suspects or self._num_tokens_in_attempt < _TOKENS_THAT_CLEAR_A_SUSPECT:
            return False
        self.reservation = replace(self.reservation, max_suspects=None)
        return True

    async def read(self) -> list[Token]:
        """All tokens since the last read, at least one. A slow reader gets fewer and larger batches."""
        while not self._unread:
            await self.wait()
        tokens, self._unread = self._unread, []
        return tokens

    async def wait(self) -> None:
        """Returns after the next grant, token or failure. Raises the stream's error if it already has one."""
        if self.error:
            raise self.error
        self._changed.clear()
        await self._changed.wait()

    def note_phase(self, name: PhaseName) -> None:
        self.timeline.attempts[-1].starts_s.setdefault(name, time.monotonic())

    def note_end_of_attempt(self, failure: str | None = None) -> None:
        if (attempt := self.timeline.attempts[-1]).ended_s is None:
            attempt.ended_s, attempt.failure = time.monotonic(), failure

    def grant(self, replicas: dict[Role, str], replica_ids: dict[Role, str]) -> None:
        self.timeline.attempts[-1].replica_ids = replica_ids
        self.note_phase("prefill")
        self.admitted = True
        self.replicas = replicas
        self._changed.set()

    def put(self, token: Token) -> None:
        # Prefill and decode both send an attempt's first token, so it may come twice.
        if token.index != self._num_tokens_in_attempt or self.error:
            return
        timeline = self.timeline
        if not self._output_ids:
            timeline.first_token_s = time.monotonic()
            timeline.cached_tokens, timeline.host_cached_tokens = token.cached_tokens, token.host_cached_tokens
        timeline.joules = joules = self._joules_before_attempt + token.joules
        if self._num_replays:
            token = replace(token, index=timeline.output_tokens, cached_tokens=timeline.cached_tokens, joules=joules)
        timeline.output_tokens += 1
        self._output_ids.append(token.token_id)
        self._unread.append(token)
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self._changed.set()
