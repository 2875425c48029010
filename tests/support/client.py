"""What tests ask of a running deployment over HTTP, whether or not Ray runs it."""

import json
import re
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from glm_ray.tools.bench.scrape import Scrape

_REPLY_TIMEOUT_S = 240


def wait_until(condition, what, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


def events(response):
    """The JSON events of a stream, which must end properly. Keep-alives are comments."""
    lines = (line.removeprefix("data: ") for line in response.iter_lines() if line[:1] not in ("", ":"))
    for line in lines:
        if line == "[DONE]":
            return
        yield json.loads(line)
    pytest.fail("the stream ended without [DONE]")


class BackgroundStream:
    """A completion that a thread reads, so that a test can act while it is under way."""

    def __init__(self, open_stream):
        self.token_ids, self._logprobs, self._ended = [], [], Future()
        threading.Thread(target=self._read, args=(open_stream,), daemon=True).start()

    def result(self):
        """The tokens and their log-probabilities. The stream must not fail."""
        self._ended.result(_REPLY_TIMEOUT_S)
        return self.token_ids, self._logprobs

    def _read(self, open_stream):
        try:
            with open_stream as response:
                assert response.status_code == 200, response.read()
                for chunk in events(response):
                    assert "error" not in chunk, chunk
                    self.token_ids += chunk["choices"][0]["token_ids"]
                    self._logprobs += chunk["choices"][0]["logprobs"]["token_logprobs"]
        except BaseException as error:  # pytest's failures are no Exceptions
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)


class Client:
    """Of the deployment on that port. `scratch` holds its log, and the files that tests.support.faults obeys."""

    def __init__(self, scratch, port, host="127.0.0.1"):
        self.url = f"http://{host}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=_REPLY_TIMEOUT_S, trust_env=False)
        self.faults = scratch / "faults"
        self.faults.mkdir(exist_ok=True)
        self.log_path = scratch / "server.log"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def request_lines(self):
        return [json.loads(line) for line in re.findall(r'\{"request_id": .*\}', self.log)]

    def status(self):
        return self.http.get("/status").json()

    def replicas(self, role=None):
        return [replica for replica in self.status().get("replicas", []) if role in (None, replica["role"])]

    def counter(self, name):
        return Scrape(self.http.get("/metrics").text).total(f"glm_ray_{name}_total")

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/ready").is_success
        return False

    def wait_ready(self):
        wait_until(self.is_ready, "readiness", 180)

    def wait_pinned(self):
        """A replica is ready before its host cache is, and keeps nothing there until then."""

        def is_pinned():
            return all(replica["host_tokens_pinned"] == replica["host_tokens_total"] for replica in self.replicas())

        wait_until(is_pinned, "the host caches to be pinned")

    def wait_not_ready(self):
        wait_until(lambda: self.http.get("/ready").status_code == 503, "/ready to fail")

    def wait_idle(self):
        def is_idle():
            counts = ("running", "kv_tokens_in_use", "kv_tokens_reserved")
            replicas = self.replicas()
            return replicas and not any(replica[count] for replica in replicas for count in counts)

        wait_until(is_idle, "every page and reservation to be freed", 30)

    def recover(self):
        """Ends the faults that one test planted. The next one then finds the deployment ready, and holding nothing."""
        for pattern in ("hold-*", "slow-*", "fail-*", "erase"):
            for fault in self.faults.glob(pattern):
                fault.unlink()
        self.wait_ready()
        self.wait_idle()

    @staticmethod
    def body(prompt, max_tokens=6, **fields):
        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": max_tokens} | greedy | fields

    def complete(self, prompt, max_tokens=6, **fields):
        response = self.http.post("/v1/completions", json=self.body(prompt, max_tokens, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def complete_together(self, prompts, max_tokens, clients=None, **fields):
        """By default each prompt has a client of its own."""
        with ThreadPoolExecutor(clients or len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, max_tokens, **fields), prompts))

    def stream(self, prompt, max_tokens=6, **fields):
        return self.http.stream("POST", "/v1/completions", json=self.body(prompt, max_tokens, stream=True, **fields))

    def start_stream(self, prompt, max_tokens=6, **fields):
        return BackgroundStream(self.stream(prompt, max_tokens, **fields))

    def streamed(self, prompt, max_tokens=6, **fields):
        return self.start_stream(prompt, max_tokens, **fields).result()

    @contextmanager
    def unread_request(self, prompt, max_tokens, unsent_bytes=0, **fields):
        """The client hangs up at the end of the block, without having read anything."""
        request = self.http.build_request("POST", "/v1/completions", json=self.body(prompt, max_tokens, **fields))
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        content = request.content[: len(request.content) - unsent_bytes]
        with socket.create_connection((request.url.host, request.url.port)) as connection:
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + content)
            yield
