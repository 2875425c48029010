"""Servers with vLLM's and SGLang's wire formats and ways of counting, and no model.

Names, labels, and when each series appears and moves, are those of vLLM 0.35.0 and SGLang 1.0.1.
"""

import asyncio
import json
import random
import threading
from contextlib import contextmanager
from itertools import accumulate

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from tests.support.server import free_port

BLOCK = 16


class StandIn:
    """`before_reply` is called with each request's number. If it returns text, the stream ends in that error."""

    first_token_s, token_s, max_model_len = 0.01, 0.002, 4096
    has_metrics = reports_cache = returns_token_ids = True
    key = None

    def __init__(self):
        self.bodies, self.before_reply, self._blocks = [], lambda number: None, set()
        self.ports = []  # of each request's client
        self.outputs = {}  # by request's number, its token ids
        self.restart()

    def restart(self):
        self._registry = CollectorRegistry()
        self.declare()

    def forget(self):
        self._blocks.clear()

    def metric(self, kind, name, *labels):
        return kind(f"{self.name}:{name}", name, ["model_name", *labels], registry=self._registry)

    @contextmanager
    def serving(self):
        application = web.Application(middlewares=[self._guard], client_max_size=2**24)
        application.add_routes([web.get("/v1/models", self._models), web.get("/metrics", self._metrics)])
        application.add_routes([web.get("/health", self._health)])
        application.add_routes([web.post("/tokenize", self._tokenize), web.post("/v1/completions", self._complete)])
        loop, runner, port = asyncio.new_event_loop(), web.AppRunner(application), free_port()
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start())
        (thread := threading.Thread(target=loop.run_forever)).start()
        self.url = f"http://127.0.0.1:{port}"
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    @web.middleware
    async def _guard(self, request, handler):
        if self.key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    async def _health(self, request):
        return web.Response()

    async def _models(self, request):
        model = {"id": "m", "object": "model", "owned_by": self.name, "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [model]})

    async def _metrics(self, request):
        return web.Response(body=generate_latest(self._registry)) if self.has_metrics else web.Response(status=404)

    async def _tokenize(self, request):
        tokens = [1000 + ord(character) for character in (await request.json())["prompt"]]
        return web.json_response({"count": len(tokens), "max_model_len": self.max_model_len, "tokens": tokens})

    def _cached(self, prompt):
        pieces = (tuple(prompt[end - BLOCK : end]) for end in range(BLOCK, len(prompt), BLOCK))
        blocks = list(accumulate(pieces, lambda earlier, piece: hash((earlier, piece))))
        count = BLOCK * sum(block in self._blocks for block in blocks)
        self._blocks.update(blocks)
        return count

    async def _complete(self, request):
        self.ports.append(request.transport.get_extra_info("peername")[1])
        self.bodies.append(body := await request.json())
        error, prompt, cached = self.before_reply(len(self.bodies)), len(body["prompt"]), self._cached(body["prompt"])
        count = body["max_tokens"] if body.get("ignore_eos") else 1
        output = self.outputs[len(self.bodies)] = random.choices(range(1000), k=count)
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)

        async def send(data):
            await response.write(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())

        await asyncio.sleep(self.first_token_s * (0.1 if cached else 1))
        if error:
            await send({"error": {"message": error, "code": 500}})
        else:
            self.on_first_token(prompt, cached)
            for made in range(1, count + 1):
                self.on_token()
                usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
                choice = {"index": 0, "text": "a", "finish_reason": "length" if made == count else None}
                if body.get("return_token_ids") and self.returns_token_ids:
                    choice["token_ids"] = [output[made - 1]]
                    choice["prompt_token_ids"] = body["prompt"] if made == 1 else None
                await send({"object": "text_completion", "choices": [choice], "usage": usage})
                await asyncio.sleep(self.token_s)
            asyncio.get_running_loop().call_later(0.05, self.on_end, prompt, cached, count)
            details = {"cached_tokens": cached} if self.reports_cache and (cached or self.name == "vllm") else None
            await send(
                {"object": "text_completion", "choices": [], "usage": usage | {"prompt_tokens_details": details}}
            )
        await send("[DONE]")
        return response


class Vllm(StandIn):
    name = "vllm"

    def declare(self):
        def counter(name, *labels):
            return self.metric(Counter, name, "engine", *labels)

        self._requests = counter("request_success", "finished_reason")
        for reason in ("stop", "length", "abort"):
            self._requests.labels("m", "0", reason)
        names = ("prompt_tokens", "prompt_tokens_cached", "generation_tokens")
        self._prompt, self._from_cache, self._generated = (counter(name).labels("m", "0") for name in names)
        self._by_source = counter("prompt_tokens_by_source", "source").labels("m", "0", "local_compute")
        self.running = self.metric(Gauge, "num_requests_running", "engine").labels("m", "0")

    def on_first_token(self, prompt, cached):
        self.running.inc()
        self._prompt.inc(prompt)
        self._from_cache.inc(cached)
        self._by_source.inc(prompt - cached)

    def on_token(self):
        self._generated.inc()

    def on_end(self, prompt, cached, generated):
        self.running.dec()
        self._requests.labels("m", "0", "length").inc()


class Sglang(StandIn):
    name = "sglang"

    def declare(self):
        names = ("num_requests_total", "prompt_tokens_total", "generation_tokens_total")
        self._counters = [self.metric(Counter, name, "is_streaming") for name in names]
        self._from_cache = self.metric(Counter, "cached_tokens_total", "cache_source")

    def on_first_token(self, prompt, cached):
        """It counts nothing until the end."""

    def on_token(self):
        """Nor here."""

    def on_end(self, prompt, cached, generated):
        for counter, amount in zip(self._counters, (1, prompt, generated), strict=True):
            counter.labels("m", "true").inc(amount)
        if cached:
            self._from_cache.labels("m", "device").inc(cached)
