"""Agents' sessions: what each turn sends, and when."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass

from glm_ray.errors import CommandError
from glm_ray.integers import cdiv
from glm_ray.tools.bench.kinds import Send
from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.server import Streamed

_DEFAULT_TURNS = 5
_COLD_TURNS_AT_ONCE = 4  # enough to keep a server busy, and too few to time out in its queue
_ARRIVAL_OUTPUT_TOKENS = 16


@dataclass(frozen=True)
class SessionShape:
    system_tokens: int
    start_tokens: int  # the first prompt, with the system prompt
    session_tokens: int  # the last prompt and its reply stay within this
    turn_tokens: int  # what a later prompt adds after the previous reply
    output_tokens: int
    think_time_ms: int  # the mean
    cold_every_ms: int | None = None  # between the cold prompts that arrive during the later turns

    @property
    def later_turns(self) -> int:
        return (self.session_tokens - self.start_tokens - self.output_tokens) // (self.turn_tokens + self.output_tokens)

    @property
    def two_turns_tokens(self) -> int:
        return self.start_tokens + self.turn_tokens + 2 * self.output_tokens

    def check(self) -> None:
        if self.start_tokens <= self.system_tokens:
            raise CommandError(
                f"--start-tokens includes the system prompt, so it must be over --system-tokens ({self.system_tokens})."
            )
        if self.later_turns < 1:
            raise CommandError(
                f"--session-tokens ({self.session_tokens}) leaves no room for a second turn. Raise it to "
                f"{self.two_turns_tokens}, or lower --start-tokens, --system-tokens, --turn-tokens or --output-tokens."
            )

    def __str__(self) -> str:
        arrivals = f", cold every {self.cold_every_ms / 1000:g} s" if self.cold_every_ms else ""
        return (
            f"{self.start_tokens} to {self.session_tokens}, {self.system_tokens} shared, {self.turn_tokens} in, "
            f"{self.output_tokens} out, think {self.think_time_ms / 1000:g} s{arrivals}"
        )


def default_start_tokens(system_tokens: int, session_tokens: int, turn_tokens: int, output_tokens: int) -> int:
    """A few turns short of the end, where sessions need the most memory."""
    growth_tokens = _DEFAULT_TURNS * (turn_tokens + output_tokens)
    return max(session_tokens - output_tokens - growth_tokens, system_tokens + turn_tokens)


def is_late(reply: Streamed, ttft_limit_s: float) -> bool:
    return bool(reply.error) or reply.ttft_s >= ttft_limit_s


def late_turns_allowed(turns: int) -> int:
    """With more than this, the P90 by nearest rank is one of the late ones."""
    return turns - cdiv(9 * turns, 10)


class Sessions:
    """Each set has a new system prompt, so nothing that an earlier set left in a cache can help it.

    Once it stops, open requests still finish, so that the counters reconcile and the next set finds an idle server.
    """

    def __init__(self, shape: SessionShape, count: int, prompts: Prompts) -> None:
        self.arrivals: list[Streamed] = []  # the replies to the cold prompts that came during the later turns
        self._shape, self._prompts = shape, prompts
        self._system_prompt = prompts.cold(shape.system_tokens)
        self._histories: list[list[int]] = [[] for _ in range(count)]
        self._stopped = asyncio.Event()

    async def first_turns(self, send: Send) -> list[Streamed]:
        """Sends every session's cold prompt, unless one fails."""
        replies: list[Streamed] = []
        unopened = iter(self._histories)

        async def open_sessions() -> None:
            for history in unopened:
                if self._stopped.is_set():
                    return
                replies.append(await self._first_turn(send, history, self._shape.output_tokens))

        await asyncio.gather(*(open_sessions() for _ in range(_COLD_TURNS_AT_ONCE)))
        return replies

    async def later_turns(self, send: Send, give_up_at_ttft_s: float | None) -> list[Streamed]:
        """Stops at a failure, or as soon as no further turn could bring P90 TTFT under `give_up_at_ttft_s`.

        It returns the sessions' own replies, once those in `arrivals` have ended too.
        """
        replies: list[Streamed] = []
        late_replies: list[Streamed] = []
        allowed = late_turns_allowed(len(self._histories) * self._shape.later_turns)

        async def converse(number: int, history: list[int]) -> None:
            pauses = random.Random(number)  # Two runs that are compared get the same think times.
            for _ in range(self._shape.later_turns):
                await self._pause(pauses.uniform(0, 2 * self._shape.think_time_ms / 1000))
                if self._stopped.is_set():
                    return
                replies.append(
                    reply := await self._turn(send, history, self._shape.turn_tokens, self._shape.output_tokens)
                )
                if give_up_at_ttft_s is not None and is_late(reply, give_up_at_ttft_s):
                    late_replies.append(reply)
                if len(late_replies) > allowed:
                    self._stopped.set()

        async def converse_all() -> None:
            await asyncio.gather(*(converse(number, history) for number, history in enumerate(self._histories)))
            self._stopped.set()

        await asyncio.gather(converse_all(), self._send_arrivals(send))
        return replies

    async def _send_arrivals(self, send: Send) -> None:
        """One in the middle of each period, however many are still open."""
        if not self._shape.cold_every_ms:
            return
        loop, period_s = asyncio.get_running_loop(), self._shape.cold_every_ms / 1000
        output_tokens = min(_ARRIVAL_OUTPUT_TOKENS, self._shape.output_tokens)
        due_s = loop.time() + period_s / 2
        requests: list[asyncio.Task[Streamed]] = []
        while True:
            await self._pause(due_s - loop.time())
            if self._stopped.is_set():
                break
            requests.append(asyncio.create_task(self._first_turn(send, [], output_tokens)))
            due_s += period_s
        self.arrivals += await asyncio.gather(*requests)

    async def _first_turn(self, send: Send, history: list[int], output_tokens: int) -> Streamed:
        history += self._system_prompt
        return await self._turn(send, history, self._shape.start_tokens - len(history), output_tokens)

    async def _turn(self, send: Send, history: list[int], new_tokens: int, output_tokens: int) -> Streamed:
        history += self._prompts.cold(new_tokens)
        reply = await send(history, output_tokens)
        history += reply.token_ids
        if reply.error:
            self._stopped.set()
        return reply

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), seconds)
