"""Who shares cached prefixes with whom: the real routes and scheduler, on a simulated model."""

from unittest.mock import Mock

import pytest
from starlette.testclient import TestClient

from glm_ray.api.grammars import validation
from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import FullQueue, Limits, Reserve
from glm_ray.ipc.requests import Submit
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import PAGE, Device

TEXT = "a secret of some length"
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
}


def cache_probe(api, path="/v1/completions", has_state=False, **options):
    """is_cached(key, **fields) -> whether that request found its prompt cached."""
    http = TestClient(create_app(api.model, api.client, None, ApiKeys(Settings(model="m")), **options))
    limits = Limits(PAGE, 200, 100, 50, 4, has_state, 40 if has_state else 0)
    engine = Engine(Scheduler(limits), Device(limits).launch)

    def is_cached(key="", **fields):
        assert http.post(path, json=BODIES[path] | fields, headers={"x-api-key": key}).status_code == 200
        [[token]] = engine.generate([api.last_request]).values()
        return token.cached_tokens > 0

    return is_cached


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_only_requests_with_the_same_salt_share(api, path, has_state):
    is_cached = cache_probe(api, path, has_state)
    salts = [None, "one", "two"]
    assert [is_cached(cache_salt=salt) for salt in salts * 2] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("shares", [False, True])
def test_keys_share_only_if_the_deployment_says_so(api, monkeypatch, shares):
    monkeypatch.setenv(KEYS_VARIABLE, "alice,bob")
    is_cached = cache_probe(api, **({"share_cache_between_keys": True} if shares else {}))
    assert [is_cached("alice"), is_cached("alice"), is_cached("bob"), is_cached("bob")] == [False, True, shares, True]
    assert [is_cached("alice", cache_salt="team"), is_cached("bob", cache_salt="team")] == [False, shares]


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_admission_and_the_replica_learn_the_key_and_priority_whoever_shares_the_cache(api, monkeypatch, path, shares):
    cache_probe(api, path)()
    monkeypatch.setenv(KEYS_VARIABLE, "alice,bob")
    is_cached = cache_probe(api, path, share_cache_between_keys=shares)
    is_cached("alice", priority=3), is_cached("bob"), is_cached("alice", priority=3, cache_salt="team")
    reserved = [(message.key, message.priority) for message in api.sent if isinstance(message, Reserve)]
    requests = [message.request for message in api.sent if isinstance(message, Submit)]
    assert reserved == [(request.key, request.priority) for request in requests]
    nobody, alice, bob, alice_again = reserved
    assert nobody == (b"", 0) and alice == alice_again == (alice[0], 3) and len({b"", alice[0], bob[0]}) == 3


def test_a_full_queue_refuses_early_only_the_keys_that_fill_it(api, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "alice,bob")
    http = TestClient(create_app(api.model, api.client, None, ApiKeys(Settings(model="m"))))

    def status(key):
        return http.post("/v1/completions", json=BODIES["/v1/completions"], headers={"x-api-key": key}).status_code

    assert status("alice") == 200
    api.client.capacity.full_queue = FullQueue("It is full.", {api.last_request.key: 0})
    assert [status("alice"), status("bob")] == [429, 200]


def test_admission_routes_by_the_salt_too(api):
    is_cached = cache_probe(api)
    for salt in ("one", "two", "one"):
        is_cached(cache_salt=salt)
    one, two, again = (message.prefixes for message in api.sent if isinstance(message, Reserve))
    assert one == again != two


@pytest.mark.parametrize("salt", ["", 7, ["a"]])
def test_a_salt_that_is_no_text_is_refused(api, salt):
    response = api.http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "cache_salt")


def test_a_schema_is_compiled_anew_for_another_salt(agent, monkeypatch):
    """In the ingress and in the replica alike, since both know a grammar by its source."""
    shaped, grammars = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a rare word"]}}}, []
    monkeypatch.setattr(validation.subprocess, "run", run := Mock(wraps=validation.subprocess.run))
    for salt in ("one", "two", "one"):
        body = {"prompt": "a", "max_tokens": 1, "response_format": shaped, "cache_salt": salt}
        assert agent.http.post("/v1/completions", json=body).status_code == 200
        grammars.append(agent.last_request.logits_processing.grammar)
    assert grammars[0] == grammars[2] != grammars[1] and run.call_count == 2
