"""One request's tokens as its client sees them, however many attempts it takes to make them."""

import asyncio
import zlib
from array import array
from collections.abc import Iterator

from msgspec.structs import replace

from glm_ray.config.settings import Role
from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Reserve
from glm_ray.ipc.requests import Request, Token

_FORGIVING_TOKENS = 32  # an attempt that made so many was not what killed the replicas before it
# Requests that died together are split up, by their failures in a row, so that only a killer uses up its tries.
_MAX_SUSPECTS = {2: 16, 3: 1}


def _fingerprints(request: Request) -> Iterator[tuple[int, int]]:
    """Of its first 16, 32, 48, 64, 96, 128, ... tokens, for Admission to route by."""
    data, start, checksum = memoryview(array("I", request.prompt)), 0, zlib.crc32(request.cache_salt)
    while (stop := start + max(16, 1 << start.bit_length() >> 2)) <= len(data):
        start, checksum = stop, zlib.crc32(data[start:stop], checksum)
        yield stop, checksum


class TokenStream:
    """A replay's prompt ends with the output so far. Sampling noise depends on the position, so it goes on the same."""

    def __init__(self, request: Request, priority: int) -> None:
        self.admitted = False  # at least once
        self.replicas: dict[Role, str] | None = None  # that hold something for this attempt; None until it is granted
        self.failures = 0  # in a row
        self.error: RequestError | None = None
        self._request, self._priority = request, priority
        self._output: list[int] = []
        self._cached_tokens = self._attempts = 0
        self._joules = self._earlier_joules = 0.0
        self._saw_death = False  # among its failures in a row
        self._unread: list[Token] = []
        self._changed = asyncio.Event()
        self.begin_attempt()

    @property
    def _num_in_attempt(self) -> int:
        return len(self._output) - (self._request.max_tokens - self.attempt.max_tokens)

    def begin_attempt(self, after_death: bool = False) -> None:
        """Each has its own id, so that nothing late from the one before is taken for its own."""
        request, output = self._request, self._output
        if self._attempts:
            self.failures = 1 if self._num_in_attempt >= _FORGIVING_TOKENS else self.failures + 1
            rest = request.max_tokens - len(output)
            request = replace(
                request,
                id=f"{request.id}/{self._attempts}",
                prompt=request.prompt + output,
                max_tokens=rest,
                prompt_logprobs=None if output else request.prompt_logprobs,
                replayed_tokens=len(output),
            )
        self.attempt: Request = request
        self._earlier_joules = self._joules
        self.replicas, self._attempts = None, self._attempts + 1
        prefixes = list(_fingerprints(request))
        self._saw_death = after_death or (self._saw_death and self.failures > 1)
        most_suspects = _MAX_SUSPECTS.get(self.failures) if self._saw_death else None
        self.wish = Reserve(
            request.id, len(request.prompt), request.max_tokens, self._priority, self.admitted, prefixes, most_suspects
        )

    def clear_of_suspicion(self) -> bool:
        """True once, when a suspect has made enough tokens."""
        if is_cleared := bool(self.wish.most_suspects) and self._num_in_attempt >= _FORGIVING_TOKENS:
            self.wish = replace(self.wish, most_suspects=None)
        return is_cleared

    async def read(self) -> list[Token]:
        """All tokens since the last read, at least one. A slow reader gets fewer and larger batches."""
        while not self._unread:
            await self.wait()
        tokens, self._unread = self._unread, []
        return tokens

    async def wait(self) -> None:
        if self.error:
            raise self.error
        self._changed.clear()
        await self._changed.wait()

    def grant(self, replicas: dict[Role, str]) -> None:
        self.admitted, self.replicas = True, replicas
        self._changed.set()

    def put(self, token: Token) -> None:
        if token.index != self._num_in_attempt or self.error:  # both replicas send an attempt's first token
            return
        if not self._output:
            self._cached_tokens = token.cached_tokens
        self._joules = self._earlier_joules + token.joules
        if self._attempts > 1:
            token = replace(token, index=len(self._output), cached_tokens=self._cached_tokens, joules=self._joules)
        self._output.append(token.token_id)
        self._unread.append(token)
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self._changed.set()
