"""The benchmarks: what one round of each sends, and the figures that it yields."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from glm_ray.tools.bench.prompts import Prompts
from glm_ray.tools.bench.server import Streamed

Send = Callable[[list[int], int], Awaitable[Streamed]]
Figures = dict[str, float]
_STREAM_PROMPT_TOKENS = 16


def tpots_s(replies: list[Streamed]) -> list[float]:
    return [tpot_s for reply in replies if (tpot_s := reply.tpot_s)]


def _gaps_s(replies: list[Streamed]) -> list[float]:
    return [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals_s)]


def _stream_rate(name: str, replies: list[Streamed]) -> Figures:
    return {name: 1 / float(np.median(seconds))} if (seconds := tpots_s(replies)) else {}


def elapsed_s(replies: list[Streamed]) -> float:
    """From the first request to the last token."""
    return max(reply.arrivals_s[-1] for reply in replies) - min(reply.sent_at_s for reply in replies)


def _throughput(replies: list[Streamed]) -> float:
    return sum(reply.usage.completion_tokens for reply in replies) / elapsed_s(replies)


def _distribution(name: str, seconds: list[float]) -> Figures:
    if not seconds:
        return {}
    summary = {"mean": np.mean(seconds), "median": np.median(seconds), "p99": np.percentile(seconds, 99)}
    return {f"{name}_{statistic}_ms": 1000 * float(value) for statistic, value in summary.items()}


@dataclass(frozen=True)
class Workload:
    kind: ClassVar[str]
    prompt_tokens: int
    output_tokens: int
    concurrency: int = 1

    @property
    def name(self) -> str:
        """Cells of equal name can be compared."""
        return f"{self.kind} {self.concurrency} x ({self.prompt_tokens} in, {self.output_tokens} out)"

    async def round(self, send: Send, prompts: Prompts) -> list[Streamed]:
        batch = [prompts.cold(self.prompt_tokens) for _ in range(self.concurrency)]
        return await asyncio.gather(*(send(prompt, self.output_tokens) for prompt in batch))

    def figures(self, replies: list[Streamed]) -> Figures:
        """The figures of a round in which no request failed."""
        raise NotImplementedError


class Frontier(Workload):
    kind = "frontier"

    async def round(self, send: Send, prompts: Prompts) -> list[Streamed]:
        prompt = prompts.cold(self.prompt_tokens)
        return [await send(prompt, self.output_tokens) for _ in ("cold", "warm")]

    def figures(self, replies: list[Streamed]) -> Figures:
        cold, warm = replies
        computed_tokens = cold.usage.prompt_tokens - (cold.usage.cached_tokens or 0)
        return {
            "cold_ttft_ms": 1000 * cold.ttft_s,
            "warm_ttft_ms": 1000 * warm.ttft_s,
            "prefill_tokens_per_s": computed_tokens / cold.ttft_s,
        } | _stream_rate("decode_tokens_per_s", replies)


class Decode(Workload):
    kind = "decode"

    def figures(self, replies: list[Streamed]) -> Figures:
        return _stream_rate("stream_tokens_per_s", replies) | {"total_tokens_per_s": _throughput(replies)}


class Burst(Workload):
    kind = "burst"

    def figures(self, replies: list[Streamed]) -> Figures:
        return (
            {"total_tokens_per_s": _throughput(replies)}
            | _distribution("ttft", [reply.ttft_s for reply in replies])
            | _distribution("tpot", tpots_s(replies))
            | _distribution("inter_token", _gaps_s(replies))
        )


class Mixed(Workload):
    """Streams with short prompts. For as long as they last, long prompts come one by one, each for one token."""

    kind = "mixed"

    async def round(self, send: Send, prompts: Prompts) -> list[Streamed]:
        batch = [prompts.cold(min(_STREAM_PROMPT_TOKENS, self.prompt_tokens)) for _ in range(self.concurrency)]
        streams = asyncio.gather(*(send(prompt, self.output_tokens) for prompt in batch))
        long_replies: list[Streamed] = []
        try:
            while not streams.done():
                long_replies.append(await send(prompts.cold(self.prompt_tokens), 1))
                if long_replies[-1].error:
                    break
            return await streams + long_replies
        finally:
            streams.cancel()
            await asyncio.gather(streams, return_exceptions=True)

    def figures(self, replies: list[Streamed]) -> Figures:
        streams, long_replies = replies[: self.concurrency], replies[self.concurrency :]
        ttft_ms = 1000 * float(np.median([reply.ttft_s for reply in long_replies]))
        rate = _stream_rate("stream_tokens_per_s", streams)
        return _distribution("inter_token", _gaps_s(streams)) | rate | {"cold_ttft_ms": ttft_ms}
