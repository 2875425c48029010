"""Conversations as clients really send them, and what the model is shown."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

from glm_ray.api.served_model import ServedModel
from glm_ray.api.template import ChatTemplate
from glm_ray.settings import Settings
from tests.support.scripted import TEMPLATE

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"role": "user", "content": "hi"}
REAL = sorted(Path(folder).glob("*/chat_template.jinja")) if (folder := os.environ.get("GLM_CHECKPOINTS")) else []


def history(route, calls, results):
    """`calls` has each one's id and arguments, and `results` each one's id and content."""
    if route == CHAT:
        made = [{"id": key, "function": {"name": "f", "arguments": given}} for key, given in calls]
        answers = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results]
        return {"messages": [HELLO, {"role": "assistant", "tool_calls": made}, *answers]}
    if route == MESSAGES:
        made = [{"type": "tool_use", "id": key, "name": "f", "input": given} for key, given in calls]
        answers = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in results]
        return {"messages": [HELLO, {"role": "assistant", "content": made}, {"role": "user", "content": answers}]}
    made = [{"type": "function_call", "call_id": key, "name": "f", "arguments": given} for key, given in calls]
    answers = [{"type": "function_call_output", "call_id": key, "output": text} for key, text in results]
    return {"input": [HELLO, *made, *answers]}


def shown(agent, route, body):
    agent.script = agent.model.config.eos_token_ids[:1]
    response = agent.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return agent.decode(agent.last_request.prompt)


@pytest.mark.parametrize("template", [None, *REAL], ids=lambda path: path.parent.name if path else "own")
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [("abc", "cab", [1, 2, 0]), ("ab", "?ba", [2, 1, 0]), ("aba", "aba", [0, 1, 2])],
    ids=["shuffled", "one of no call", "ids that repeat"],
)
def test_results_stand_in_the_order_of_their_calls(agent, template, route, call_ids, result_ids, order):
    if template:
        agent.serve(dataclasses.replace(agent.model, template=ChatTemplate.read(template.parent)))
    results = [(key, f"result {index}") for index, key in enumerate(result_ids)]
    prompt = shown(agent, route, history(route, [(key, {}) for key in call_ids], results))
    assert sorted(range(3), key=lambda index: prompt.index(f"result {index}")) == order


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("arguments", ['["x"]', "{'p': 1}", "plain words", "7"])
def test_a_past_call_with_odd_arguments_keeps_their_text(agent, route, arguments):
    prompt = shown(agent, route, history(route, [("a", arguments), ("b", "null")], [("a", "done"), ("b", "too")]))
    assert f"<arg_value>{arguments}</arg_value></tool_call><tool_call>f</tool_call>" in prompt


@pytest.mark.parametrize(("content", "expected"), [([], "[The tool failed.]<"), ("no file", "failed.]\nno file<")])
def test_the_model_sees_that_a_tool_failed(agent, content, expected):
    body = history(MESSAGES, [("a", {})], [("a", content)])
    body["messages"][-1]["content"][0]["is_error"] = True
    assert expected in shown(agent, MESSAGES, body)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "words"}}, "T\nwords\n"),
        ({"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "w"}]}}, "w\n"),
        (
            {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "w"}]},
            "T\nS\nw\n",
        ),
    ],
)
def test_the_text_of_a_document_reaches_the_model_from_a_user_and_from_a_tool(agent, block, expected):
    asked = {"messages": [{"role": "user", "content": [block, {"type": "text", "text": "Why?"}]}]}
    assert f"<|user|>{expected}Why?" in shown(agent, MESSAGES, asked)
    assert f"<tool_response>{expected}<" in shown(agent, MESSAGES, history(MESSAGES, [("a", {})], [("a", [block])]))


def test_a_thread_that_we_cannot_know_is_refused(agent):
    response = agent.http.post(MESSAGES, json={"messages": [HELLO], "thread": {"type": "continue"}})
    assert response.status_code == 400 and "thread is not supported: this server keeps no history" in response.text


def test_a_top_p_of_zero_is_greedy(agent):
    shown(agent, CHAT, {"messages": [HELLO], "top_p": 0, "temperature": 0.7})
    assert agent.last_request.sampling.temperature == 0


def test_a_folder_from_a_trainer_and_an_editor_on_windows_gives_the_same_prompt(agent, scripted_folder, tmp_path):
    body = history(CHAT, [("a", json.dumps({"k": "v"}))], [("a", "done")])
    expected, folder = shown(agent, CHAT, body), shutil.copytree(scripted_folder, tmp_path / "saved")
    marked = TEMPLATE.replace("{{ m.content.strip() }}", "{% generation %}{{ m.content.strip() }}{% endgeneration %}")
    (folder / "chat_template.jinja").write_text(marked)
    for name in ("chat_template.jinja", "tokenizer.json", "config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    agent.serve(ServedModel.read(Settings(model="tiny"), folder))
    assert marked != TEMPLATE and shown(agent, CHAT, body) == expected
