"""Times cached turns and a running stream behind a long cold prompt, on a server that is already running.

    python -m benchmarks.short_turns URL [--rounds N] [--idle-seconds SECONDS] [--cold-tokens N] ...

First it leaves the server idle, and times a cold prompt alone. Then each round caches a session's history, starts a
stream, and sends a new cold prompt. A turn follows in each third of the time that the prompt took alone, at a moment
that is random but the same share of that time in every run. Each is the history and new tokens of its own, and waits
for no other. All but the stream ask for one token. `benchmarks.slice_server` starts a server for it.
"""

import argparse
import asyncio
import math
import random
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, fields
from itertools import pairwise

from benchmarks import report
from glm_ray.errors import CommandError
from glm_ray.tools.bench.bench import Bench
from glm_ray.tools.bench.server import Server, Streamed, key_from_environment

_TURNS = 3
_STREAM_PROMPT_TOKENS = 16
_READY_TIMEOUT_S = 600
_POLL_PERIOD_S = 0.01


@dataclass(frozen=True)
class Sizes:
    cold_tokens: int = 128 * 1024
    history_tokens: int = 64 * 1024
    turn_tokens: int = 1024
    stream_tokens: int = 32 * 1024  # the most that it may need: it is ended with its round

    @property
    def longest_request_tokens(self) -> int:
        turn_tokens = self.history_tokens + self.turn_tokens
        return max(self.cold_tokens + 1, turn_tokens + 1, _STREAM_PROMPT_TOKENS + self.stream_tokens)


@dataclass(frozen=True)
class Round:
    cold: Streamed
    turns: list[Streamed]
    stream: Streamed

    @property
    def longest_gap_s(self) -> float:
        """Of the stream's gaps that overlap the time from sending the cold prompt to its token."""
        start_s, end_s = self.cold.sent_at_s, self.cold.arrivals_s[0]
        gaps = pairwise(self.stream.arrivals_s)
        return max(later_s - earlier_s for earlier_s, later_s in gaps if later_s > start_s and earlier_s < end_s)


async def _first_token(bench: Bench, prompt: list[int], after_s: float = 0) -> Streamed:
    await asyncio.sleep(after_s)
    reply = await bench.server.stream(bench.model.id, prompt, 1)
    if reply.error:
        raise CommandError(f"A prompt of {len(prompt)} tokens failed: {reply.error}")
    return reply


@asynccontextmanager
async def _running_stream(bench: Bench, output_tokens: int) -> AsyncIterator[Streamed]:
    """It has an event before the block and another after it, so that no gap is cut short."""
    stream, prompt = Streamed(time.perf_counter()), bench.prompts.cold(_STREAM_PROMPT_TOKENS)
    request = asyncio.create_task(
        bench.server.stream_into(stream, bench.model.id, prompt, output_tokens, with_token_ids=True)
    )

    async def next_event() -> None:
        events = len(stream.arrivals_s)
        while len(stream.arrivals_s) == events:
            if request.done():
                raise CommandError(f"The stream ended before its round: {stream.error or 'raise --stream-tokens.'}")
            await asyncio.sleep(_POLL_PERIOD_S)

    try:
        await next_event()
        yield stream
        await next_event()
    finally:
        request.cancel()
        await asyncio.wait([request])


async def _play(bench: Bench, sizes: Sizes, history: list[int], moments_s: list[float]) -> Round:
    cold_prompt = bench.prompts.cold(sizes.cold_tokens)
    turn_prompts = [history + bench.prompts.cold(sizes.turn_tokens) for _ in moments_s]
    await _first_token(bench, history)  # in every round, since the last cold prompt may have pushed it off the GPU
    async with _running_stream(bench, sizes.stream_tokens) as stream:
        requests = zip([cold_prompt, *turn_prompts], [0, *moments_s], strict=True)
        cold, *turns = await asyncio.gather(*(_first_token(bench, prompt, after_s) for prompt, after_s in requests))
    return Round(cold, turns, stream)


def _describe(reply: Streamed) -> str:
    cached = "an unknown number" if reply.usage.cached_tokens is None else reply.usage.cached_tokens
    return f"TTFT {reply.ttft_s:.3f} s, {cached} of {reply.usage.prompt_tokens} tokens cached"


def _show_round(number: int, played: Round, alone_s: float) -> None:
    cold = played.cold
    print(f"Round {number}")
    for turn in played.turns:
        remark = " (the cold prompt had ended)" if turn.sent_at_s > cold.arrivals_s[0] else ""
        print(f"  turn at {turn.sent_at_s - cold.sent_at_s:.2f} s: {_describe(turn)}{remark}")
    print(f"  the stream's longest gap: {played.longest_gap_s:.3f} s")
    print(f"  cold prompt: {_describe(cold)}, {cold.ttft_s / alone_s:.2f} times as long as alone", flush=True)


def _show_summary(rounds: list[Round], alone_s: float) -> None:
    report.heading("behind a cold prompt", "as named")
    report.row("a turn's TTFT, s", [turn.ttft_s for played in rounds for turn in played.turns])
    report.row("the stream's longest gap, s", [played.longest_gap_s for played in rounds])
    report.row("the cold prompt's TTFT, s", [played.cold.ttft_s for played in rounds])
    report.row("the same, over its TTFT alone", [played.cold.ttft_s / alone_s for played in rounds])


async def measure(url: str, sizes: Sizes, rounds: int, idle_s: float) -> None:
    async with Server(url, key_from_environment()) as server:
        bench = await Bench.open(server, None, _READY_TIMEOUT_S)
        if (limit := bench.model.max_model_len) and (longest := sizes.longest_request_tokens) > limit:
            raise CommandError(f"A request of {longest} tokens exceeds max_model_len ({limit}). Lower the sizes.")
        print(f"Leaving the server idle for {idle_s:g} s", flush=True)
        alone = await _first_token(bench, bench.prompts.cold(sizes.cold_tokens), idle_s)
        print(f"Cold prompt alone: {_describe(alone)}", flush=True)
        history, jitter = bench.prompts.cold(sizes.history_tokens), random.Random(0)
        played = []
        for number in range(1, rounds + 1):
            moments_s = [alone.ttft_s * (part + jitter.uniform(0.1, 0.9)) / _TURNS for part in range(_TURNS)]
            played.append(await _play(bench, sizes, history, moments_s))
            _show_round(number, played[-1], alone.ttft_s)
        _show_summary(played, alone.ttft_s)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number above zero, not {text!r}")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", metavar="URL")
    parser.add_argument("--rounds", type=_count, default=3, help="default: %(default)s")
    parser.add_argument("--idle-seconds", type=float, default=61, help="before the prompt alone; default: %(default)s")
    for size in fields(Sizes):
        option = f"--{size.name.replace('_', '-')}"
        parser.add_argument(option, type=_count, default=size.default, metavar="N", help="default: %(default)s")
    arguments = vars(parser.parse_args())
    url, rounds, idle_s = (arguments.pop(name) for name in ("url", "rounds", "idle_seconds"))
    if not 0 <= idle_s < math.inf:
        parser.error(f"--idle-seconds should be zero or more, not {idle_s}")
    try:
        asyncio.run(measure(url, Sizes(**arguments), rounds, idle_s))
    except CommandError as error:
        sys.exit(str(error))
