"""Who used a deployment of two ingresses and a simulated GPU, by its counters and its log."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from glm_ray.version import VERSION
from tests.support.checkpoints import random_prompt
from tests.support.client import events, wait_until
from tests.support.commands import invoke
from tests.support.deployment import Deployment, small
from tests.support.server import ROOT

METRICS_PAGE = (ROOT / "docs/metrics.md").read_text()
KEYS = {"ci": "sk-first-secret", "bob": "sk-second-secret"}


@pytest.fixture(scope="module")
def shared_server(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    lines = [f"{KEYS['ci']} #: name=ci max_requests=2", f"{KEYS['bob']} #: name=bob", "sk-idle-secret #: name=idle"]
    (scratch / "keys").write_text("\n".join(lines))
    args = small(checkpoint(), api_key_file=str(scratch / "keys"), served_model_name='glm "tiny"')
    with Deployment(scratch, args, ingresses=2, simulated_gpu=True) as server:
        server.http.headers["x-api-key"] = KEYS["ci"]
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.recover()
    assert "secret" not in shared_server.log + shared_server.http.get("/metrics").text


def post(server, name, body, route="/v1/completions"):
    return server.http.post(route, json=body, headers={"x-api-key": KEYS[name]})


def samples(server, **headers):
    families = text_string_to_metric_families(server.http.get("/metrics", headers=headers).text)
    return [sample for family in families for sample in family.samples]


def used(server, name, outcome):
    labels = {"key_name": name, "outcome": outcome}
    found = {sample.name: sample.value for sample in samples(server) if sample.labels == labels}
    return Counter({name.removeprefix("glm_ray_key_").removesuffix("_total"): value for name, value in found.items()})


def test_the_counters_by_name_equal_each_clients_summed_usage(server):
    def client(name, rounds):
        total, prompt = Counter(), random_prompt(40 + rounds, name)
        chat = {"messages": [{"role": "user", "content": "a secret plan"}], "max_tokens": 4, "ignore_eos": True}
        for _ in range(rounds):
            usages = [
                post(server, name, server.body(prompt, 3 + rounds, n=2)).json()["usage"],
                post(server, name, chat, "/v1/chat/completions").json()["usage"],
            ]
            body = server.body(prompt, 5, stream=True, stream_options={"include_usage": True})
            usages.append(list(events(post(server, name, body)))[-1]["usage"])
            for usage in usages:
                total["requests"] += 1
                total["prompt_tokens"] += usage["prompt_tokens"]
                total["cached_tokens"] += usage["prompt_tokens_details"]["cached_tokens"]
                total["generation_tokens"] += usage["completion_tokens"]
                total["energy_joules"] += usage["estimated_joules"]
        return total

    before = {name: used(server, name, "completed") for name in KEYS}
    with ThreadPoolExecutor(2) as pool:
        totals = dict(zip(KEYS, pool.map(client, KEYS, (2, 3)), strict=True))
    for name, total in totals.items():
        assert all(total.values())
        assert dict(used(server, name, "completed") - before[name]) == pytest.approx(dict(total), abs=0.01)


def test_a_key_at_its_limit_gets_a_429_from_every_ingress_while_the_other_is_served(server):
    (hold := server.faults / "hold-decode-0").write_text("5")
    streams = [server.start_stream([1, 2, 3], 9) for _ in range(2)]
    wait_until(lambda: all(stream.token_ids for stream in streams), "both to run")
    for refusal in [post(server, "ci", server.body([1], 1)) for _ in range(2)]:
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
        assert "ci is at its limit of requests in flight (max_requests: 2)" in refusal.json()["error"]["message"]
    assert post(server, "bob", server.body([1], 1)).status_code == 200
    server.replace_admission()
    wait_until(lambda: server.status()["in_progress"] == 2, "both ingresses to connect")
    assert post(server, "ci", server.body([1], 1)).status_code == 429
    wait_until(lambda: used(server, "ci", "failed")["requests"], "the refusal to be counted")

    hold.unlink()
    assert [len(stream.result()[0]) for stream in streams] == [9, 9]
    with ThreadPoolExecutor(2) as pool:  # two clients, which never pause, fit a limit of two
        statuses = pool.map(lambda _: post(server, "ci", server.body([1], 1, n=3)).status_code, range(30))
    assert set(statuses) == {200}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_cancelled_work_is_counted_and_frees_its_place(server, role):
    before, prompt = used(server, "ci", "cancelled"), random_prompt(300, role)
    (hold := server.faults / f"hold-{role}-0").write_text("100" if role == "prefill" else "305")
    num_lines = len(server.request_lines())
    with server.stream(prompt, 50) as response:
        if role == "decode":
            next(events(response))
        else:
            wait_until(lambda: server.replicas("decode")[0]["running"], "the first chunk")
    [line] = wait_until(lambda: server.request_lines()[num_lines:], "the cancellation")
    hold.unlink()
    server.wait_idle()
    wait_until(lambda: {"requests", "prompt_tokens"} <= set(used(server, "ci", "cancelled") - before), "the counts")
    spent = used(server, "ci", "cancelled") - before
    assert (line["key_name"], line["outcome"], spent["requests"]) == ("ci", "cancelled", 1)
    assert spent["energy_joules"] > 0 and spent["generation_tokens"] == line["output_tokens"]
    if role == "prefill":
        assert 0 < spent["prompt_tokens"] < 300 and line["output_tokens"] == 0
    else:
        assert spent["prompt_tokens"] == 300 and 1 <= line["output_tokens"] < 50
    assert [len(stream.result()[0]) for stream in [server.start_stream([1], 40) for _ in range(2)]] == [40, 40]


def test_only_the_series_by_name_need_a_key(server):
    server.complete([1, 2, 3])
    with_key = {sample.name for sample in samples(server)}
    by_name = {name for name in with_key if name.startswith("glm_ray_key_")}
    assert len(by_name) == 5 and all(f"`{name.removeprefix('glm_ray_')}`" in METRICS_PAGE for name in by_name)
    for wrong in ("", "sk-wrong"):
        assert {sample.name for sample in samples(server, **{"x-api-key": wrong})} == with_key - by_name


def test_a_name_has_its_series_before_its_first_request(server):
    """Otherwise `increase` would miss all that it did until the next scrape."""
    for outcome in ("completed", "cancelled", "failed"):
        assert list(wait_until(partial(used, server, "idle", outcome), "its series", 10).values()) == [0] * 5


def test_status_shows_each_names_usage_only_with_a_key(server, monkeypatch):
    assert [post(server, "bob", server.body(prompt, 1)).status_code for prompt in ([1], [])] == [200, 400]
    wait_until(lambda: used(server, "bob", "failed")["requests"], "the refusal to be counted")
    requests = sum(used(server, "bob", outcome)["requests"] for outcome in ("completed", "failed"))
    shown = invoke("status", server.url).stdout
    assert f"""Model: glm "tiny"; glm-ray's version: {VERSION}""" in shown and "bob" not in shown
    monkeypatch.setenv("GLM_RAY_API_KEY", KEYS["ci"])
    assert re.search(rf"bob +{requests:.0f} ", invoke("status", server.url).stdout)


def test_metrics_have_the_model_the_version_and_each_requests_lengths_time_and_finish_reasons(server):
    def read():
        return Counter({(sample.name[8:], *sample.labels.values()): sample.value for sample in samples(server)})

    first_token_id = server.complete([1] * 30, 1)["choices"][0]["token_ids"][0]
    before = read()
    server.complete([1] * 30, 4, n=2)
    server.complete([1] * 30, 4, stop_token_ids=[first_token_id])
    moved = read() - before
    assert before["info", 'glm "tiny"', VERSION] == 1
    assert (moved["finished_choices_total", "length"], moved["finished_choices_total", "stop"]) == (2, 1)
    assert [moved["request_prompt_tokens_bucket", bound] for bound in ("20.0", "50.0")] == [0, 2]
    assert [moved["request_generation_tokens_bucket", bound] for bound in ("1.0", "5.0", "10.0")] == [1, 1, 2]
    logged_s = sum(line["total_s"] for line in server.request_lines()[-2:])
    assert (moved[("request_seconds_count",)], moved[("request_seconds_sum",)]) == (2, pytest.approx(logged_s, abs=0.1))
