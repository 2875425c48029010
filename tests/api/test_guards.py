import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import httpx
import pytest
from starlette.datastructures import Headers
from starlette.testclient import TestClient

from glm_ray.api.http import keys
from glm_ray.api.http.key_file import read_key_file
from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError, RequestError
from glm_ray.ipc.admission import Reserve
from tests.api.helpers import HELLO
from tests.support.timing import assert_quicker, without_collections


def guarded(api, root_path="", **settings):
    overview = SimpleNamespace(metrics=AsyncMock(return_value=b""))
    app = create_app(api.model, api.client, overview, ApiKeys(Settings(model="m", **settings)))
    return TestClient(app, root_path=root_path)


def test_keys_cover_every_route_but_the_probes(api, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "one, two")
    http = guarded(api)
    paths = [route.path for route in http.app.routes] + ["/nothing", "/health/", "/v1/models/health"]
    for headers in (
        {},
        {"Authorization": "Bearer on"},
        {"x-api-key": "one, two"},
        {"Authorization": "Basic one"},
        {"x-api-key": b"\xff"},
    ):
        for method in ("GET", "POST"):
            is_open = [path for path in paths if http.request(method, path, headers=headers).status_code != 401]
            assert is_open == ["/health", "/ready", "/metrics"]
    for headers in (
        {"Authorization": "bearer one"},
        {"x-api-key": "two"},
        {"x-api-key": "no", "Authorization": "Bearer two"},
    ):
        assert http.get("/v1/models", headers=headers).status_code == 200
    assert http.post("/v1/completions").json()["error"]["code"] == "invalid_api_key"
    assert http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    prefixed = guarded(api, "/glm")
    assert [prefixed.get(path).status_code for path in ("/glm/health", "/glm/v1/models")] == [200, 401]


def test_a_key_file_can_change_and_never_opens_the_server(api, monkeypatch, tmp_path):
    monkeypatch.setattr(keys, "_REREAD_PERIOD_S", 0)
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfold\r\n# comment\r\n\r\n")
    http = guarded(api, api_key_file=str(path))

    def accepted():
        return [
            key
            for key in ("old", "new", "", "# comment")
            if http.get("/v1/models", headers={"x-api-key": key}).is_success
        ]

    assert accepted() == ["old"]
    for revoke in (lambda: path.write_text(""), lambda: path.write_text("# new\n"), path.unlink):
        path.write_text("new")
        assert accepted() == ["new"]
        revoke()
        assert accepted() == []


def digest_for(api_keys, **headers):
    return api_keys.check(Headers({name.replace("_", "-"): value for name, value in headers.items()}))


def test_a_key_file_that_was_caught_while_being_saved_is_read_again_at_once(monkeypatch, tmp_path):
    (path := tmp_path / "keys").write_text("one")
    api_keys = ApiKeys(Settings(model="m", api_key_file=str(path)))
    path.write_text("")
    with monkeypatch.context() as patch, pytest.raises(RequestError):
        patch.setattr(keys, "_REREAD_PERIOD_S", 0)
        digest_for(api_keys, x_api_key="one")
    path.write_text("one")
    assert digest_for(api_keys, x_api_key="one")


def test_a_comment_is_no_part_of_a_key(tmp_path):
    (path := tmp_path / "keys").write_bytes(
        b"one # CI's\r\ntwo\t#Jos\xe9\r  # three\nfo#ur  # and # more\nfive\xc2\xa0\n"
    )
    assert list(read_key_file(path).keys) == [b"one", b"two", b"fo#ur", b"five"]
    path.write_text("one\n", "utf-16")
    with pytest.raises(DeploymentError, match="Save it as UTF-8"):
        read_key_file(path)


def test_the_check_says_which_key_it_accepted(monkeypatch):
    assert digest_for(ApiKeys(Settings(model="m")), x_api_key="one") == b""
    monkeypatch.setenv(KEYS_VARIABLE, "one,two")
    api_keys, one, two = ApiKeys(Settings(model="m")), sha256(b"one").digest(), sha256(b"two").digest()
    assert digest_for(api_keys, x_api_key="one") == digest_for(api_keys, authorization="Bearer one") == one
    assert digest_for(api_keys, x_api_key="one", authorization="Bearer two") == two
    assert digest_for(api_keys, x_api_key="one", authorization="Bearer wrong") == one


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "10.1.2.3", "fd00::1"])
def test_beyond_loopback_there_must_be_a_key_unless_that_is_waived(monkeypatch, host):
    with pytest.raises(DeploymentError, match=r"beyond loopback.*api_key_file.*runtime_env.*`ray start`.*key: false"):
        ApiKeys(Settings(model="m"), host)
    assert not ApiKeys(Settings(model="m", require_api_key=False), host).are_set
    monkeypatch.setenv(KEYS_VARIABLE, "one")
    assert ApiKeys(Settings(model="m"), host).are_set


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "::1", "localhost", None])
def test_on_loopback_no_key_is_needed(host):
    assert not ApiKeys(Settings(model="m"), host).are_set


def test_a_name_is_loopback_only_if_all_its_addresses_are(monkeypatch):
    lookup = Mock(side_effect=[[(("127.0.1.1", 0),)], [(("127.0.1.1", 0),), (("10.1.2.3", 0),)], OSError()])
    monkeypatch.setattr(keys.socket, "getaddrinfo", lookup)
    assert [keys.is_loopback("gpu-host") for _ in range(3)] == [True, False, False]


def test_a_source_of_keys_that_is_empty_stops_the_start(monkeypatch, tmp_path):
    (tmp_path / "empty").write_text("# none yet\n")
    for settings, cause in (
        ({"api_key_file": str(tmp_path / "missing")}, "can't read"),
        ({"api_key_file": str(tmp_path / "empty")}, "holds no key"),
        ({"require_api_key": True}, KEYS_VARIABLE),
    ):
        with pytest.raises(DeploymentError, match=cause):
            ApiKeys(Settings(model="m", **settings))
    monkeypatch.setenv(KEYS_VARIABLE, " ")
    with pytest.raises(DeploymentError, match="holds no key"):
        ApiKeys(Settings(model="m"))


def tools(count, **parameters):
    return [{"type": "function", "function": {"name": f"f{index}", "parameters": parameters}} for index in range(count)]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 129}, "128"),
        ({"stop": ["x" * 1025]}, "1024"),
        ({"tools": tools(1025)}, "1024"),
        ({"tools": tools(1, description="x" * 2**20)}, "1 MiB"),
        ({"tools": tools(1, **nested(200))}, "nesting deeper than 200"),
        ({"messages": [HELLO] * 50_001}, "50000"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "4096"),
        ({"messages": [HELLO] * 2000, "prompt_logprobs": 20, "n": 100}, "2097152"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["x" * 2**20]}}}}, "1 MiB"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(190)}}}, "can't be enforced"),
    ],
)
def test_past_a_limit_is_a_quick_400(agent, fields, cause):
    def ask():
        response = agent.http.post("/v1/chat/completions", json={"messages": [HELLO]} | fields)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]

    assert_quicker(ask, 3)
    assert not any(isinstance(message, Reserve) for message in agent.sent)


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [0] * 10**5}]}, 400),
        ("/v1/chat/completions", {"messages": [HELLO], "logit_bias": {f"x{at}": 1 for at in range(10**5)}}, 400),
        ("/v1/messages", {"messages": [0] * 10**5, "tools": [0] * 10**5}, 400),
        ("/v1/responses", {"input": [{"type": "reasoning", "summary": [0] * 10**5}], "include": [0] * 10**5}, 400),
        ("/detokenize", {"tokens": ["a"] * 10**5}, 400),
        ("/v1/chat/completions", {"messages": [HELLO], "other": [0] * 10**6}, 413),
        ("/v1/completions", {"prompt": [1] * 40_000, "n": 128}, 400),
        ("/v1/completions", {"prompt": "a", "other": [[]] * 2**20}, 413),
    ],
)
def test_a_long_list_of_mistakes_is_refused_at_its_first(agent, route, body, status):
    agent.client.capacity.max_model_len = 2**20
    agent.says("a<|user|>")
    content = json.dumps(body)

    def ask():
        assert agent.http.post(route, content=content).status_code == status

    assert_quicker(ask, 1)


@pytest.mark.parametrize(
    ("body", "hops"),
    [
        pytest.param({"prompt": "a " * 1000}, 0, id="short text"),
        pytest.param({"prompt": "a " * 8000}, 1, id="text"),
        pytest.param({"prompt": "a " * 20000}, 1, id="long text"),
        pytest.param({"prompt": [7] * 8000}, 0, id="ids"),
        pytest.param({"prompt": [7] * 20000}, 1, id="many ids"),
        pytest.param({"prompt": [7] * 8000, "n": 2}, 1, id="choices"),
        pytest.param({"prompt": [[7] * 4000] * 2}, 1, id="prompts"),
        pytest.param({"prompt": [7] * 8000, "ignored": [{}] * 100}, 1, id="many parts"),
    ],
)
def test_only_work_that_would_hold_up_streams_waits_for_a_thread(agent, monkeypatch, body, hops):
    agent.client.capacity.max_model_len = 2**16
    agent.says("a<|user|>")
    submitted, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *work: submitted.append(work) or submit(*work))
    assert agent.http.post("/v1/completions", json=body).status_code == 200
    assert len(submitted) == hops


def test_a_million_tokens_and_500_tools_pass_and_stall_no_stream(agent):
    agent.client.capacity.max_model_len = 2**21
    agent.says("a<|user|>")
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": "words " * 50}}}
    messages = [{"role": role, "content": "some words, " * 85} for role in ("user", "assistant") * 500]
    body = json.dumps({"messages": messages, "tools": tools(500, **schema), "tool_choice": "required"})

    async def longest_pause_s():
        transport = httpx.ASGITransport(agent.http.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
            posting, times = asyncio.ensure_future(http.post("/v1/chat/completions", content=body)), [time.monotonic()]
            while not posting.done():
                await asyncio.sleep(0.001)
                times.append(time.monotonic())
        assert posting.result().json()["usage"]["prompt_tokens"] > 10**6
        return max(map(float.__sub__, times[1:], times)), times[-1] - times[0]

    with without_collections():
        tries = (asyncio.run(longest_pause_s()) for _ in range(3))  # the host may pause the whole process in one
        assert any(pause_s < min(0.5, total_s / 3) for pause_s, total_s in tries)
