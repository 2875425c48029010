"""The settings that shape the API: names, the template, requests' defaults and CORS."""

import json

import pytest
from starlette.testclient import TestClient

from glm_ray.api.http.cors import with_cors
from glm_ray.api.http.keys import ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from glm_ray.errors import DeploymentError
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES

COMPLETIONS = "/v1/completions"
BODIES = {
    CHAT: {"messages": [HELLO]},
    MESSAGES: {"messages": [HELLO]},
    RESPONSES: {"input": "hi"},
    COMPLETIONS: {"prompt": "hi"},
}
SHOWS_OPTIONS = "{{ messages[0].content }}:{{ enable_thinking }}:{{ reasoning_effort }}:{{ clear_thinking }}"
OFF, LOW = {"enable_thinking": False}, {"reasoning_effort": "low"}
PAGE = "https://chat.example.com"


@pytest.fixture
def serve(agent, scripted_folder):
    agent.says("the quick brown fox jumps over<|user|>")

    def run(**args):
        agent.serve(ServedModel.read(Settings.parse({"model": "tiny"} | args), scripted_folder))

    return run


def ask(agent, route, **fields):
    response = agent.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("route", BODIES)
def test_every_name_is_served_and_the_first_is_reported(agent, serve, route):
    serve(served_model_name=["glm", "org/old", "glm"])
    assert ask(agent, route, model="org/old")["model"] == ask(agent, route, model="glm")["model"] == "glm"
    refusal = agent.http.post(route, json=BODIES[route] | {"model": "tiny"})
    assert refusal.status_code == 404 and "'glm', 'org/old'" in refusal.text
    assert [model["id"] for model in agent.http.get("/v1/models").json()["data"]] == ["glm", "org/old"]
    assert agent.http.get("/v1/models/org/old").json()["id"] == "org/old"


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("t.jinja", "utf-8", "\n"), ("t.txt", "utf-8-sig", "\r\n"), ("t", "utf-16", "\r\n"), ("t.json", "utf-8", "\n")],
)
def test_a_template_as_people_save_it_replaces_the_checkpoints(agent, serve, tmp_path, name, encoding, newline):
    source = "Q:\n{{ messages[0].content }}\nA:\n"
    text = json.dumps({"chat_template": source}) if name.endswith(".json") else source
    (tmp_path / name).write_text(text, encoding, newline=newline)
    serve(chat_template=str(tmp_path / name))
    for route in (CHAT, MESSAGES, RESPONSES):
        ask(agent, route)
        assert agent.decode(agent.last_request.prompt) == "Q:\nhi\nA:"


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "Can't read"), ("", "leaves a user's message out"), ("{% if %}", "line 1"), ("{{ a.b.c }}", "undefined")],
)
def test_a_wrong_template_stops_the_start(serve, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t").write_text(text)
    with pytest.raises(DeploymentError, match=f"^chat_template: .*{cause}"):
        serve(chat_template=str(tmp_path / "t"))


@pytest.mark.parametrize(
    ("defaults", "fields", "in_openai", "in_messages"),
    [
        ({}, {}, "::", "False::"),
        ({"enable_thinking": "false"}, {}, "False::", "False::"),
        ({"reasoning_effort": "none"}, {}, "False::", "False::"),
        ({"enable_thinking": True, "clear_thinking": False}, {}, "True::False", "True::False"),
        (LOW, {}, ":low:", "False::"),
        (OFF | LOW, {}, "False::", "False::"),
        (OFF | LOW, {"thinking": {"type": "enabled"}}, "True:low:", "True:low:"),
        (OFF | LOW, {"reasoning": {"effort": "high"}}, ":high:", "True:high:"),
        (OFF, {"reasoning": {"enabled": True}}, "::", "True::"),
        (OFF, {"thinking_token_budget": 9}, "::", "True::"),
        ({"enable_thinking": True} | LOW, {"reasoning_effort": "none"}, "False::", "False::"),
        ({"enable_thinking": True} | LOW, {"chat_template_kwargs": OFF}, "False::", "False::"),
        ({"clear_thinking": False}, {"thinking": {"clear_thinking": True}}, "::True", "False::True"),
    ],
)
def test_the_servers_thinking_holds_unless_a_request_speaks_of_it(
    agent, serve, tmp_path, defaults, fields, in_openai, in_messages
):
    (tmp_path / "t").write_text(SHOWS_OPTIONS)
    serve(chat_template=str(tmp_path / "t"), default_chat_template_kwargs=defaults)
    for route, shown in {CHAT: in_openai, RESPONSES: in_openai, MESSAGES: in_messages}.items():
        ask(agent, route, **fields)
        assert agent.decode(agent.last_request.prompt) == f"hi:{shown}"
    counted = agent.http.post("/v1/messages/count_tokens", json=BODIES[MESSAGES] | fields).json()
    assert counted["input_tokens"] == len(agent.last_request.prompt)


@pytest.mark.parametrize("route", BODIES)
def test_the_servers_sampling_holds_unless_a_request_has_its_own(agent, serve, route):
    serve(override_generation_config={"temperature": "0.5", "top_k": 7, "repetition_penalty": 1.25})
    ask(agent, route, top_k=None)
    request = agent.last_request
    assert (request.sampling.temperature, request.sampling.top_k) == (0.5, 7)
    assert request.logits_processing.repetition_penalty == 1.25
    ask(agent, route, temperature=0, repetition_penalty=1)
    request = agent.last_request
    assert (request.sampling.temperature, request.sampling.top_k, request.logits_processing) == (0, 7, None)


@pytest.mark.parametrize(
    ("route", "field", "ending"),
    [
        (CHAT, "max_tokens", "'finish_reason': 'length'"),
        (COMPLETIONS, "max_tokens", "'finish_reason': 'length'"),
        (MESSAGES, "max_tokens", "'stop_reason': 'max_tokens'"),
        (RESPONSES, "max_output_tokens", "'reason': 'max_output_tokens'"),
    ],
)
def test_no_reply_passes_the_servers_cap(agent, serve, route, field, ending):
    serve(override_generation_config={"max_new_tokens": 3})
    for asked, allowed in ((None, 3), (32000, 3), (2, 2)):
        assert ending in str(ask(agent, route, **{field: asked})) and agent.last_request.max_tokens == allowed
    refusal = agent.http.post(route, json=BODIES[route] | {"min_tokens": 4})
    assert refusal.status_code == 400 and "max_new_tokens" in refusal.text


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("served_model_name", [], "list of names"),
        ("served_model_name", ["glm", 4.5], "in quotes"),
        ("default_chat_template_kwargs", {"enable_thinking": "never"}, "true or false"),
        ("default_chat_template_kwargs", {"reasoning_effort": "lots"}, "one of none, minimal"),
        ("override_generation_config", {"max_tokens": 5}, "nearest is max_new_tokens"),
        ("override_generation_config", {"top_p": 95}, "top_p"),
        ("override_generation_config", {"top_k": 2**63}, "top_k"),
        ("override_generation_config", "{", "mapping"),
        ("allowed_origins", ["chat.example.com"], "a scheme and a host"),
        ("allowed_origins", [f"{PAGE}/app"], "no path"),
        ("allowed_origins", ["https://*.example.com"], "a scheme and a host"),
    ],
)
def test_a_bad_value_is_refused(key, value, cause):
    with pytest.raises(DeploymentError, match=f"^Bad setting. {key}.*{cause}"):
        Settings.parse({"model": "m", key: value})


def test_only_allowed_pages_may_call_and_they_still_need_a_key(agent, monkeypatch):
    monkeypatch.setenv("GLM_RAY_API_KEY", "hush")
    agent.says("Yes.<|user|>")

    def client(origins):
        settings = Settings.parse({"model": "m", "allowed_origins": origins})
        app = create_app(agent.model, agent.client, None, ApiKeys(settings, "127.0.0.1"))
        return TestClient(with_cors(app, settings.allowed_origins), raise_server_exceptions=False)

    def preflight(http, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-api-key"}
        return http.options(CHAT, headers={"Origin": origin} | asked)

    allows, http = "Access-Control-Allow-Origin", client("https://Chat.example.com:443/, http://localhost:3000")
    assert allows not in preflight(client(None), PAGE).headers
    assert allows not in preflight(http, "https://other.example.com").headers
    assert preflight(client("*"), PAGE).headers[allows] == "*"
    answer = preflight(http, PAGE)
    assert (answer.status_code, answer.headers[allows]) == (200, PAGE)
    assert answer.headers["Access-Control-Allow-Headers"] == "authorization,x-api-key"
    with_key = {"Origin": PAGE, "Authorization": "Bearer hush"}
    answers = [
        http.post(CHAT, json=BODIES[CHAT], headers={"Origin": PAGE}),
        http.post(CHAT, json=BODIES[CHAT] | {"stream": True}, headers=with_key),
        http.get("/status", headers=with_key),  # This application has no overview to ask.
    ]
    assert [(found.status_code, found.headers[allows]) for found in answers] == [(401, PAGE), (200, PAGE), (500, PAGE)]
