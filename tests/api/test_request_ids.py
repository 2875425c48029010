"""One id in a request's headers, its reply and its line in the log."""

import json
from unittest.mock import Mock

import pytest
from msgspec.structs import replace
from ray.serve._private.http_util import RequestIdMiddleware
from starlette.testclient import TestClient

from glm_ray.api.http import record
from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.ipc.requests import Submit
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1, 2], "max_tokens": 2}


@pytest.fixture
def lines(monkeypatch):
    lines = []
    monkeypatch.setattr(record, "logger", Mock(info=lambda _, line: lines.append(json.loads(line))))
    return lines


@pytest.fixture
def http(api):
    """Behind what Serve puts in front of every application."""
    return TestClient(RequestIdMiddleware(api.http.app), raise_server_exceptions=False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "prefix"),
    [
        (COMPLETIONS, SHORT, "cmpl-"),
        (CHAT, {"messages": [HELLO], "max_tokens": 2}, "chatcmpl-"),
        (MESSAGES, {"messages": [HELLO], "max_tokens": 2}, "msg_"),
        (RESPONSES, {"input": "hi", "max_output_tokens": 2}, "resp_"),
    ],
)
def test_the_callers_id_is_in_the_headers_the_body_and_one_line(http, lines, route, body, prefix, stream):
    sent = 'job"7\\%s'
    response = http.post(route, json=body | {"stream": stream}, headers={"X-Request-Id": sent})
    assert response.headers.get_list("x-request-id") == response.headers.get_list("request-id") == [sent]
    assert f'"id":{json.dumps(prefix + sent)}' in response.text
    [line] = lines
    assert (line["request_id"], line["route"], line["finish_reason"]) == (sent, route, "length")


@pytest.mark.parametrize("sent", ["", "two words", "x" * 129])
def test_an_id_that_does_not_suit_a_log_is_replaced(http, lines, sent):
    response = http.post(COMPLETIONS, json=SHORT, headers={"X-Request-Id": sent})
    made = response.headers["request-id"]
    assert len(made) == 32 and response.json()["id"] == f"cmpl-{made}" and lines[0]["request_id"] == made


def test_requests_with_one_id_stay_apart_in_the_engine(api, http):
    for _ in range(2):
        assert http.post(COMPLETIONS, json=SHORT | {"n": 2}, headers={"X-Request-Id": "same"}).is_success
    assert len({message.request.id for message in api.sent if isinstance(message, Submit)}) == 4


def test_a_refusal_has_its_id_and_its_line_but_not_its_message(api, http, lines, monkeypatch):
    responses = [http.post(COMPLETIONS, json=SHORT | {"model": "private words"})]
    monkeypatch.setattr(CompletionRequest, "reply", Mock(side_effect=KeyError))
    responses.append(http.post(COMPLETIONS, json=SHORT))
    api.client.capacity = replace(api.client.capacity, draining=True)
    responses.append(http.post(COMPLETIONS, json=SHORT))
    assert [response.headers["request-id"] for response in responses] == [line["request_id"] for line in lines]
    assert [(line["outcome"], line["error_status"], line["error_cause"]) for line in lines] == [
        ("failed", 404, "invalid_request"),
        ("failed", 500, "internal_error"),
        ("failed", 503, "not_ready"),
    ]
    assert "private words" in responses[0].text and "private" not in str(lines)


def test_a_request_that_fails_midway_shows_the_work_that_it_took(api, http, lines):
    api.script = [5, 6, None]
    assert http.post(COMPLETIONS, json=SHORT | {"max_tokens": 9}).status_code == 503
    [line] = lines
    assert (line["error_cause"], line["output_tokens"], line["replays"]) == ("replays_exhausted", 2, 3)
