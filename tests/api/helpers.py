"""The real routes in front of a scripted engine, and requests and replies that many of the API's tests need."""

import asyncio
import json

import numpy as np
from starlette.testclient import TestClient

from glm_ray.api.client import EngineClient
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Capacity, Grant, Reserve
from glm_ray.ipc.requests import Failed, Submit, Token

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
# For each chat route, a request that offers the tool `get`.
BODIES = {
    CHAT: {"messages": [HELLO], "tools": [{"type": "function", "function": {"name": "get", "parameters": SCHEMA}}]},
    MESSAGES: {
        "messages": [HELLO],
        "tools": [{"name": "get", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
    },
    RESPONSES: {"input": "hi", "tools": [{"type": "function", "name": "get", "parameters": SCHEMA}]},
}


class ScriptedApi:
    """The real routes, in front of an engine that says `script`, a token at a time. None in it is a failure."""

    def __init__(self, folder, max_model_len):
        self.script, self.sent, self.pace_s, self._speaking = [], [], 0.001, []
        self.client = EngineClient(self._receive, lambda _, call: asyncio.get_running_loop().call_soon(call))
        self.client.connect("admission")
        self.client.handle("admission", Capacity(max_model_len))
        self.serve(ServedModel.read(Settings(model="tiny"), folder))
        self.says("the quick brown fox jumps over")

    def serve(self, model):
        self.model, self.http = model, TestClient(create_app(model, self.client, None))

    def decode(self, token_ids):
        return self.model.tokenizer.backend.decode(token_ids, skip_special_tokens=False)

    def admit(self, reservation):
        grant = Grant(reservation.request_id, {"decode": "decode"})
        asyncio.get_running_loop().call_soon(self.client.handle, "admission", grant)

    def says(self, text):
        self.script = self.model.tokenizer.encode(text, add_special_tokens=False)

    @property
    def last_request(self):
        return [message.request for message in self.sent if isinstance(message, Submit)][-1]

    def _receive(self, _, message):
        self.sent.append(message)
        if isinstance(message, Reserve):
            self.admit(message)
        elif isinstance(message, Submit):
            self._speaking.append(asyncio.ensure_future(self._speak(message.request)))

    async def _speak(self, request):
        """Prompt token n has log-probability -n and rank 2."""
        count, positions = request.prompt_logprobs, range(1, len(request.prompt))
        scores = [] if count is None else [[(2, -position)] + [(0, -0.25)] * count for position in positions]
        for index, token_id in enumerate(self.script[request.replayed_tokens :]):
            if self.pace_s:
                await asyncio.sleep(self.pace_s)
            if token_id is None:
                self.client.handle("decode", Failed(request.id, "of a planted fault"))
                return
            reason = "stop" if token_id in request.stop_token_ids else None
            reason = reason or ("length" if index + 1 == request.max_tokens else None)
            top = [(token_id, -0.5), (300, -float("inf"))][: request.sampling.top_logprobs]
            self.client.handle(
                "decode", Token(request.id, index, token_id, -0.5, top, reason, 16, 0, np.float32(scores).tobytes())
            )
            if reason:
                return


class Call:
    """A request whose body comes part by part, as from a proxy."""

    def __init__(self, api, route, *parts, is_whole=True, stated_bytes=None):
        self._parts, self._sent = asyncio.Queue(), []
        headers = [(b"content-length", b"%d" % stated_bytes)] if stated_bytes else []
        scope = {"type": "http", "method": "POST", "path": route, "headers": headers, "query_string": b""}
        self.task = asyncio.ensure_future(api.http.app(scope, self._parts.get, self._keep))
        for part in parts:
            self.send(part)
        if is_whole:
            self.send(b"", more=False)

    def send(self, part, more=True):
        self._parts.put_nowait({"type": "http.request", "body": part, "more_body": more})

    def leave(self):
        self._parts.put_nowait({"type": "http.disconnect"})

    async def status(self):
        await asyncio.wait_for(self.task, 20)
        return self._sent[0]["status"] if self._sent else None

    async def _keep(self, message):
        self._sent.append(message)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def call(name, newline="", /, **arguments):
    """As GLM's templates write one; 4.5's has newlines."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    pairs = (f"<arg_key>{key}</arg_key>{newline}<arg_value>{text}</arg_value>{newline}" for key, text in texts.items())
    return f"{newline}<tool_call>{name}{newline}{''.join(pairs)}</tool_call>"


def post(api, route, **fields):
    """Sends the route's request from BODIES, with these fields."""
    response = api.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 200, response.text
    return response


def events(api, route, **fields):
    """Those of the streamed reply, each checked to have the name that its protocol gives it."""
    found = []
    for block in post(api, route, stream=True, **fields).text.removesuffix("\n\n").split("\n\n"):
        *name, data = block.split("\n")
        if data.startswith("data: {"):
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == ([] if route == CHAT else [f"event: {found[-1]['type']}"])
    return found


def chat(api, **fields):
    """Reasoning, content, calls and the finish reason, once the streamed reply has been seen to agree."""
    [choice] = post(api, CHAT, **fields).json()["choices"]
    message, chunks = choice["message"], [event["choices"][0] for event in events(api, CHAT, **fields)]
    texts = [message.get(key) or "" for key in ("reasoning_content", "content")]
    assert [
        "".join(chunk["delta"].get(key, "") for chunk in chunks) for key in ("reasoning_content", "content")
    ] == texts
    streamed = []
    for part in (part for chunk in chunks for part in chunk["delta"].get("tool_calls", [])):
        if "id" in part:
            streamed.append([part["function"]["name"], ""])
        assert part["index"] == len(streamed) - 1
        streamed[-1][1] += part["function"]["arguments"]
    calls = [list(made["function"].values()) for made in message.get("tool_calls", [])]
    reasons = [chunk["finish_reason"] for chunk in chunks]
    assert streamed == calls and reasons == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
    return *texts, calls, choice["finish_reason"]


def history(route, calls, results):
    """`calls` has each one's id and arguments, and `results` each one's id and content."""
    if route == CHAT:
        made = [{"id": key, "function": {"name": "f", "arguments": arguments}} for key, arguments in calls]
        answers = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results]
        return {"messages": [HELLO, {"role": "assistant", "tool_calls": made}, *answers]}
    if route == MESSAGES:
        made = [{"type": "tool_use", "id": key, "name": "f", "input": arguments} for key, arguments in calls]
        answers = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in results]
        return {"messages": [HELLO, {"role": "assistant", "content": made}, {"role": "user", "content": answers}]}
    made = [{"type": "function_call", "call_id": key, "name": "f", "arguments": arguments} for key, arguments in calls]
    answers = [{"type": "function_call_output", "call_id": key, "output": text} for key, text in results]
    return {"input": [HELLO, *made, *answers]}


def shown(agent, route, body):
    """The prompt that the model gets for this request."""
    agent.script = agent.model.config.eos_token_ids[:1]
    response = agent.http.post(route, content=json.dumps(body))
    assert response.status_code == 200, response.text
    return agent.decode(agent.last_request.prompt)
