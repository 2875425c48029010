"""Sends prompts, streams and a burst to a server: python -m benchmarks.serving http://127.0.0.1:8000

Every request is streamed and has a forced length. Any failure makes the exit status non-zero.
"""

import argparse
import asyncio
import json
import random
import resource
import time

import aiohttp

from benchmarks import report


async def _complete(session: aiohttp.ClientSession, prompt_tokens: int, output_tokens: int) -> float:
    """Returns the seconds until the first token."""
    prompt = random.choices(range(256), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    started = time.perf_counter()
    async with session.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
        text = await response.content.readany()
        first_token_s = time.perf_counter() - started
        text += await response.content.read()
    last = json.loads(text.rsplit(b"data: ", 2)[-2]) if response.status == 200 else {}
    if last.get("usage", {}).get("completion_tokens") != output_tokens:
        raise RuntimeError(f"a request failed with status {response.status}: {text[-300:]!r}")
    return first_token_s


async def _rate(session: aiohttp.ClientSession, requests: int, prompt_tokens: int) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(_complete(session, prompt_tokens, 128) for _ in range(requests)))
    return requests * 128 / (time.perf_counter() - started)


async def measure(url: str, repeats: int) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await _complete(session, 1024, 8)
        report.heading("time to first token over HTTP", "ms")
        for tokens in (1024, 4096, 16384, 65536):
            report.row(f"{tokens // 1024}K", [await _complete(session, tokens, 16) * 1e3 for _ in range(repeats)])
        report.heading("many requests at once over HTTP, 128 tokens out", "output tokens/s")
        for requests, tokens in ((64, 1024), (1024, 2)):
            rates = [await _rate(session, requests, tokens) for _ in range(repeats)]
            report.row(f"{requests:,} requests, {tokens:,} in", rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--repeats", type=int, default=3)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(measure(**vars(parser.parse_args())))
