"""Tools, reasoning and streams in all three protocols, before a scripted engine."""

import asyncio
import dataclasses
import math

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.http import event_stream
from glm_ray.ipc.admission import Refusal, Reserve, Unreserve
from glm_ray.ipc.requests import Abort, Token
from tests.api.helpers import BODIES, CHAT, HELLO, MESSAGES, RESPONSES, SCHEMA, call, chat, events, post

TWO_CALLS = f"hm</think>So{call('get', id='007')}{call('get')}<|observation|>"


def kinds(found):
    """Without repeats."""
    names = [event["type"].removeprefix("response.") for event in found]
    return [name for before, name in zip([None, *names], names, strict=False) if name != before]


@pytest.mark.parametrize("pace_s", [0.001, 0])
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (TWO_CALLS, {}, ("hm", "So", [["get", '{"id": "007"}'], ["get", "{}"]], "tool_calls")),
        (TWO_CALLS, {"parallel_tool_calls": False}, ("hm", "So", [["get", '{"id": "007"}']], "tool_calls")),
        (TWO_CALLS, {"max_tokens": 16}, ("hm", "So", [["get", '{"id": "00']], "length")),
        (TWO_CALLS, {"max_tokens": 1}, ("h", "", [], "length")),
        ("</think><tool_call>ping</tool_call><|observation|>", {}, ("", "", [["ping", "{}"]], "tool_calls")),
        ("</think><tool_call>ls</arg_key><|user|>", {}, ("", "<tool_call>ls</arg_key>", [], "stop")),
        (f"</think>{call('get')}<|user|>", {"tool_choice": "none"}, ("", call("get"), [], "stop")),
    ],
)
def test_chat(agent, script, fields, expected, pace_s):
    agent.says(script)
    agent.pace_s = pace_s
    assert chat(agent, **fields) == expected


def test_a_template_that_ignores_the_flag_leaks_no_reasoning(agent):
    agent.serve(
        dataclasses.replace(agent.model, template=ChatTemplate("{{ messages[0].content }}<|assistant|><think>"))
    )
    agent.says("hm</think>4<|user|>")
    assert chat(agent, chat_template_kwargs={"enable_thinking": False}) == ("hm", "4", [], "stop")


@pytest.mark.parametrize(
    ("script", "count"),
    [("hé</think>4<|user|>", 3), (f"ab{call('get')}<|user|>", 2), ("abcd<|user|>", 4), ("</think><|user|>", 0)],
)
def test_reasoning_tokens_are_counted_without_their_tags(agent, script, count):
    agent.says(script)
    usage = post(agent, CHAT, n=2).json()["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (
        2 * len(agent.script),
        {"reasoning_tokens": 2 * count},
    )
    assert events(agent, CHAT, n=2, stream_options={"include_usage": True})[-1]["usage"] == usage
    assert post(agent, RESPONSES).json()["usage"]["output_tokens_details"] == {"reasoning_tokens": count}


@pytest.mark.parametrize(
    ("route", "none", "required", "named"),
    [
        (CHAT, "none", "required", {"type": "function", "function": {"name": "get"}}),
        (MESSAGES, {"type": "none"}, {"type": "any"}, {"type": "tool", "name": "get"}),
        (RESPONSES, "none", "required", {"type": "function", "name": "get"}),
    ],
)
def test_tool_choice_changes_the_logits_processing_and_not_the_prompt(agent, route, none, required, named):
    agent.says(TWO_CALLS)
    requests = []
    for tool_choice in (None, none, required, named):
        post(agent, route, tool_choice=tool_choice)
        requests.append(agent.last_request)
    auto, none, required, named = (request.logits_processing for request in requests)
    assert all(request.prompt == requests[0].prompt for request in requests) and auto is None
    assert none.logit_bias == {agent.model.tokenizer.tag_ids["<tool_call>"]: -math.inf} and none.grammar is None
    assert required.grammar and named.grammar not in (None, required.grammar)


def test_messages_whole_and_in_anthropics_order(agent):
    agent.says(TWO_CALLS)
    whole, found = Message.model_validate(post(agent, MESSAGES).json()), events(agent, MESSAGES)
    thinking, text, *uses = whole.content
    assert (thinking.thinking, text.text, [use.input for use in uses]) == ("hm", "So", [{"id": "007"}, {}])
    assert (whole.stop_reason, whole.usage.cache_read_input_tokens) == ("tool_use", 16)
    assert (whole.usage.input_tokens + 16, whole.usage.output_tokens) == (
        len(agent.last_request.prompt),
        len(agent.script),
    )
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(found)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(found) == ["message_start", *block * 4, "message_delta", "message_stop"]
    assert found[0]["message"]["content"] == [] and found[0]["message"]["usage"]["cache_read_input_tokens"] == 16
    assert [event["index"] for event in found if event["type"] == "content_block_stop"] == [0, 1, 2, 3]
    assert found[-2]["usage"] == whole.usage.model_dump(exclude_unset=True)
    counted = agent.http.post("/v1/messages/count_tokens", json=BODIES[MESSAGES]).json()
    assert counted == {"input_tokens": len(agent.last_request.prompt)}


def test_why_a_message_stops(agent):
    def stop(**fields):
        reply = post(agent, MESSAGES, **fields).json()
        assert events(agent, MESSAGES, **fields)[-2]["delta"].items() <= reply.items()
        return reply["stop_reason"], reply["stop_sequence"]

    agent.says("</think>one two<|user|>")
    assert stop() == ("end_turn", None) and stop(stop_sequences=["x", "tw"]) == ("stop_sequence", "tw")
    assert stop(max_tokens=2) == ("max_tokens", None)
    agent.client.capacity.max_model_len = len(agent.last_request.prompt) + 2
    assert stop(max_tokens=32000) == ("model_context_window_exceeded", None)


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"model": "claude"}, 404, "not_found_error", "'claude'"),
        ({"messages": [{"role": "user", "content": "x" * 10**5}]}, 400, "invalid_request_error", "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "'image'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "bash_20250124"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "mcp_servers"),
        ({"system": "x" * 2**25}, 413, "request_too_large", "32 MiB"),
    ],
)
def test_messages_errors_have_anthropics_shape(agent, fields, status, kind, cause):
    response = agent.http.post(MESSAGES, json=BODIES[MESSAGES] | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]


def test_responses_whole_and_streamed(agent):
    agent.says(TWO_CALLS)
    whole, found = Response.model_validate(post(agent, RESPONSES).json()), events(agent, RESPONSES)
    reasoning, _, *calls = whole.output
    assert (whole.status, reasoning.content[0].text, whole.output_text) == ("completed", "hm", "So")
    assert [(made.name, made.arguments) for made in calls] == [("get", '{"id": "007"}'), ("get", "{}")]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(found)

    def item(name, *around):
        return ["output_item.added", *around[:1], f"{name}.delta", f"{name}.done", *around[1:], "output_item.done"]

    parts = "content_part.added", "content_part.done"
    items = item("reasoning_text", *parts) + item("output_text", *parts) + item("function_call_arguments") * 2
    assert kinds(found) == ["created", "in_progress", *items, "completed"]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert done == found[-1]["response"]["output"] and len({item["id"] for item in done}) == 4
    cut = events(agent, RESPONSES, max_output_tokens=16)[-1]
    assert (cut["type"], cut["response"]["output"][-1]["status"]) == ("response.incomplete", "incomplete")


def test_nested_and_custom_tools_are_callable_and_hosted_ones_skipped(agent):
    def function(name):
        return {"type": "function", "name": name, "parameters": SCHEMA}

    spaces = [{"type": "namespace", "name": "git", "tools": [function("log"), function("get")]}, function("get")]
    tools = [*spaces, {"type": "web_search"}, {"type": "custom", "name": "patch"}]
    agent.says(
        f"</think>{call('log', id='1')}{call('git.get')}{call('get')}{call('patch', input=' *** 1')}<|observation|>"
    )
    output = post(agent, RESPONSES, tools=tools).json()["output"]
    assert [(item.get("namespace"), item["name"], item.get("arguments", item.get("input"))) for item in output] == [
        ("git", "log", '{"id": "1"}'),
        ("git", "get", "{}"),
        (None, "get", "{}"),
        (None, "patch", " *** 1"),
    ]
    before = agent.last_request.prompt
    assert "web_search" not in agent.decode(before)
    assert kinds(events(agent, RESPONSES, tools=tools))[-4:-2] == [
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
    ]
    post(agent, RESPONSES, tools=tools, input=[HELLO, *output])
    assert agent.last_request.prompt[:-2] == before + agent.script[:-1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: this server keeps no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "keeps no responses"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        *[({field: value}, field) for field, value in {"background": True, "top_logprobs": 2, "n": 2}.items()],
        ({"max_tokens": 3}, "use max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_responses_refuses_by_name(agent, fields, cause):
    response = agent.http.post(RESPONSES, json=BODIES[RESPONSES] | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("fields", [{}, {"stop": "END"}])
def test_a_call_that_was_cut_off_is_never_reported_as_complete(agent, fields):
    agent.says("</think><tool_call>get<arg_key>id</arg_key><arg_value>rm a END/b<|user|>")
    assert chat(agent, **fields)[-1] == "length"
    message, response = (post(agent, route, **fields).json() for route in (MESSAGES, RESPONSES))
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_an_image_from_a_tool_is_named_to_the_model(agent):
    agent.says("<|user|>")
    result = {"type": "tool_result", "content": [{"type": "image", "source": {}}]}
    for route, fields in (
        (CHAT, {"messages": [{"role": "tool", "content": [{"type": "image_url"}]}]}),
        (MESSAGES, {"messages": [{"role": "user", "content": [result]}]}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": [{"type": "input_image"}]}]}),
    ):
        post(agent, route, **fields)
        assert "<tool_response>[An image was here" in agent.decode(agent.last_request.prompt)


def test_a_call_that_was_cut_off_can_be_sent_back(agent):
    agent.says(TWO_CALLS)
    cut = post(agent, CHAT, max_tokens=16).json()["choices"][0]["message"]
    post(agent, CHAT, messages=[HELLO, cut])
    assert "<arg_value>00</arg_value>" in agent.decode(agent.last_request.prompt)


@pytest.mark.parametrize("route", BODIES)
def test_a_waiting_stream_is_kept_alive_and_then_refused_by_an_event(agent, monkeypatch, route):
    def refuse_after(delay_s):
        def admit(reservation):
            refusal = Refusal(reservation.request_id, 503, "It waited too long.")
            asyncio.get_running_loop().call_later(delay_s, agent.client.handle, "admission", refusal)

        agent.admit = admit

    refuse_after(0)
    assert agent.http.post(route, json=BODIES[route] | {"stream": True}).status_code == 503
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", 0.02)
    refuse_after(0.3)
    found = events(agent, route)
    expected = {MESSAGES: ["message_start", "ping", "error"], RESPONSES: ["created", "in_progress", "error", "failed"]}
    if route == CHAT:
        assert post(agent, route, stream=True).text.count(": keep-alive\n\n") > 2
    else:
        assert kinds(found) == expected[route] and len(found) > 6
    assert [event["error"]["message"] for event in found if "error" in event] == ["It waited too long."]


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_keep_alives_in_a_long_prefill_leave_one_valid_reply(agent, monkeypatch, route):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", 0.02)
    agent.says("</think>a<|user|>")
    agent.pace_s = 0.15
    names = kinds(events(agent, route))
    first, waiting, last = (
        ("message_start", "ping", "message_stop") if route == MESSAGES else ("created", "in_progress", "completed")
    )
    assert (names[:2], names.count(first), names[-1]) == ([first, waiting], 1, last)


def test_one_choices_failure_frees_the_others(agent):
    admit = agent.admit

    def refuse_the_third(reservation):
        if reservation.request_id.endswith("-2"):
            refusal = Refusal(reservation.request_id, 429, "Full.")
            asyncio.get_running_loop().call_later(0.02, agent.client.handle, "admission", refusal)
        else:
            admit(reservation)

    agent.admit = refuse_the_third
    agent.says("a" * 5000)
    assert agent.http.post(CHAT, json=BODIES[CHAT] | {"n": 3}).status_code == 429
    reserved, freed, aborted = (
        {message.request_id for message in agent.sent if isinstance(message, kind)}
        for kind in (Reserve, Unreserve, Abort)
    )
    assert len(reserved) == 3 and freed == reserved and len(aborted) == 2


def test_all_choices_ask_for_room_before_the_first_has_a_token(agent):
    agent.pace_s, admit, handle, events = 0.2, agent.admit, agent.client.handle, []
    agent.admit = lambda reservation: events.append(type(reservation)) or admit(reservation)
    agent.client.handle = lambda sender, message: events.append(type(message)) or handle(sender, message)
    agent.http.post("/v1/completions", json={"prompt": [1] * 300, "n": 3, "max_tokens": 1})
    assert events[: events.index(Token)].count(Reserve) == 3
