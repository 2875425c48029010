"""A server, as an HTTP client sees it."""

import asyncio
import os
import re
import resource
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from yarl import URL

from glm_ray.errors import CommandError
from glm_ray.tools.bench.scrape import Scrape

_PROBE_TIMEOUT_S = 30.0
_KEEP_ALIVE_S = 2.0  # under any server's, so that no request is sent into a connection that it is closing
_READ_BUFFER_BYTES = 2**24  # bounds a line, and the first event with token ids repeats the whole prompt
_NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: Any = None


class Response(NamedTuple):
    status: int
    body: bytes


@dataclass
class Streamed:
    """One request, by the client's clock."""

    sent_at_s: float
    arrivals_s: list[float] = field(default_factory=list)  # of each event with output
    first_tokens: int = 1  # how many tokens the first of those events held
    usage: Usage = field(default_factory=Usage)
    error: str | None = None
    token_ids: list[int] = field(default_factory=list)  # of its output, if they were asked for

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0] - self.sent_at_s

    @property
    def tpot_s(self) -> float | None:
        """None if all its output came at once."""
        later_tokens = self.usage.completion_tokens - self.first_tokens
        elapsed_s = self.arrivals_s[-1] - self.arrivals_s[0]
        return elapsed_s / later_tokens if later_tokens > 0 and elapsed_s else None


def base_url(text: str) -> URL:
    """People paste a server's address in many forms, most often an SDK's, which ends in /v1."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise CommandError(f"{text!r} is not a server's address, such as http://127.0.0.1:8000.")
    if url.user or url.password:
        raise CommandError("An address can't hold a password: it would be saved. Put a key in GLM_RAY_API_KEY.")
    return url.with_path(re.sub(r"/(v1(/models|(/chat)?/completions)?|health|ready|metrics)?/?$", "", url.path))


def key_from_environment(variables: Mapping[str, str] = os.environ) -> str | None:
    return re.split(r"[,\r\n]", variables.get("GLM_RAY_API_KEY", "").strip())[0].strip() or None


def _cause(error: Exception) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__


def _message(status: int, body: bytes) -> str:
    text = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        text = str(msgspec.json.decode(body)["error"]["message"])
    advice = " Put its key in GLM_RAY_API_KEY." if status == 401 else ""
    return f"status {status}: {' '.join(text.split())[:300]}{advice}"


class _Version(msgspec.Struct):
    version: str


class Server:
    def __init__(self, url: str, api_key: str | None = None, silence_timeout_s: float = 600.0, route: str = "") -> None:
        self.url = str(base_url(url)).rstrip("/") + route.rstrip("/")
        self.arguments = url, api_key, silence_timeout_s, route  # with which a child process makes the same Server
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=silence_timeout_s, sock_read=silence_timeout_s)
        self._decoder = msgspec.json.Decoder(_Chunk)

    async def __aenter__(self) -> Self:
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # a burst has a socket for each request
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=self._timeout, read_bufsize=_READ_BUFFER_BYTES
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: Any = None, timeout_s: float | None = _PROBE_TIMEOUT_S) -> Response:
        """A POST if there is a body. Raises CommandError if no answer comes."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout_s)
        try:
            async with self._session.request(method, self.url + path, json=body, timeout=timeout) as response:
                return Response(response.status, await response.read())
        except _NETWORK_ERRORS as error:
            raise CommandError(f"Can't reach {self.url}{path}: {_cause(error)}") from None

    async def json(
        self, path: str, body: Any = None, kind: Any = Any, timeout_s: float | None = _PROBE_TIMEOUT_S
    ) -> Any:
        response = await self.fetch(path, body, timeout_s)
        if response.status != 200:
            raise self.error_from(path, response)
        try:
            return msgspec.json.decode(response.body, type=kind)
        except msgspec.DecodeError as error:
            raise CommandError(f"{self.url}{path} did not answer as an inference server does: {error}") from None

    def error_from(self, path: str, response: Response) -> CommandError:
        return CommandError(f"{self.url}{path} answered with {_message(response.status, response.body)}")

    async def version(self) -> str | None:
        """glm-ray and vLLM give theirs at /version."""
        try:
            return (await self.json("/version", kind=_Version)).version
        except CommandError:
            return None

    async def scrape(self) -> Scrape | None:
        """Empty if it has no metrics, and None if it can't say just now."""
        try:
            status, text = await self.fetch("/metrics")
            if status >= 500:
                return None
            return Scrape(text.decode()) if status == 200 else Scrape()
        except CommandError:
            return None
        except ValueError:
            return Scrape()

    async def wait_until_ready(self, timeout_s: float) -> None:
        """Only glm-ray has /ready, which answers 503 while it starts or replaces a replica. Others count as ready."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + timeout_s
        with suppress(CommandError):
            while (await self.fetch("/ready")).status == 503 and loop.time() < deadline_s:
                await asyncio.sleep(0.5)

    async def stream(self, model: str, prompt: list[int], output_tokens: int, with_token_ids: bool = False) -> Streamed:
        """Streams a greedy completion of exactly `output_tokens`. A failure is reported in the result, not raised."""
        streamed = Streamed(time.perf_counter())
        await self.stream_into(streamed, model, prompt, output_tokens, with_token_ids)
        return streamed

    async def stream_into(
        self, streamed: Streamed, model: str, prompt: list[int], output_tokens: int, with_token_ids: bool
    ) -> None:
        """Fills `streamed` as events come, so that it can be read meanwhile, and after a cancellation."""
        body = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        if with_token_ids:
            body["return_token_ids"] = True
        data, headers = msgspec.json.encode(body), {"Content-Type": "application/json"}
        streamed.sent_at_s = time.perf_counter()  # encoding a long prompt is not the server's time
        try:
            async with self._session.post(f"{self.url}/v1/completions", data=data, headers=headers) as response:
                if response.status != 200:
                    streamed.error = _message(response.status, await response.read())
                else:
                    streamed.error = await self._read(response.content, streamed)
        except (*_NETWORK_ERRORS, ValueError, msgspec.DecodeError) as error:
            streamed.error = _cause(error)
        if not streamed.error and not (streamed.arrivals_s and streamed.usage.completion_tokens == output_tokens):
            streamed.error = f"its usage has {streamed.usage.completion_tokens} of {output_tokens} forced tokens"
        if not streamed.error and with_token_ids and len(streamed.token_ids) != output_tokens:
            streamed.error = (
                f"it gave {len(streamed.token_ids)} of {output_tokens} token ids. "
                "The server must support return_token_ids in streamed completions."
            )

    async def _read(self, lines: aiohttp.StreamReader, streamed: Streamed) -> str | None:
        error: str | None = "its stream broke off"
        async for line in lines:
            if not line.startswith(b"data:"):
                continue
            if (data := line[5:].strip()) == b"[DONE]":
                error = None
                continue
            chunk = self._decoder.decode(data)
            if chunk.error:
                return str(chunk.error.get("message", chunk.error) if isinstance(chunk.error, dict) else chunk.error)
            if chunk.choices:
                if chunk.usage and not streamed.arrivals_s:
                    streamed.first_tokens = chunk.usage.completion_tokens
                streamed.arrivals_s.append(time.perf_counter())
                streamed.token_ids += chunk.choices[0].token_ids or []
            streamed.usage = chunk.usage or streamed.usage
        return error
