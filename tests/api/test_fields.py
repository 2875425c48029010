"""Every field that the SDKs, vLLM or SGLang let a client send is honoured, harmless, or refused with advice."""

import dataclasses
import re

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.openai.completions import CompletionRequest
from glm_ray.api.protocols.openai.responses import ResponsesRequest
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES, events, shown
from tests.support.scripted import TEMPLATES

COMPLETIONS = "/v1/completions"
BODIES = {
    COMPLETIONS: {"prompt": "hi"},
    CHAT: {"messages": [HELLO]},
    MESSAGES: {"messages": [HELLO], "thinking": {"type": "adaptive"}},
    RESPONSES: {"input": "hi"},
}
PROTOCOLS = {
    COMPLETIONS: (CompletionRequest, completion_create_params.CompletionCreateParamsBase),
    CHAT: (ChatRequest, chat_params.CompletionCreateParamsBase),
    MESSAGES: (MessagesRequest, MessageCreateParamsBase),
    RESPONSES: (ResponsesRequest, ResponseCreateParamsBase),
}
HARMLESS = {
    *("user", "metadata", "store", "safety_identifier", "service_tier", "speed", "inference_geo", "storage_routing"),
    *("billing_policy", "user_profile_id", "workspace_id", "access_programs", "betas", "diagnostics"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "prediction"),
    *("verbosity", "stream_options", "max_tool_calls", "image", "background_options", "server_timeout_minutes"),
    *("fallbacks", "fallback_credit_token", "truncation", "context_management"),
}


def refusal(agent, route, **fields):
    response = agent.http.post(route, json=BODIES[route] | fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def submitted(agent, route, **fields):
    shown(agent, route, BODIES[route] | fields)
    return agent.last_request


@pytest.mark.parametrize("route", PROTOCOLS)
def test_every_field_of_the_sdks_has_been_decided_on(route):
    ours, theirs = PROTOCOLS[route]
    assert theirs.__annotations__.keys() - ours.model_fields.keys() - ours.unsupported.keys() - HARMLESS == set()


@pytest.mark.parametrize("route", PROTOCOLS)
def test_an_unsupported_field_is_refused_by_name_unless_it_changes_nothing(agent, route):
    ours = PROTOCOLS[route][0]
    rules = {field: rule for field, rule in ours.unsupported.items() if field not in ours.model_fields}
    for field, rule in rules.items():
        assert refusal(agent, route, **{field: {"a": 2}}) == f"{field} is not supported: {rule.advice}."
    neutral = {field: rule.neutral_values[-1] for field, rule in rules.items()}
    assert submitted(agent, route, **neutral).logits_processing is None and {"lora_path", "moderation"} <= rules.keys()


def test_a_thread_that_we_cannot_know_is_refused(agent):
    assert "this server keeps no history" in refusal(agent, MESSAGES, thread={"type": "continue"})


@pytest.mark.parametrize(
    ("route", "field"),
    [
        *((route, "max_tokens") for route in (COMPLETIONS, CHAT, MESSAGES)),
        (CHAT, "max_completion_tokens"),
        (RESPONSES, "max_output_tokens"),
    ],
)
def test_the_output_limit_is_a_cap(agent, route, field):
    request = submitted(agent, route, **{field: 32000})
    assert len(request.prompt) + request.max_tokens == 16384


def test_other_values_that_the_sdks_allow(agent):
    assert submitted(agent, CHAT, top_p=0, temperature=0.7).sampling.temperature == 0
    assert submitted(agent, CHAT, stop=["", "x"], store=True, verbosity="low").logits_processing is None
    assert submitted(
        agent, CHAT, response_format={"type": "json_schema", "json_schema": {"name": "a"}}
    ).logits_processing.grammar
    assert "<|system|>Go." in shown(agent, RESPONSES, {"instructions": "Go.", "truncation": "auto"})
    assert shown(agent, MESSAGES, BODIES[MESSAGES] | {"thinking": {"type": "between_tools"}}).endswith("<think>")


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_fields_that_a_gateway_passes_on_from_another_protocol_are_honoured(agent, route):
    assert submitted(agent, route, do_sample=False).sampling.temperature == 0
    shape = {"type": "json_schema", "schema": {"const": "a rare word"}}
    assert "a rare word" in submitted(agent, route, output_config={"format": shape}).logits_processing.grammar
    agent.says("</think>Kept. Lost.<|user|>")
    reply = agent.http.post(route, json=BODIES[route] | {"stop_sequences": [" L"]}).text
    assert '"Kept."' in reply and "Lost" not in reply


def test_messages_takes_openais_switch_for_parallel_calls(agent):
    agent.says("</think><tool_call>f</tool_call><tool_call>f</tool_call><|user|>")
    body = BODIES[MESSAGES] | {"tools": [{"name": "f"}], "parallel_tool_calls": False}
    assert len(agent.http.post(MESSAGES, json=body).json()["content"]) == 1


def test_allowed_tools_may_name_a_namespace_and_the_search(agent):
    space = {"type": "namespace", "name": "n", "tools": [{"name": "inside"}]}
    tools = [space, {"type": "function", "name": "outside"}, {"type": "tool_search", "execution": "client"}]
    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}, {"type": "tool_search"}]}
    grammar = submitted(agent, RESPONSES, tools=tools, tool_choice=choice).logits_processing.grammar
    assert [name in grammar for name in ("inside", "tool_search", "outside")] == [True, True, False]


def test_a_request_for_no_tokens_computes_its_prompt_and_says_nothing(agent):
    agent.says("</think>Hello<|user|>")
    reply = agent.http.post(MESSAGES, json=BODIES[MESSAGES] | {"max_tokens": 0, "thinking": None}).json()
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    agent.says("Hello<|user|>")
    kinds = [event["type"] for event in events(agent, MESSAGES, max_tokens=0)]
    assert kinds == ["message_start", "message_delta", "message_stop"] and agent.last_request.max_tokens == 1
    reply = agent.http.post(RESPONSES, json=BODIES[RESPONSES] | {"prompt_cache_options": {"prewarm": True}}).json()
    assert (reply["output"], reply["usage"]["output_tokens"], agent.last_request.max_tokens) == ([], 0, 1)


def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_look_for(agent):
    body = {"messages": [{"role": "user", "content": "x" * 20000}]}
    count = agent.http.post("/v1/messages/count_tokens", json=BODIES[MESSAGES] | body).json()["input_tokens"]
    assert refusal(agent, MESSAGES, **body).startswith(f"prompt is too long: {count} tokens > 16384 maximum")
    for route, fields in ((CHAT, body), (RESPONSES, {"input": "x" * 20000}), (COMPLETIONS, {"prompt": "x" * 10**6})):
        assert refusal(agent, route, **fields).startswith("This model's maximum context length is 16384 tokens")


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("member", "value", "shorthands"),
    [
        ("regex", "ab+", ["regex", "guided_regex"]),
        ("choice", ["a", "b"], ["guided_choice"]),
        ("grammar", 'root ::= "a"', ["ebnf", "guided_grammar"]),
        ("json", '{"type": "integer"}', ["json_schema", "guided_json"]),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_every_way_to_constrain_an_answer_gives_the_same_grammar(agent, route, member, value, shorthands):
    grammar = submitted(agent, route, structured_outputs={member: value}).logits_processing.grammar
    assert grammar and all(
        submitted(agent, route, **{field: value}).logits_processing.grammar == grammar for field in shorthands
    )


def test_two_constraints_or_a_bad_one_are_refused_by_name(agent):
    assert "response_format and regex both" in refusal(agent, CHAT, regex="a", response_format={"type": "json_object"})
    assert "guided_choice" in refusal(agent, CHAT, guided_choice=7)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((route, {"thinking_token_budget": 7}) for route in (CHAT, MESSAGES, RESPONSES)),
        *((route, {"thinking": {"type": "enabled", "budget_tokens": 7}}) for route in (CHAT, MESSAGES)),
        *((route, {"reasoning": {"max_tokens": 7}}) for route in (CHAT, RESPONSES)),
    ],
)
def test_a_thinking_budget_reaches_the_engine(agent, route, fields):
    budget = submitted(agent, route, **fields).logits_processing.thinking_budget
    assert (budget.tokens, budget.may_call) == (7, False)


def template_knowing(levels, switch):
    """As GLM-5.2's and 5.3's choose their effort."""
    line = f"Effort: {{{{ (reasoning_effort if reasoning_effort in {levels} else 'max') | capitalize }}}}"
    return f"{{% if not {switch} or enable_thinking is not false %}}{line}{{% endif %}}."


@pytest.mark.parametrize(
    ("name", "stand_in", "expected"),
    [
        ("GLM-5.2", template_knowing(["high"], switch=True), "off High High High High Max Max"),
        ("GLM-5.3", template_knowing(["low", "high"], switch=False), "Low Low Low High High Max Max"),
    ],
)
def test_an_effort_becomes_the_templates_nearest(agent, name, stand_in, expected):
    def level(route, **fields):
        return "".join(re.findall(r"Effort: (\w+)", shown(agent, route, BODIES[route] | fields))) or "off"

    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES.get(name, stand_in))))
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    assert [level(CHAT, reasoning_effort=effort) for effort in efforts] == expected.split()
    assert level(CHAT) == "Max" and level(RESPONSES, reasoning={"effort": "low"}) == expected.split()[2]
    not_thinking = [level(CHAT, enable_thinking=False), level(MESSAGES, thinking={"type": "disabled"})]
    not_thinking += [level(route, reasoning_effort="none") for route in (MESSAGES, RESPONSES)]
    not_thinking += [level(RESPONSES, enable_thinking=False), level(RESPONSES, thinking={"type": "disabled"})]
    not_thinking += [level(MESSAGES, thinking={"type": "disabled"}, output_config={"effort": "high"})]
    not_thinking += [level(CHAT, chat_template_kwargs={"enable_thinking": False}, reasoning_effort="high")]
    assert not_thinking == expected.split()[:1] * 8
    assert level(CHAT, output_config={"effort": "high"}) == "High"


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, "False"),
        (RESPONSES, {"reasoning": {"context": "current_turn"}}, "True"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}, "False"),
    ],
)
def test_whether_earlier_reasoning_is_kept_reaches_the_template(agent, route, fields, expected):
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate("{{ clear_thinking }}")))
    assert shown(agent, route, BODIES[route] | fields) == expected
