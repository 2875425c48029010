"""The SDKs against a deployment, with an API key, on a checkpoint that calls a tool and then reads its result."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.deployment import Deployment
from tests.support.scripted import RESULT, write_scripted

KEY, QUESTION = "key-for-no-log", "A question-for-no-log?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
STREAMED = pytest.mark.parametrize("streamed", [False, True])
STRICT = pytest.mark.parametrize("strict", [False, True])


class Verdict(pydantic.BaseModel):
    answer: Literal["x"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("agents")
    (scratch / "keys").write_text(f"{KEY}\nanother  # team's")
    args = {"model": str(write_scripted(scratch / "model")), "served_model_name": "glm", "device": "cpu"}
    args |= {"tensor_parallel_size": 1, "api_key_file": str(scratch / "keys")}
    with Deployment(scratch, args) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
        server.wait_idle()
        assert server.replicas("decode")[0]["kv_tokens_received"]
        assert "ready after" in server.log and "for-no-log" not in server.log


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


@STREAMED
@STRICT
def test_chat_round_trip(gpt, streamed, strict):
    def reply(messages):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": strict}}]
        if not streamed:
            return gpt.chat.completions.create(model="glm", messages=messages, tools=tools)
        with gpt.chat.completions.stream(
            model="glm", messages=messages, tools=tools, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    [first] = reply(MESSAGES).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Need data")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    second = reply([*MESSAGES, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    [choice] = second.choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "Got it",
        "Bring sunglasses",
        "stop",
    )
    assert (
        second.usage.completion_tokens_details.reasoning_tokens == 2
        and second.usage.prompt_tokens_details.cached_tokens
    )


@STREAMED
@STRICT
def test_messages_round_trip(claude, streamed, strict):
    fixed = {"model": "glm", "tools": [{"name": "weather", "input_schema": SCHEMA, "strict": strict}]}
    fixed["thinking"] = {"type": "enabled", "budget_tokens": 1024}

    def reply(messages):
        if not streamed:
            return claude.messages.create(messages=messages, max_tokens=2000, **fixed)
        with claude.messages.stream(messages=messages, max_tokens=2000, **fixed) as stream:
            return stream.get_final_message()

    first = reply(MESSAGES)
    thinking, use = first.content
    assert (first.stop_reason, thinking.thinking, use.name, use.input) == (
        "tool_use",
        "Need data",
        "weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    messages = [*MESSAGES, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = reply(messages)
    assert (second.stop_reason, second.content[0].thinking, second.content[1].text) == (
        "end_turn",
        "Got it",
        "Bring sunglasses",
    )
    cached, counted = second.usage.cache_read_input_tokens, claude.messages.count_tokens(messages=messages, **fixed)
    assert cached and cached + second.usage.input_tokens == counted.input_tokens


@STREAMED
@STRICT
def test_responses_round_trip(gpt, streamed, strict):
    def reply(items):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": strict}]
        if not streamed:
            return gpt.responses.create(model="glm", input=items, tools=tools)
        with gpt.responses.stream(model="glm", input=items, tools=tools) as stream:
            return stream.get_final_response()

    reasoning, call = (first := reply(MESSAGES)).output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (
        "Need data",
        "weather",
        {"city": "Paris"},
    )
    second = reply(
        [*MESSAGES, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    )
    assert (second.status, second.output_text) == ("completed", "Bring sunglasses")


def test_a_schema_overrules_the_script_where_thinking_ends(gpt, claude):
    request = {"model": "glm", "messages": MESSAGES, "temperature": 0, "max_tokens": 500}
    message = gpt.chat.completions.parse(**request, response_format=Verdict).choices[0].message
    assert (message.reasoning_content, message.parsed) == ("Need data", Verdict(answer="x"))
    assert gpt.responses.parse(model="glm", input=QUESTION, text_format=Verdict).output_parsed == Verdict(answer="x")
    shaped = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["x"]}}}
    message = gpt.chat.completions.create(**request, response_format=shaped, reasoning_effort="none").choices[0].message
    assert (message.content, message.model_extra) == ('"x"', {})
    config = {"format": {"type": "json_schema", "schema": {"enum": ["x"]}}}
    assert (
        claude.messages.create(model="glm", messages=MESSAGES, max_tokens=9, output_config=config).content[0].text
        == '"x"'
    )


def test_tool_choice_overrules_the_script(gpt):
    def reply(content, choice):
        tools = [{"type": "function", "function": {"name": name}} for name in ("weather", "other")]
        messages = [{"role": "user", "content": content}]
        return gpt.chat.completions.create(
            model="glm", messages=messages, tools=tools, tool_choice=choice, max_tokens=40
        ).choices[0]

    assert reply(RESULT, "auto").finish_reason == "stop" and reply(RESULT, "required").finish_reason == "tool_calls"
    [call] = reply("?", {"type": "function", "function": {"name": "other"}}).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("other", "{}")
    refused = reply("?", "none").message
    assert refused.tool_calls is None and "<tool_call>" not in refused.content


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (1, "Need"), (2, "Need data")])
def test_a_thinking_budget_and_a_choice_hold_across_the_transfer(gpt, budget, reasoning):
    """Prefill samples the first token, and decode the rest."""
    extras = {"thinking_token_budget": budget, "structured_outputs": {"choice": ["red", "green"]}}
    message = gpt.chat.completions.create(model="glm", messages=MESSAGES, extra_body=extras).choices[0].message
    assert message.model_extra.get("reasoning_content", "") == reasoning and message.content in ("red", "green")


def test_one_key_cannot_tell_what_another_has_sent(server):
    def cached_tokens(key):
        reply = server.http.post("/v1/completions", json=server.body([7] * 40, 2), headers={"x-api-key": key})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) for key in (KEY, "another", KEY)] == [0, 0, 32]


def test_the_sdks_know_the_errors(gpt, claude):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong-for-no-log").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong-for-no-log").messages.create(model="glm", messages=MESSAGES, max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="keeps no responses"):
        gpt.responses.create(model="glm", input=QUESTION, previous_response_id="resp_1")
    assert [model.display_name for model in claude.models.list()] == ["glm"]
