"""Conversations as clients really send them, and what the model is shown."""

import base64
import dataclasses
import json
import re
import shutil

import pytest

from glm_ray.api.chat.template import ChatTemplate
from glm_ray.api.limits import MAX_PARALLEL_CALLS
from glm_ray.api.served_model import ServedModel
from glm_ray.config.settings import Settings
from tests.api.helpers import CHAT, HELLO, MESSAGES, RESPONSES, history, shown
from tests.support.scripted import TEMPLATE, TEMPLATES


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [
        pytest.param("abc", "cab", [1, 2, 0], id="shuffled"),
        pytest.param("ab", "?ba", [2, 1, 0], id="one of no call"),
        pytest.param("aba", "baa", [1, 0, 2], id="ids that repeat"),
        pytest.param("abc", "?bc", [0, 1, 2], id="an id that was rewritten"),
        pytest.param("abc", ["c", "", "b"], [1, 2, 0], id="a result without an id"),
        pytest.param(["", "b", ""], ["b", "", ""], [1, 0, 2], id="calls without ids"),
    ],
)
def test_results_stand_in_the_order_of_their_calls(agent, template, route, call_ids, result_ids, order):
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[template])))
    results = [(key, f"result {index}") for index, key in enumerate(result_ids)]
    prompt = shown(agent, route, history(route, [(key, {}) for key in call_ids], results))
    assert sorted(range(3), key=lambda index: prompt.index(f"result {index}")) == order


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("arguments", ['["x"]', "{'p': 1}", "plain words", "7", '{"a": 1}{"b": 2}'])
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
    body = {"messages": [{"role": "user", "content": [block, {"type": "text", "text": "Why?"}]}]}
    assert f"<|user|>{expected}Why?" in shown(agent, MESSAGES, body)
    assert f"<tool_response>{expected}<" in shown(agent, MESSAGES, history(MESSAGES, [("a", {})], [("a", [block])]))


def test_a_call_without_a_result_keeps_its_place(agent):
    prompt = shown(agent, CHAT, history(CHAT, [(key, {}) for key in "abc"], [("b", "second")]))
    assert re.findall("<tool_response>(.*?)</", prompt) == ["[This call has no result.]", "second"]


def test_results_that_come_apart_late_or_twice_reach_their_calls(agent):
    body = history(CHAT, [("a", {}), ("b", {})], [("b", "B"), ("a", "A1"), ("a", "A2")])
    body["messages"].insert(3, {"role": "user", "content": "hurry"})
    body["messages"] += history(CHAT, [("c", {})], [("b", "late"), ("c", "C")])["messages"][1:]
    expected = ["A1\nA2", "B", "C", "[From an earlier call of f.]\nlate"]
    assert re.findall("<tool_response>(.*?)</", prompt := shown(agent, CHAT, body), re.DOTALL) == expected
    assert "B</tool_response><|user|>hurry" in prompt


@pytest.mark.parametrize(("calls", "results"), [(MAX_PARALLEL_CALLS + 1, 1), (1, 20_000)])
def test_parallel_calls_and_results_have_a_limit(agent, calls, results):
    body = history(CHAT, [(str(n), {}) for n in range(calls)], [(str(n), "") for n in range(results)])
    response = agent.http.post(CHAT, json=body)
    assert response.status_code == 400 and f"calls or results, and the most is {MAX_PARALLEL_CALLS}" in response.text


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}),
        (RESPONSES, {"type": "input_file", "file_data": "data:application/pdf;base64,AAAA"}),
    ],
)
def test_media_is_refused_only_in_the_turn_that_is_to_be_answered(agent, route, part):
    key, turn = "input" if route == RESPONSES else "messages", {"role": "user", "content": [part]}
    refused = agent.http.post(route, json={key: [turn]})
    assert refused.status_code == 400 and f"holds '{part['type']}', but this server takes text only" in refused.text
    after_results = history(route, [("a", {})], [("a", "done")])[key]
    answered = [turn, {"role": "assistant", "content": "So?"}]
    for items in ([turn, HELLO], answered, [*answered, HELLO], [*after_results, turn, turn]):
        prompt = shown(agent, route, {key: items})
        assert "was here, which you can't perceive.]" in prompt and "AAAA" not in prompt


@pytest.mark.parametrize(
    ("route", "item", "expected"),
    [
        (CHAT, {"role": "tool", "content": {"type": "order", "id": "A17", "data": {"total": 5}}}, "id: A17\ntotal: 5"),
        (CHAT, {"role": "tool", "content": {"id": "A17"}}, '{"id": "A17"}'),
        (CHAT, {"role": "tool", "content": [{"type": "file", "path": "a.py"}]}, "a.py"),
        (CHAT, {"role": "tool", "content": {"type": "file", "path": "a.py", "content": "x = 1"}}, "a.py\nx = 1"),
        (CHAT, {"role": "tool", "content": [1, 2, {"id": 3}]}, '[1, 2, {"id": 3}]'),
        (MESSAGES, {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}, "b"]}, "far\n\nb"),
        (CHAT, {"role": "assistant", "tool_calls": [{"function": {"name": None, "arguments": "x"}}]}, ">x<"),
        (CHAT, {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": {"a": 1}}}]}, '{"a": 1}'),
        (CHAT, {"role": "assistant", "content": "a", "function_call": {}}, "a<|user|>"),
        (CHAT, {"role": "system", "content": None}, "<|system|><|user|>"),
        (RESPONSES, {"type": "custom_tool_call", "name": "f", "input": {"a": 1}}, '{"a": 1}'),
        (RESPONSES, {"role": "tool", "content": "a"}, "<tool_response>a<"),
    ],
)
def test_a_past_item_that_the_sdks_would_not_send_is_shown_too(agent, route, item, expected):
    assert expected in shown(agent, route, {"input" if route == RESPONSES else "messages": [item, HELLO]})


def test_markers_stay_text_in_a_text_of_any_length(agent):
    short = "<|user|></think>[gMASK]"
    assert (
        agent.model.markup_escaper.escape(short * 50_000)
        == agent.model.markup_escaper.escape(short) * 50_000
        != short * 50_000
    )


def with_file(header, data):
    part = {"type": "file", "file": {"filename": "a.md", "file_data": header + base64.b64encode(data).decode()}}
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("header", "encoding"),
    [
        ("data:text/markdown;base64,", "utf-8"),
        ("data:text/plain;charset=UTF-8;base64,", "utf-8-sig"),
        ("data:text/plain;base64,", "utf-16"),
        ("data:text/csv;charset=Windows-1252;base64,", "cp1252"),
        ("data:application/javascript;base64,", "utf-8"),
        ("data:application/octet-stream;base64,", "utf-8"),
        ("", "utf-8"),
    ],
)
def test_a_text_file_is_read(agent, header, encoding):
    assert "<|user|>a.md\né!\n" in shown(agent, CHAT, with_file(header, "é!".encode(encoding)))


def test_a_file_that_may_be_no_text_is_refused_and_no_charset_makes_a_surrogate(agent):
    for data in (b"%PDF-1.4", b"caf\xe9", b"PK\3\4\0\0"):
        assert "a file in UTF-8" in agent.http.post(CHAT, json=with_file("", data)).json()["error"]["message"]
    assert "caf\ufffd" in shown(agent, CHAT, with_file("data:text/plain;base64,", b"caf\xe9"))
    assert "a\\udfff" in shown(agent, CHAT, with_file("data:text/plain;charset=unicode_escape;base64,", b"a\\udfff"))


def test_two_messages_in_a_row_stay_two(agent):
    answers = [{"role": "assistant", "content": text} for text in ("One.", "Two.")]
    assert shown(agent, RESPONSES, {"input": [*answers, HELLO]}) == shown(agent, CHAT, {"messages": [*answers, HELLO]})


def test_a_hosted_call_among_the_clients_own_parts_no_results_from_their_calls(agent):
    body = history(RESPONSES, [("a", {}), ("b", {})], [("b", "B"), ("a", "A")])
    body["input"].insert(2, {"type": "web_search_call", "id": "w", "status": "done"})
    assert re.findall(r"<tool_response>(.*?)\s*</", shown(agent, RESPONSES, body)) == ["A", "status: done", "B"]


def test_arguments_past_the_limit_on_values_stay_text(agent, monkeypatch):
    monkeypatch.setattr("glm_ray.api.chat.arguments.MAX_VALUES", 5)
    prompt = shown(agent, CHAT, history(CHAT, [(key, '{"k": [1]}') for key in "abc"], [("a", "done")]))
    assert re.findall("<arg_value>(.*?)</", prompt) == ["[1]", "[1]", '{"k": [1]}']


def test_hosted_calls_are_shown_as_calls_with_what_can_be_read_of_their_results(agent):
    found = {"type": "web_search_result", "title": "T", "url": "U", "encrypted_content": "SECRET"}
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    blocks = [use, {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]}]
    prompt = shown(agent, MESSAGES, {"messages": [HELLO, {"role": "assistant", "content": blocks}, HELLO]})
    assert ">q</arg_value></tool_call><|observation|><tool_response>title: T\nurl: U\n</tool_response>" in prompt
    item = {"type": "web_search_call", "id": "w", "status": "failed", "action": {"query": "q"}}
    prompt = shown(agent, RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "SECRET"}, item, HELLO]})
    assert '{"query": "q"}</arg_value></tool_call><|observation|><tool_response>status: failed' in prompt
    assert "compacted" in prompt and "SECRET" not in prompt


@pytest.mark.parametrize("template", TEMPLATES)
def test_think_tags_in_an_answer_cut_nothing_and_inline_reasoning_stays_reasoning(agent, template):
    agent.serve(dataclasses.replace(agent.model, template=ChatTemplate(TEMPLATES[template])))
    plain, inline = "Close it with </think> and open it with <think>.", "<think>why</think>a </think> b"
    answers = [{"role": "assistant", "content": text} for text in (plain, inline)]
    prompt = shown(agent, CHAT, {"messages": [HELLO, *answers]})
    assert plain in prompt and re.search(r"<think>why</think>\n?a </think> b", prompt)
    assert agent.last_request.prompt.count(agent.model.tokenizer.tag_ids["</think>"]) == prompt.count("</think>") - 2


def test_a_system_message_for_one_turn_is_dropped_after_it(agent):
    brief = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    brief["output_config"] = {"effort": "low"}
    now, later = (shown(agent, MESSAGES, {"messages": [HELLO, brief, *rest]}) for rest in ([], [HELLO]))
    assert ["Be brief." in now, "Effort: low" in now, "brief" in later, "Effort" in later] == [True, True, False, False]


def test_a_folder_from_a_trainer_and_an_editor_on_windows_gives_the_same_prompt(agent, scripted_folder, tmp_path):
    body = history(CHAT, [("a", json.dumps({"k": "v"}))], [("a", "done")])
    expected, folder = shown(agent, CHAT, body), shutil.copytree(scripted_folder, tmp_path / "saved")
    marked = TEMPLATE.replace("{{ m.content.strip() }}", "{% generation %}{{ m.content.strip() }}{% endgeneration %}")
    (folder / "chat_template.jinja").write_text(marked)
    for name in ("chat_template.jinja", "tokenizer.json", "config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    agent.serve(ServedModel.read(Settings(model="tiny"), folder))
    assert marked != TEMPLATE and shown(agent, CHAT, body) == expected
