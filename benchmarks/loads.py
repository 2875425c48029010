"""The loads of benchmarks.isolation: requests past each kind of limit, and the costliest just within it."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from benchmarks.cluster import PORT
from glm_ray.api import limits

QUEUE, SLOTS = 200, 4
_CHAT, _COMPLETIONS, _COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
_NEARLY_ALL_VALUES = limits.MAX_VALUES - 100
_WRITE_BYTES = 2**20


class Load(NamedTuple):
    route: str
    body: Callable[[], dict[str, Any]]
    copies: int = 1
    unsent_bytes: int = 0  # that the headers promise
    unanswered: int = 0  # that run or wait until their client leaves


def _chat(text: str = "Hello", **others: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | others


def _calls(count: int, arguments: Any) -> dict[str, Any]:
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": f"c{at}", "type": "function", "function": function} for at in range(count)]
    results = [{"role": "tool", "tool_call_id": f"c{at}", "content": "ok"} for at in reversed(range(count))]
    return _chat(messages=[*_chat()["messages"], {"role": "assistant", "tool_calls": calls}, *results])


def _anthropic_calls(count: int) -> dict[str, Any]:
    uses = [{"type": "tool_use", "id": f"c{at}", "name": "f", "input": {}} for at in range(count)]
    results = [{"type": "tool_result", "tool_use_id": f"c{at}", "content": "ok"} for at in reversed(range(count))]
    turns = [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    return {"messages": _chat()["messages"] + turns}


def _keys(count: int) -> dict[str, int]:
    return {f"{at:x}": 0 for at in range(count)}


def _chinese() -> str:
    return "".join(map(chr, range(0x4E00, 0x4E00 + 11_000))) * 1000


def _words(size_bytes: int) -> str:
    return " ".join(f"word{at % 997:03}" for at in range(size_bytes // 8))


LOADS = {
    "none": Load(_CHAT, _chat, copies=0),
    "11M Chinese characters to `/tokenize`": Load("/tokenize", lambda: {"prompt": _chinese()}),
    "the same to `count_tokens`": Load(_COUNT, lambda: _chat(_chinese())),
    "3M unknown keys": Load(_CHAT, lambda: _chat() | _keys(3_000_000)),
    "262,000 unknown keys": Load(_CHAT, lambda: _chat() | _keys(_NEARLY_ALL_VALUES)),
    "16M token ids": Load(_COMPLETIONS, lambda: {"prompt": [1] * 16_000_000}),
    "4M token ids, in 64 prompts": Load(_COMPLETIONS, lambda: {"prompt": [[1000] * 2**16] * 64, "stream": True}),
    "87,000 fractions in a call's arguments": Load(
        _CHAT, lambda: _calls(1, {"a": [1 / 3e70] * (_NEARLY_ALL_VALUES // 3)})
    ),
    "50,000 messages": Load(_COUNT, lambda: {"messages": _chat()["messages"] * limits.MAX_MESSAGES}),
    "2M tokens from `/tokenize`, with their strings": Load(
        "/tokenize", lambda: {"prompt": "a " * 2_000_000, "return_token_strs": True}
    ),
    "2M tokens to `/detokenize`": Load("/detokenize", lambda: {"tokens": [1000] * limits.MAX_COUNTED_TOKENS}),
    "20,000 parallel tool results": Load(_CHAT, lambda: _calls(20_000, "{}")),
    "4,096 parallel tool results": Load(_COUNT, lambda: _anthropic_calls(limits.MAX_PARALLEL_CALLS)),
    "2,000 requests of 16 KiB at once, on a queue of 200": Load(
        _CHAT, lambda: _chat(_words(2**14), max_tokens=2**16, ignore_eos=True), 2000, unanswered=QUEUE + SLOTS
    ),
    "2,000 of the same to a route that doesn't exist": Load("/none", lambda: _chat(_words(2**14)), 2000),
    "twenty bodies that stop 1 MiB short of 32": Load(_CHAT, lambda: _chat("a" * (31 * 2**20 - 100)), 20, 2**20),
}


async def _post(load: Load, body: bytes) -> tuple[int, float]:
    """The status, and the seconds until it. That may be before the body has been sent."""
    started_s = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)

    async def write() -> None:
        length = len(body) + load.unsent_bytes
        writer.write(f"POST {load.route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
        for start in range(0, len(body), _WRITE_BYTES):
            writer.write(body[start : start + _WRITE_BYTES])
            await writer.drain()

    with closing(writer):
        writing = asyncio.ensure_future(write())
        try:
            return int((await reader.readline()).split()[1]), time.monotonic() - started_s
        finally:
            writing.cancel()


async def _post_all(load: Load, body: bytes) -> str:
    durations_s_by_status = defaultdict(list)
    posts = asyncio.as_completed([_post(load, body) for _ in range(load.copies)])
    for _ in range(load.copies - load.unanswered):
        status, duration_s = await next(posts)
        durations_s_by_status[status].append(duration_s)
    if load.copies == 0:
        await asyncio.sleep(3)  # The bystander is measured alone for this long.
    answers = []
    for status, durations_s in durations_s_by_status.items():
        count = f"{len(durations_s):,} of " if load.copies > 1 else ""
        answers.append(f"{count}{status} in {max(durations_s):.1f} s")
    return "; ".join(answers)


def send(name: str) -> str:
    """Describes the answers."""
    load = LOADS[name]
    return asyncio.run(_post_all(load, json.dumps(load.body(), ensure_ascii=False, separators=(",", ":")).encode()))
