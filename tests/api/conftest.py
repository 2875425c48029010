import asyncio

import numpy as np
import pytest
from starlette.testclient import TestClient

from glm_ray.api.client import EngineClient
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Capacity, Grant, Reserve
from glm_ray.ipc.requests import Failed, Submit, Token
from tests.support.scripted import write_scripted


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

    def admit(self, wish):
        grant = Grant(wish.request_id, {"decode": "decode"})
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


@pytest.fixture
def api(checkpoint):
    return ScriptedApi(checkpoint().folder, 100)


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "model")


@pytest.fixture
def agent(scripted_folder):
    """With GLM's tags, and a template for tools."""
    return ScriptedApi(scripted_folder, 16384)
