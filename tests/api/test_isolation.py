"""No request within the limits stalls or exhausts an ingress. benchmarks/isolation.py has the figures."""

import asyncio
import dataclasses
import gc
import json
import threading
import tracemalloc
from unittest.mock import Mock

import pytest

from glm_ray.api import limits, size_checks
from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.grammars import validation
from glm_ray.api.http import exchange, lanes, output_collector
from glm_ray.api.protocols import fields
from glm_ray.api.protocols.openai.choices import ChoicesReply
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.ipc.admission import Capacity, FullQueue
from glm_ray.ipc.records import PeerLost
from tests.api.helpers import Call, settle

KIB, MIB = 2**10, 2**20
ROUTES = ["/v1/completions", "/tokenize"]


def body_of(size_bytes, **others):
    return json.dumps({"prompt": "a", "max_tokens": 1} | others).encode().ljust(size_bytes)


def refusals(api):
    totals = api.client.counters.counts.totals.copy()
    for counts in (message for message in api.sent if hasattr(message, "totals")):
        totals |= {key: totals.get(key, 0) + count for key, count in counts.totals.items()}
    return {cause: count for (name, cause), count in totals.items() if name == "refusals"}


@pytest.fixture
def parses(monkeypatch):
    monkeypatch.setattr(fields, "read_json", spy := Mock(wraps=fields.read_json))
    return spy


class SkippingLoop(asyncio.SelectorEventLoop):
    now_s = 0.0

    def time(self):
        return self.now_s


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("first_bytes", "bytes_per_s", "status", "seconds"),
    [
        pytest.param(0, 0, 408, 31, id="none"),
        pytest.param(8 * MIB, 0, 408, 31, id="stalled"),
        pytest.param(8 * MIB, 1, 408, 31, id="dripping"),
        pytest.param(0, 20 * KIB, 200, 100, id="slow"),
    ],
)
def test_a_body_must_keep_coming(agent, route, first_bytes, bytes_per_s, status, seconds):
    async def upload():
        call, loop = Call(agent, route, body_of(first_bytes), is_whole=False), asyncio.get_running_loop()
        await settle()
        while loop.now_s < 100 and not call.task.done():
            loop.now_s += 1.01
            call.send(b" " * bytes_per_s)
            await settle()
        call.send(b"", more=False)
        return await call.status(), loop.now_s

    agent.pace_s = 0
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        assert runner.run(upload()) == (status, pytest.approx(seconds, abs=1.1))
    assert refusals(agent) == ({"body_timeout": 1} if status == 408 else {})


@pytest.mark.parametrize("route", ROUTES)
def test_surplus_bodies_are_answered_at_once_and_smaller_ones_still_pass(agent, monkeypatch, route):
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", 32 * MIB)

    async def upload():
        stalled = [Call(agent, route, body_of(MIB), is_whole=False) for _ in range(20)]
        await settle()
        assert [await call.status() for call in stalled if call.task.done()] == [429] * 11
        assert await Call(agent, route, is_whole=False, stated_bytes=MIB).status() == 429
        assert await Call(agent, route, body_of(MIB // 2)).status() == 200
        for call in stalled:
            call.leave()
        await settle()
        assert await Call(agent, route, body_of(MIB + MIB // 3)).status() == 200

    asyncio.run(upload())
    assert refusals(agent) == {"ingress_full": 12}


def test_a_body_that_is_under_way_takes_all_of_its_room(agent):
    async def upload():
        size = limits.MAX_BODY_BYTES
        begun = [Call(agent, ROUTES[0], body_of(MIB), is_whole=False, stated_bytes=size) for _ in range(20)]
        await settle()
        assert [await call.status() for call in begun if call.task.done()] == [429] * 11
        small = Call(agent, ROUTES[0], body_of(KIB), is_whole=False)
        await settle()
        begun[0].send(b" " * (size - MIB), more=False)
        assert await begun[0].status() == 200 and not small.task.done()

    asyncio.run(upload())


def test_headers_alone_take_no_room_and_a_burst_of_long_turns_fits(agent):
    async def upload():
        idle = [Call(agent, ROUTES[0], is_whole=False, stated_bytes=limits.MAX_BODY_BYTES) for _ in range(100)]
        turn = body_of(MIB)
        burst = [Call(agent, ROUTES[0], turn, is_whole=False) for _ in range(300)]
        await settle()
        assert not any(call.task.done() for call in idle + burst)

    asyncio.run(upload())


@pytest.mark.parametrize(("size_bytes", "status"), [(MIB, 200), (2 * MIB, 429)])
def test_only_a_huge_body_counts_until_its_reply_ends(agent, monkeypatch, size_bytes, status):
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", limits.ROOM_PER_BODY_BYTE * size_bytes)

    async def upload():
        is_queued, admit = asyncio.Event(), agent.admit
        agent.admit = lambda _: is_queued.set()
        queued = Call(agent, ROUTES[0], body_of(size_bytes))
        await is_queued.wait()
        agent.admit = admit
        assert await Call(agent, ROUTES[0], body_of(size_bytes)).status() == status
        assert not queued.task.done()

    asyncio.run(upload())


@pytest.mark.parametrize("route", ROUTES)
def test_work_for_a_client_that_has_gone_is_dropped_and_huge_bodies_hold_up_no_others(agent, parses, route):
    has_begun, may_end = threading.Event(), threading.Event()

    def parse_slowly(body):
        if len(body) >= limits.HUGE_BODY_BYTES:
            has_begun.set()
            may_end.wait(20)
        return json.loads(body)

    async def upload():
        first, *gone, last = [Call(agent, route, body_of(limits.HUGE_BODY_BYTES)) for _ in range(6)]
        await asyncio.to_thread(has_begun.wait, 20)
        assert await Call(agent, route, body_of(MIB)).status() == 200
        for call in gone:
            call.leave()
            await call.status()
        await settle()
        may_end.set()
        assert [await first.status(), await last.status()] == [200, 200]

    parses.side_effect = parse_slowly
    asyncio.run(upload())
    assert parses.call_count == 3


@pytest.mark.parametrize(
    ("ignored", "cause"),
    [
        pytest.param(lambda: dict.fromkeys(range(2**18), 0), "262144 JSON values", id="keys"),
        pytest.param(lambda: ["a"] * 2**18, "262144 JSON values", id="strings"),
        pytest.param(lambda: [0.5, 1e-9] * 2**17, "262144 JSON values", id="fractions"),
        pytest.param(lambda: [[[0]]] * 2**17, "262144 JSON values", id="lists"),
        pytest.param(lambda: [0] * (2**22 + 2), "4194304 token ids", id="ids"),
        pytest.param(lambda: 10**400, "400 digits", id="digits"),
    ],
)
def test_too_many_values_are_refused_unparsed(agent, parses, ignored, cause):
    response = agent.http.post(ROUTES[0], content=body_of(0, ignored=ignored()))
    assert response.status_code == 413 and cause in response.json()["error"]["message"]
    assert not parses.called and refusals(agent) == {"too_long": 1}


@pytest.mark.parametrize(
    "ignored",
    [
        pytest.param(lambda: [7] * 2**22, id="ids"),
        pytest.param(lambda: [{"role": "user", "content": "hi"}] * limits.MAX_MESSAGES, id="messages"),
        pytest.param(lambda: ['\\", ["' * 2**18, "1" * 1000], id="JSON in a string"),
    ],
)
def test_the_count_of_values_leaves_the_other_limits_whole(agent, ignored):
    assert agent.http.post(ROUTES[0], content=body_of(0, ignored=ignored())).status_code == 200


@pytest.mark.parametrize("size_bytes", [0, 16 * KIB, 64 * KIB])
@pytest.mark.parametrize(
    ("priorities_to_beat", "extra_fields", "status", "is_parsed"),
    [
        ({b"": 0}, {}, 429, False),
        ({b"": 0}, {"priority": 0}, 429, True),
        ({b"": 0}, {"metadata": {"priority": -1}}, 429, True),
        ({b"": 0}, {"priority": -1}, 200, True),
        ({b"": 1}, {}, 200, True),
    ],
)
def test_a_full_queue_refuses_before_the_work(
    agent, monkeypatch, parses, size_bytes, priorities_to_beat, extra_fields, status, is_parsed
):
    encoded, encode = [], ApiRequest.prompt_token_ids
    monkeypatch.setattr(ApiRequest, "prompt_token_ids", lambda *arguments: encoded.append(1) or encode(*arguments))
    agent.client.handle("admission", Capacity(100, full_queue=FullQueue("It is full.", priorities_to_beat)))
    response = agent.http.post(ROUTES[0], content=body_of(size_bytes, **extra_fields))
    assert (response.status_code, parses.called, bool(encoded)) == (status, is_parsed, status == 200)
    if status == 429:
        assert response.headers["retry-after"] and response.json()["error"]["message"] == "It is full."
        assert refusals(agent) == {"queue_full": 1}


def test_a_queue_that_fills_during_a_burst_refuses_the_rest_unparsed(agent, parses):
    def fill(body):
        agent.client.capacity.full_queue = FullQueue("It is full.", {b"": 0})
        return json.loads(body)

    async def burst():
        calls = [Call(agent, ROUTES[0], body_of(64 * KIB)) for _ in range(100)]
        return {await call.status() for call in calls}

    parses.side_effect = fill
    assert asyncio.run(burst()) == {429} and parses.call_count <= 4


def test_a_lost_admission_takes_its_full_queue_along(agent):
    agent.client.handle("admission", Capacity(100, full_queue=FullQueue("It is full.", {b"": 0})))

    async def lose():
        agent.client.handle("admission", PeerLost())
        agent.client.check_queue(b"", 0)

    asyncio.run(lose())


@pytest.mark.parametrize("route", ROUTES)
def test_a_burst_of_small_bodies_gets_only_so_much_of_one_iteration_of_the_loop(agent, monkeypatch, parses, route):
    monkeypatch.setattr(lanes, "_BUDGET_PER_ITERATION_S", 1e-9)
    on_the_loop = []

    async def bursts():
        for _ in range(2):
            calls = [Call(agent, route, body_of(0)) for _ in range(20)]
            assert {await call.status() for call in calls} == {200}

    parses.side_effect = lambda body: on_the_loop.append(threading.get_ident()) or json.loads(body)
    asyncio.run(bursts())
    assert on_the_loop.count(threading.get_ident()) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_no_collection_goes_through_a_huge_reply(agent, monkeypatch, stream):
    monkeypatch.setattr(exchange, "_HUGE_REPLY_ENTRIES", 100)
    collects, token_text = set(), ChoicesReply.token_text
    monkeypatch.setattr(
        ChoicesReply, "token_text", lambda *arguments: collects.add(gc.isenabled()) or token_text(*arguments)
    )
    body = body_of(0, prompt=[7] * 50, prompt_logprobs=1, stream=stream)
    assert agent.http.post(ROUTES[0], content=body).status_code == 200
    assert collects == {False} and gc.isenabled()


def test_a_small_request_can_not_grow_without_bound(agent, monkeypatch):
    monkeypatch.setattr(size_checks, "MAX_DECODED_BYTES", 100)
    monkeypatch.setattr(size_checks, "MAX_GRAMMARS_BYTES", 3000)
    marker = agent.model.tokenizer.backend.token_to_id("<|user|>")
    shape = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 1000]}}}

    def statuses(count):
        return [
            agent.http.post("/detokenize", json={"tokens": [marker] * 4 * count}).status_code,
            agent.http.post(ROUTES[0], content=body_of(0, prompt=[marker] * 4, n=count, echo=True)).status_code,
            agent.http.post(ROUTES[0], content=body_of(0, n=count, response_format=shape)).status_code,
        ]

    assert statuses(2) == [200, 200, 200] and statuses(4) == [413, 413, 400]


def test_threads_do_not_run_far_ahead_of_a_busy_loop():
    done, pools = [], lanes.Lanes()

    async def burst():
        jobs = asyncio.gather(*(pools.run("slow", lambda: done.append(1)) for _ in range(200)))
        await asyncio.sleep(0)
        threading.Event().wait(0.2)
        assert len(done) <= 32
        await jobs

    asyncio.run(burst())
    assert len(done) == 200


def test_new_grammars_hold_up_neither_the_loop_nor_other_turns(agent, monkeypatch):
    def shaped(word):
        return body_of(64 * KIB, guided_choice=[word])

    def adding(role):
        tool = {"name": "f", "strict": True, "input_schema": {"properties": {role: {"type": "integer"}}}}
        turn = {"role": role, "content": [{"type": "tool_addition", "tool": {"definition": tool}}]}
        return json.dumps({"messages": [turn, {"role": "user", "content": "hi"}], "max_tokens": 1}).encode()

    def compile_slowly(*arguments, **options):
        threads.add(threading.current_thread().name.partition("_")[0])
        may_end.wait(20)
        return run(*arguments, **options)

    async def requests():
        assert await Call(agent, ROUTES[0], shaped("known")).status() == 200
        monkeypatch.setattr(validation.subprocess, "run", compile_slowly)
        new = [Call(agent, "/v1/messages", adding(role)) for role in ("user", "assistant")]
        new += [Call(agent, ROUTES[0], shaped(f"new {number}")) for number in range(8)]
        others = [Call(agent, ROUTES[0], body) for body in (body_of(64 * KIB), shaped("known"))]
        assert [await call.status() for call in others] == [200, 200] and not any(call.task.done() for call in new)
        may_end.set()
        assert {await call.status() for call in new} == {200}

    threads, may_end, run = set(), threading.Event(), validation.subprocess.run
    asyncio.run(requests())
    assert threads == {"grammar"}


@pytest.fixture
def held_bytes():
    """Since the test began, with no collection of cycles."""
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


def chat_of(text, **others):
    return json.dumps(
        {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text} | others
    ).encode()


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/messages"])
def test_a_request_that_waits_or_was_refused_keeps_nothing_of_its_body(agent, held_bytes, route):
    with_a_macro = "{% macro text(m) %}{{ m.content.strip() }}{% endmacro %}{{ text(messages[0]) }}"
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(with_a_macro)))

    async def requests():
        is_queued = asyncio.Event()
        agent.admit = lambda _: is_queued.set()
        assert await Call(agent, route, chat_of("a " * 20_000)).status() == 400
        before = held_bytes()
        assert await Call(agent, route, chat_of("a " * MIB)).status() == 400
        queued = Call(agent, route, chat_of("a", ignored=list(map(str, range(10**5)))))
        await asyncio.wait_for(is_queued.wait(), 20)
        await settle()
        assert held_bytes() - before < MIB and not queued.task.done()

    asyncio.run(requests())


def test_the_cache_of_grammars_is_bounded(monkeypatch, held_bytes):
    monkeypatch.setattr(validation._outputs, "max_bytes", MIB)
    for letter in "abc":
        validation.as_lark(f'start: "{letter}"\n// {letter * 600 * KIB}', b"")
    assert held_bytes() < MIB


def test_a_whole_reply_keeps_only_the_tokens_that_it_reports_and_only_so_many(agent, monkeypatch):
    monkeypatch.setattr(output_collector, "MAX_OUTPUT_LOGPROBS", 1000)
    monkeypatch.setattr(output_collector, "_PIECES_PER_JOIN", 50)
    kept, whole = [], ChoicesReply.whole
    monkeypatch.setattr(
        ChoicesReply, "whole", lambda *arguments: kept.append(len(arguments[1][0].tokens)) or whole(*arguments)
    )
    agent.says(text := "ab" * 200)
    agent.pace_s = 1e-6  # Each token is still a piece of its extra_fields.

    def reply(**options):
        return agent.http.post(ROUTES[0], content=body_of(0, max_tokens=400, **options))

    plain, scored = reply().json(), reply(logprobs=1).json()
    assert plain["choices"][0]["text"] == text == "".join(scored["choices"][0]["logprobs"]["tokens"])
    assert plain["usage"] == scored["usage"] and kept[0] <= 16 and kept[1] == 400
    refused = reply(logprobs=2)
    assert refused.status_code == 413 and "stream it" in refused.text
    assert "error" not in reply(logprobs=2, stream=True).text


def test_what_responses_repeats_is_bounded(agent):
    response = agent.http.post("/v1/responses", json={"input": "hi", "metadata": {"a": "b" * limits.MAX_ECHOED_BYTES}})
    assert response.status_code == 413 and "metadata" in response.text
