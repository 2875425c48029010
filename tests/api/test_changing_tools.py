"""Tools that are deferred, found, added and withdrawn in a conversation, and those that take free text."""

import dataclasses

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from glm_ray.api.chat.template import ChatTemplate
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES, call, events, history, shown
from tests.support.scripted import TEMPLATES

SCHEMA = {"type": "object", "properties": {"zip_code": {"type": "string"}}}
REFERENCE = {"type": "tool_reference", "tool_name": "weather"}


def tool(route, name, schema=None, **fields):
    if route == MESSAGES:
        return {"name": name, "input_schema": schema or {}} | fields
    function = {"name": name, "parameters": schema or {}} | fields
    return {"type": "function"} | ({"function": function} if route == CHAT else function)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_a_deferred_schema_appears_once_where_it_is_first_referred_to(agent, route, template):
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[template])))
    tools = {"tools": [tool(route, "f"), tool(route, "weather", SCHEMA, defer_loading=True)]}
    before = shown(agent, route, history(route, [("a", {})], [("a", "none")]) | tools)
    after = shown(
        agent, route, history(route, [("a", {}), ("b", {})], [("a", [REFERENCE]), ("b", [REFERENCE])]) | tools
    )
    head, _, results = after.partition("<|assistant|>")
    assert "zip_code" not in before and before.startswith(head) and results.count("zip_code") == 1


@pytest.mark.parametrize(
    ("route", "others", "fields"),
    [
        (MESSAGES, [{"type": "tool_search_tool_regex", "name": "search"}, tool(MESSAGES, "f")], {}),
        (RESPONSES, [{"type": "tool_search"}, tool(RESPONSES, "f")], {}),
        (MESSAGES, [tool(MESSAGES, "f")], {"tool_choice": {"type": "tool", "name": "weather"}}),
        (CHAT, [], {}),
    ],
)
def test_a_deferred_tool_that_no_client_could_find_is_shown_at_once(agent, route, others, fields):
    body = {"input" if route == RESPONSES else "messages": [HELLO]} | fields
    assert "zip_code" in shown(
        agent, route, body | {"tools": [*others, tool(route, "weather", SCHEMA, defer_loading=True)]}
    )


def test_a_client_searches_for_tools_and_the_model_calls_what_it_found(agent):
    body = {"input": [HELLO], "tools": [{"type": "tool_search", "execution": "client", "parameters": {}}]}
    agent.says(f"</think>{call('tool_search', query='rain')}<|observation|>")
    [search] = Response.model_validate(agent.http.post(RESPONSES, json=body).json()).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "rain"})
    assert events(agent, RESPONSES, **body)[-2]["item"]["arguments"] == {"query": "rain"}
    space = {"type": "namespace", "name": "sky", "tools": [tool(RESPONSES, "weather", SCHEMA, defer_loading=True)]}
    body["input"] += [search.model_dump(), {"type": "tool_search_output", "call_id": search.call_id, "tools": [space]}]
    agent.says(f"</think>{call('weather', zip_code='1')}<|observation|>")
    [made] = agent.http.post(RESPONSES, json=body).json()["output"]
    assert (made["namespace"], made["name"], made["arguments"]) == ("sky", "weather", '{"zip_code": "1"}')
    assert "<tool_response><tools>\n" in agent.decode(agent.last_request.prompt)


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_tools_are_added_and_withdrawn_along_the_way(agent, route):
    added = tool(route, "weather", SCHEMA)
    if route == MESSAGES:
        blocks = [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}}]
        blocks.append({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}})
        body = {"messages": [HELLO, {"role": "system", "content": blocks}]}
    else:
        update = {"type": "configuration_update", "tools": {"replace": [{"definition": added}]}}
        body = {"input": [HELLO, update]}
    body["tools"], kind = [tool(route, "f")], "tool" if route == MESSAGES else "function"
    after_hello = shown(agent, route, body | {"tool_choice": {"type": kind, "name": "weather"}}).partition(">hi")[2]
    assert "zip_code" in after_hello and "No longer available: f" in after_hello
    refused = agent.http.post(route, json=body | {"tool_choice": {"type": kind, "name": "f"}})
    assert refused.status_code == 400 and "not among tools" in refused.text


def test_a_namespace_does_not_multiply_what_is_said_of_it(agent):
    members = [tool(RESPONSES, f"f{index}") for index in range(30)]
    space = {"type": "namespace", "name": "n", "description": "about " * 200, "tools": members}
    reference = {"type": "namespace", "name": "n"}

    def body(*updates):
        items = [{"type": "configuration_update", "tools": update} for update in updates]
        return {"input": [*items, HELLO], "tools": [space]}

    prompt = shown(agent, RESPONSES, body({"remove": [reference] * 100}))
    assert (prompt.count("about"), prompt.count("No longer available")) == (200, 1)
    refused = agent.http.post(RESPONSES, json=body(*[{"add": [{"reference": reference}]}, {"replace": []}] * 3000))
    assert refused.status_code == 400 and "changes its tools more than" in refused.text


def test_chats_custom_tools_are_offered_called_and_sent_back(agent):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: PATCH"}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": grammar}}, tool(CHAT, "f")]
    body = {"messages": [HELLO], "tools": tools}
    agent.says(f"</think>{call('patch', input=' [1]')}{call('f')}{call('patch', input='2')}<|observation|>")
    message = ChatCompletion.model_validate(agent.http.post(CHAT, json=body).json()).choices[0].message
    expected = [{"name": "patch", "input": " [1]"}, None, {"name": "patch", "input": "2"}]
    assert [made.model_dump().get("custom") for made in message.tool_calls] == expected
    parts = [
        part for event in events(agent, CHAT, **body) for part in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [(part["index"], part.get("custom")) for part in parts if "id" in part] == list(enumerate(expected))
    before, said = agent.last_request.prompt, agent.script[:-1]
    assert "start: PATCH" in shown(agent, CHAT, body | {"messages": [HELLO, message.model_dump()]})
    assert agent.last_request.prompt[:-2] == before + said
    shown(agent, CHAT, body | {"tool_choice": {"type": "custom", "custom": {"name": "patch"}}})
    assert (
        '"patch"' in agent.last_request.logits_processing.grammar
        and '"f"' not in agent.last_request.logits_processing.grammar
    )
