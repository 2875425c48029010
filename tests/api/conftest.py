import asyncio

import pytest
from starlette.testclient import TestClient

from glm_ray.api.client import EngineClient
from glm_ray.api.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.messages import Capacity, Failed, Grant, Reserve, Submit, Token
from glm_ray.settings import Settings


class ScriptedApi:
    """The real routes, in front of an engine that says `script`, a token at a time. None in it is a failure."""

    def __init__(self, folder):
        self.model = ServedModel.read(Settings(model="tiny"), folder)
        self.script, self.sent = [], []
        self.client = EngineClient(self._receive, lambda _, call: asyncio.get_running_loop().call_soon(call))
        self.client.connect("admission")
        self.client.handle("admission", Capacity(100))
        self.http = TestClient(create_app(self.model, self.client, None))
        self.says("the quick brown fox jumps over")

    def says(self, text):
        self.script = self.model.tokenizer.encode(text, add_special_tokens=False)

    @property
    def last_request(self):
        return [message.request for message in self.sent if isinstance(message, Submit)][-1]

    def _receive(self, _, message):
        self.sent.append(message)
        if isinstance(message, Reserve):
            grant = Grant(message.request_id, {"decode": "decode"})
            asyncio.get_running_loop().call_soon(self.client.handle, "admission", grant)
        elif isinstance(message, Submit):
            self._speaking = asyncio.ensure_future(self._speak(message.request))

    async def _speak(self, request):
        if "/" not in request.id:
            self._prompt_tokens = len(request.prompt)
        for index, token_id in enumerate(self.script[len(request.prompt) - self._prompt_tokens :]):
            await asyncio.sleep(0.001)
            if token_id is None:
                self.client.handle("decode", Failed(request.id, "of a planted fault"))
                return
            reason = "stop" if token_id in request.stop_token_ids else None
            reason = reason or ("length" if index + 1 == request.max_tokens else None)
            top = [(token_id, -0.5), (300, -float("inf"))][: request.sampling.top_logprobs]
            self.client.handle("decode", Token(request.id, index, token_id, -0.5, top, reason, 16))
            if reason:
                return


@pytest.fixture
def api(checkpoint):
    return ScriptedApi(checkpoint().folder)
