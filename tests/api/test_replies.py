import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from llguidance import LLMatcher
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from glm_ray.api.parsing.stop_strings import StopStrings
from glm_ray.ipc.admission import Unreserve
from glm_ray.ipc.requests import Abort, Submit
from tests.api.helpers import HELLO, MESSAGES, RESPONSES, call, chat, post
from tests.api.helpers import events as events_of
from tests.support.families import EOS_IDS
from tests.support.server import events
from tests.support.timing import assert_quicker


def stream(api, route, **body):
    with api.http.stream("POST", route, json=body | {"stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return list(events(response))


def complete(api, **fields):
    """The whole reply's text, finish reason and length, once the streamed one has been seen to agree."""
    body = {"prompt": "hi", "max_tokens": len(api.script)} | fields
    whole = Completion.model_validate(api.http.post("/v1/completions", json=body).json())
    *chunks, last = stream(api, "/v1/completions", **body, stream_options={"include_usage": True})
    [choice] = whole.choices
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice.text
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [
        choice.finish_reason
    ]
    assert (last["choices"], last["usage"]) == ([], whole.usage.model_dump(exclude_unset=True))
    return choice.text, choice.finish_reason, whole.usage.completion_tokens


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 5}, ("the q", "length", 5)),
        ({"max_tokens": None}, ("the quick brown ", "length", 16)),
        ({"max_tokens": None, "max_completion_tokens": 3}, ("the", "length", 3)),
        ({"stop": "brown"}, ("the quick ", "stop", 15)),
        ({"stop": ["quick brown fox", "ck b"]}, ("the qui", "stop", 11)),
        ({"stop": "the"}, ("", "stop", 3)),
        ({"stop": "quiet", "max_tokens": 7}, ("the qui", "length", 7)),
        ({"stop": "qui", "max_tokens": 7}, ("the ", "stop", 7)),
        ({"stop": "ck", "include_stop_str_in_output": True}, ("the quick", "stop", 9)),
    ],
)
def test_where_a_reply_ends(api, fields, expected):
    assert complete(api, **fields) == expected


GET = call("get", id="a Q: b")
OTHER = call("get", id="all")
MADE = [["get", '{"id": "a Q: b"}']]


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("The Q: is easy.</think>Nine.", {}, ("The Q: is easy.", "Nine.", [], "stop")),
        ("Q</think>: Nine. Q: Next?", {}, ("Q", ": Nine. ", [], "stop")),
        ("a\n</think>\nNine.\nTen.", {"stop": "\n"}, ("a\n", "Nine.", [], "stop")),
        ("a</think>b<c", {"stop": "<"}, ("a", "b", [], "stop")),
        (f"</think>Q{GET}", {}, ("", "Q", [["get", '{"id": "a Q: b"}']], "tool_calls")),
        (f"</think>a Q:{GET}", {}, ("", "a ", [], "stop")),
        (f"</think>{GET}a Q:{GET}", {}, ("", "a ", [["get", '{"id": "a Q: b"}']], "tool_calls")),
        (f"{GET}{GET} no</think>Nine.", {"parallel_tool_calls": False}, (f"{GET}{GET} no", "Nine.", [], "stop")),
        (f"{OTHER}\n</think>{GET}", {"parallel_tool_calls": False}, (f"{OTHER}\n", "", MADE, "tool_calls")),
        (f"{GET}{OTHER}</think>a", {"parallel_tool_calls": False}, ("", "a", MADE, "tool_calls")),
        (f"{OTHER}</think>a{GET}b Q:", {}, (OTHER, "ab ", MADE, "tool_calls")),
        (f"{GET}</think>a Q:{OTHER}", {}, ("", "a ", MADE, "tool_calls")),
        (f"{GET}</think>a<tool_", {"stop": "<tool_"}, ("", "a", MADE, "tool_calls")),
    ],
)
def test_stop_strings_and_calls_are_those_of_the_answer(agent, script, fields, expected):
    agent.says(f"{script}<|user|>")
    assert chat(agent, **{"stop": "Q:"} | fields) == expected


def test_a_superseded_call_is_a_block_of_reasoning(agent):
    agent.says(f"Not {OTHER}</think>Sending.{GET}<|observation|>")
    first, text, second, use = Message.model_validate(post(agent, MESSAGES).json()).content
    assert (first.thinking, text.text, second.thinking, use.input) == ("Not ", "Sending.", OTHER, {"id": "a Q: b"})
    found = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events_of(agent, MESSAGES))
    begun = [event.content_block.type for event in found if event.type == "content_block_start"]
    assert begun == ["thinking", "text", "thinking", "tool_use"]
    whole = Response.model_validate(post(agent, RESPONSES).json())
    streamed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(agent, RESPONSES))[-1].response
    for *items, made in (whole.output, streamed.output):
        assert [item.content[0].text for item in items] == ["Not ", "Sending.", OTHER]
        assert [[made.name, made.arguments]] == MADE


@pytest.mark.parametrize(("depth", "is_text"), [(128, False), (129, True), (200, True), (201, True), (2000, True)])
def test_a_deep_argument_can_be_returned_and_sent_back(agent, depth, is_text):
    nested, agent.pace_s = "[" * depth + "]" * depth, 0
    agent.says(f"</think>{call('get', deep=nested)}<|observation|>")
    [use] = post(agent, MESSAGES).json()["content"]
    assert use["input"] == {"deep": nested if is_text else json.loads(nested)}
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "ok"}
    post(
        agent,
        MESSAGES,
        messages=[HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
    )


@pytest.mark.parametrize("shape", [{"regex": r"\n\nA"}, {"choice": ["\n\nA"]}, {"grammar": r'root ::= "\n\nA"'}])
@pytest.mark.parametrize(("before", "fields"), [("a</think>", {}), ("", {"reasoning_effort": "none"})])
@pytest.mark.usefixtures("compiler_in_process")
def test_a_constrained_answer_keeps_its_newlines_and_gains_none(agent, shape, before, fields):
    agent.says(f"{before}\n\nA<|user|>")
    assert chat(agent, structured_outputs=shape, **fields)[1] == "\n\nA"
    matcher = LLMatcher(agent.model.vocabulary, agent.last_request.logits_processing.grammar, log_level=0)
    texts = [agent.model.tokenizer.encode(before + "\n" * count + "A", False) for count in (2, 3)]
    assert [matcher.deep_copy().consume_tokens(token_ids) for token_ids in texts] == [True, False]


def test_newlines_before_json_are_dropped(agent):
    agent.says("a</think>\n{}<|user|>")
    assert chat(agent, response_format={"type": "json_object"})[1] == "{}"


def test_stop_strings_apply_to_all_of_a_completion(api):
    api.says("<think>a Q: b</think>c")
    assert complete(api, stop="Q:")[:2] == ("<think>a ", "stop")


def test_stop_strings_take_linear_time():
    stops = [f"{'a' * 1000}{index}" for index in range(64)]
    assert_quicker(lambda: StopStrings(stops, False).push("b" * 100_000), 0.1)


def test_a_stop_string_frees_the_engine(api):
    complete(api, stop="q")
    request_id = api.last_request.id
    assert Abort(request_id) in api.sent and Unreserve(request_id) in api.sent


@pytest.mark.parametrize("eos", EOS_IDS)
def test_every_eos_id_stops_unless_ignored(api, eos):
    api.says("ab")
    api.script.insert(1, eos)
    assert complete(api) == ("a", "stop", 2)
    assert complete(api, ignore_eos=True) == ("ab", "length", 3)
    assert complete(api, ignore_eos=True, stop_token_ids=[api.script[0]]) == ("", "stop", 1)


def test_a_character_split_across_tokens_streams_whole(api):
    api.says("é你🙂!")
    assert len(api.script) == 10
    chunks = stream(api, "/v1/completions", prompt="hi", max_tokens=10)
    assert [text for chunk in chunks if (text := chunk["choices"][0]["text"])] == list("é你🙂!")
    assert complete(api, stop="🙂") == ("é你", "stop", 9)
    assert complete(api, max_tokens=3) == ("é\ufffd", "length", 3)


def test_no_character_ends_an_events_line(api):
    api.says(text := "a\r\n\x0b\x1c\x85\u2028\u2029b")
    assert complete(api)[0] == text


def test_think_tags_are_text_and_ids_without_a_token_are_silent(api):
    api.says("<think>a</think><sop>b")
    api.script.insert(2, 300)
    assert complete(api)[0] == "<think>a</think>b"
    assert complete(api, skip_special_tokens=False)[0] == "<think>a</think><sop>b"


def test_completion_logprobs_and_token_ids(api):
    body = {"prompt": [5, 6, 7], "max_tokens": 2, "logprobs": 2, "return_token_ids": True}
    reply = api.http.post("/v1/completions", json=body).json()
    [choice] = reply["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([5, 6, 7], api.script[:2])
    assert choice["logprobs"] == {
        "tokens": ["t", "h"],
        "token_logprobs": [-0.5, -0.5],
        "top_logprobs": [{"t": -0.5, "": -9999}, {"h": -0.5, "": -9999}],
        "text_offset": [0, 1],
    }
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "total_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 16},
    }
    chunks = stream(api, "/v1/completions", **body, return_tokens_as_token_ids=True)
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["tokens"]]
    assert tokens == [f"token_id:{token_id}" for token_id in api.script[:2]]


def test_chat_whole_and_streamed(api):
    api.says("é!<|user|>")
    body = {"messages": [HELLO], "logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    whole = ChatCompletion.model_validate(api.http.post("/v1/chat/completions", json=body).json())
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "é!", "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == "é!<|user|>".encode()
    assert (whole.prompt_token_ids, choice.token_ids) == (api.last_request.prompt, api.script)

    chunks = [
        ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in stream(api, "/v1/chat/completions", **body)
    ]
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.delta.content for chunk in chunks) == "é!"
    assert [entry for chunk in chunks for entry in chunk.logprobs.content] == choice.logprobs.content


def test_a_failure_is_a_503_or_after_the_headers_an_error_event(api):
    api.script[2] = None
    response = api.http.post("/v1/completions", json={"prompt": "hi"})
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    *chunks, last = stream(api, "/v1/completions", prompt="hi")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "th"
    assert last == response.json() and "planted fault" in last["error"]["message"]


def test_lists_of_prompts_and_n(api):
    body = {"prompt": ["ab", [5, 6, 7]], "n": 2, "max_tokens": 3, "seed": 9, "return_token_ids": True}
    reply = api.http.post("/v1/completions", json=body).json()
    found = [(choice["index"], choice["text"], len(choice["prompt_token_ids"])) for choice in reply["choices"]]
    assert found == [(0, "the", 2), (1, "the", 2), (2, "the", 3), (3, "the", 3)]
    assert [message.request.sampling.seed for message in api.sent if isinstance(message, Submit)] == [9, 10, 9, 10]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 12)
    *chunks, last = stream(api, "/v1/completions", **body, stream_options={"include_usage": True})
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(4)] == [
        "the"
    ] * 4
    assert last["usage"] == reply["usage"] and {chunk["usage"] for chunk in chunks} == {None}


def test_stop_strings_wait_for_min_tokens(api):
    assert complete(api, stop=" ", min_tokens=4) == ("the quick", "stop", 10)


def test_echo_with_the_prompts_logprobs(api):
    body = {"prompt": "aéb", "max_tokens": 1, "echo": True, "logprobs": 1, "prompt_logprobs": 0}
    [choice] = api.http.post("/v1/completions", json=body).json()["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["text_offset"]) == ("aébt", [0, 1, 1, 2, 3])
    assert logprobs["token_logprobs"] == [None, -1, -2, -3, -0.5] and logprobs["tokens"][3:] == ["b", "t"]
    assert logprobs["top_logprobs"][::3] == [None, {"!": -0.25, "b": -3}]
    assert choice["prompt_logprobs"][::3] == [None, {"65": {"logprob": -3, "rank": 2, "decoded_token": "b"}}]
    assert stream(api, "/v1/completions", **body)[0]["choices"] == [choice]
    assert complete(api, prompt=api.script[:3], echo=True, max_tokens=0) == ("the", "length", 0)


def test_tokenize_and_detokenize(api):
    api.says("<|user|>")
    counted = api.http.post("/tokenize", json={"prompt": "é<|user|>", "return_token_strs": True}).json()
    assert (counted["count"], counted["max_model_len"], counted["token_strs"][-1]) == (3, 100, "<|user|>")
    assert api.http.post("/detokenize", json={"tokens": counted["tokens"]}).json() == {"prompt": "é<|user|>"}
    api.http.post("/v1/chat/completions", json={"messages": [HELLO]})
    assert api.http.post("/tokenize", json={"messages": [HELLO]}).json()["tokens"] == api.last_request.prompt
    assert api.http.post("/tokenize", json={"prompt": "a" * 1000}).json()["count"] == 1000
    for route, body in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": "a"})):
        assert api.http.post(route, json=body).status_code == 400
