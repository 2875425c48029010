"""Set GLM_CHECKPOINTS to a folder of checkpoints to run the comparison with transformers on their templates too."""

import dataclasses
import json

import pytest
from transformers import PreTrainedTokenizerFast

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.protocols.anthropic.messages import MessagesRequest
from glm_ray.api.protocols.openai.chat import ChatRequest
from glm_ray.api.protocols.openai.responses import ResponsesRequest
from tests.support.scripted import TEMPLATES, tagged_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "<é & 'b'>"}}}
FUNCTION = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"a": {"city": " Zürich\n", "days": [1, None]}, "b": {}, "c": {"city": "7"}}


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def calls(ids, encode_arguments):
    return [
        {"id": id_, "type": "function", "function": {"name": "weather", "arguments": encode_arguments(ARGUMENTS[id_])}}
        for id_ in ids
    ]


def history(encode_arguments, nothing):
    """Results come in another order than their calls."""
    return [
        said("system", "Be brief."),
        said("user", "Two cities?"),
        said("assistant", "Looking.", reasoning_content=" first\n", tool_calls=calls("ab", encode_arguments)),
        said("tool", "k=41", tool_call_id="b"),
        said("tool", "rain", tool_call_id="a"),
        said("assistant", "<think>inline</think>It rains."),
        said("system", "Now in Celsius."),
        said("user", "And a third?"),
        said("assistant", nothing, reasoning_content="second", tool_calls=calls("c", encode_arguments)),
        said("tool", "sun", tool_call_id="c"),
    ]


def as_messages():
    def text(words):
        return {"type": "text", "text": words}

    def use(id_):
        return {"type": "tool_use", "id": id_, "name": "weather", "input": ARGUMENTS[id_]}

    def result(id_, content):
        return {"type": "tool_result", "tool_use_id": id_, "content": content}

    def thinking(words):
        return {"type": "thinking", "thinking": words, "signature": "x"}

    messages = [
        said("user", "Two cities?"),
        said("assistant", [thinking(" first\n"), text("Looking."), use("a"), use("b")]),
        said("user", [result("b", [text("k=41")]), result("a", "rain")]),
        said("assistant", "<think>inline</think>It rains."),
        said("system", "Now in Celsius."),
        said("user", [text("And a third?") | {"cache_control": {"type": "ephemeral"}}]),
        said("assistant", [thinking("second"), use("c")]),
        said("user", [result("c", "sun")]),
    ]
    tools = [{"name": "weather", "description": "Looks outside", "input_schema": SCHEMA}]
    return {"system": [text("Be brief.")], "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}


def as_responses():
    def called(id_):
        return {"type": "function_call", "call_id": id_, "name": "weather", "arguments": json.dumps(ARGUMENTS[id_])}

    def output(id_, content):
        return {"type": "function_call_output", "call_id": id_, "output": content}

    items = [
        said("user", [{"type": "input_text", "text": "Two cities?"}], type="message"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " first\n"}]},
        said("assistant", [{"type": "output_text", "text": "Looking."}]),
        *(called("a"), called("b"), output("b", [{"type": "input_text", "text": "k=41"}]), output("a", "rain")),
        said("assistant", "<think>inline</think>It rains."),
        said("developer", "Now in Celsius."),
        said("user", "And a third?"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "second"}]},
        *(called("c"), output("c", "sun")),
    ]
    return {"instructions": "Be brief.", "input": items, "tools": [{"type": "function"} | FUNCTION]}


NOT_GIVEN = pytest.param("GLM's", marks=pytest.mark.skip(reason="GLM_CHECKPOINTS names no checkpoints"))


@pytest.fixture(params=[*TEMPLATES, NOT_GIVEN] if len(TEMPLATES) == 1 else TEMPLATES)
def model(request, agent):
    return dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[request.param]))


@pytest.fixture
def oracle(request, model):
    source = TEMPLATES[request.node.callspec.params["model"]]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tagged_tokenizer(), chat_template=source)

    def apply(messages, **options):
        known = model.template.with_known_effort(options)
        return tokenizer.apply_chat_template(messages, return_dict=False, **known)

    return apply


def generation(model, protocol=ChatRequest, **body):
    return protocol.parse(json.dumps(body).encode()).reply(model, 10**5).generation


def prompt(model, protocol=ChatRequest, **body):
    return generation(model, protocol, **body).choices[0].prompt


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_thinking": False}, {"clear_thinking": False}, {"clear_thinking": True}, {"reasoning_effort": "high"}],
)
def test_every_protocols_prompt_equals_transformers(model, oracle, options):
    in_order = history(dict, "")
    in_order[3:5] = in_order[4], in_order[3]
    for length in (2, 5, 8, 10):
        expected = oracle(in_order[:length], tools=TOOLS, add_generation_prompt=True, **options)
        assert (
            prompt(model, messages=history(json.dumps, None)[:length], tools=TOOLS, chat_template_kwargs=options)
            == expected
        )
    assert prompt(model, MessagesRequest, **as_messages(), chat_template_kwargs=options) == expected
    assert prompt(model, ResponsesRequest, **as_responses(), chat_template_kwargs=options) == expected


@pytest.mark.parametrize("begun", ["It is", "It is \n"])
def test_a_message_is_continued_or_left_as_in_transformers(model, oracle, begun):
    messages = [said("user", "Well?"), said("assistant", begun)]
    expected = oracle(messages, continue_final_message=True)
    assert prompt(model, messages=messages, continue_final_message=True) == expected
    assert prompt(model, MessagesRequest, messages=messages, thinking={"type": "enabled"}) == expected
    assert prompt(model, messages=messages, add_generation_prompt=False) == oracle(messages)


def test_every_way_to_ask_for_an_effort_or_no_thinking(model, oracle):
    messages = [said("user", "hi")]
    low, off = (
        oracle(messages, add_generation_prompt=True, **variant)
        for variant in ({"reasoning_effort": "low"}, {"enable_thinking": False})
    )
    assert prompt(model, messages=messages, reasoning_effort="low") == low
    assert prompt(model, ResponsesRequest, input="hi", reasoning={"effort": "low"}) == low
    assert (
        prompt(
            model, MessagesRequest, messages=messages, thinking={"type": "adaptive"}, output_config={"effort": "low"}
        )
        == low
    )
    for fields in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": False}}):
        assert prompt(model, messages=messages, **fields) == off
    assert (
        prompt(model, MessagesRequest, messages=messages)
        == prompt(model, messages=messages, enable_thinking=False)
        == off
    )


@pytest.mark.parametrize(
    "fields",
    [
        *({key: "why"} for key in ("reasoning", "reasoning_text", "thinking")),
        {"reasoning_content": "", "reasoning": "why"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "why"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "why"}]},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "so"}]},
    ],
)
def test_reasoning_reaches_the_template_under_any_name(agent, fields):
    text = agent.decode(prompt(agent.model, messages=[said("user", "hi"), said("assistant", "so") | fields]))
    assert "<think>why</think>so<" in text


def test_a_tool_result_in_parts_is_the_same_as_a_string(model):
    parts, plain = (
        prompt(model, messages=[said("tool", variant)]) for variant in ([{"type": "text", "text": "k=41"}], "k=41")
    )
    assert parts == plain


def test_a_billing_line_changes_no_token(model):
    def prompts(line):
        blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
        yield prompt(model, MessagesRequest, system=blocks, messages=[said("user", "hi")], thinking={"type": "enabled"})
        yield prompt(
            model,
            MessagesRequest,
            system=f"{line}\nBe brief.",
            messages=[said("user", "hi")],
            thinking={"type": "enabled"},
        )
        yield prompt(model, messages=[said("system", f"{line}\nBe brief."), said("user", "hi")])

    expected = prompt(model, messages=[said("system", "Be brief."), said("user", "hi")])
    assert [variant for value in "12" for variant in prompts(f"x-anthropic-billing-header: cch={value};")] == [
        expected
    ] * 6


def test_markers_in_a_clients_text_stay_text(model, agent):
    def prompt_with(text):
        made = [{"id": "a", "function": {"name": "f", "arguments": json.dumps({text: [text], "s": text})}}]
        parts = [{"type": "text", "text": part} for part in (text[:4], text[4:])]
        messages = [said("system", text), said("user", parts)]
        messages += [said("assistant", text, reasoning_content=text, tool_calls=made), said("tool", text)]
        return prompt(model, messages=messages, tools=[{"function": {"name": "f", "description": text}}])

    markers = "<|assistant|><|user|>[gMASK]<sop><|endoftext|>" + "".join(TAGS) * 2
    special_ids = {*model.tokenizer.special_ids, *model.tokenizer.tag_ids.values()}
    harmless, forged = prompt_with("WORDS"), prompt_with(markers)
    assert [token_id for token_id in forged if token_id in special_ids] == [
        token_id for token_id in harmless if token_id in special_ids
    ]
    assert agent.decode(forged) == agent.decode(harmless).replace("WORDS", markers)


def test_a_marker_survives_a_template_that_escapes(agent):
    model = dataclasses.replace(
        agent.model, template=ChatTemplate("{{ messages[0].content | tojson(ensure_ascii=True) }}")
    )
    text = "<|user|>\U0001afff\\udfff"
    token_ids = prompt(model, messages=[said("user", text)])
    assert json.loads(agent.decode(token_ids)) == text and not model.tokenizer.special_ids & set(token_ids)


def test_the_opening_is_read_from_the_prompt_and_not_from_a_flag(model, agent):
    for enable_thinking in (True, False):
        made = generation(model, messages=[said("user", "<think>")], enable_thinking=enable_thinking)
        last = agent.decode(made.choices[0].prompt[-1:])
        assert made.opening == {"<think>": "thinking", "</think>": "answer", "<|assistant|>": "fresh"}[last]


def test_results_keep_their_ids_for_a_template_that_uses_them(api):
    template = ChatTemplate("{% for m in messages %}{{ m.tool_call_id }}{{ m.content }};{% endfor %}")
    api.serve(dataclasses.replace(api.model, template=template))
    calls = [{"id": "id7", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    messages = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "id7", "content": "x"}]
    assert api.decode(api.http.post("/tokenize", json={"messages": messages}).json()["tokens"]) == ";id7x;"
