import json
import random

import msgspec
import pytest

from glm_ray.api import json_limits
from glm_ray.api.json_limits import exceeded_limit
from glm_ray.api.json_text import read_json, write_long_json


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"cut \ud83d", "cut \ufffd"),
        (rb"\uDE00 cut", "\ufffd cut"),
        (rb"\ud83d\ud83d\ude00\ude00", "\ufffd😀\ufffd"),
        (rb"\\ud83d \\\ud83d \\ud83d\ude00", "\\ud83d \\\ufffd \\ud83d\ufffd"),
        (rb"\udfff\ud83d\n", "\ufffd\ufffd\n"),
        (b"cut \xf0\x9f\x98", "cut \ufffd"),
        (b"caf\xe9 \xed\xbf\xbf", "caf\ufffd \ufffd\ufffd\ufffd"),
        pytest.param(
            "中".encode() * 2**19 + rb"\n" * 5000 + rb"\ud83d", "中" * 2**19 + "\n" * 5000 + "\ufffd", id="long"
        ),
    ],
)
def test_a_broken_character_becomes_the_replacement(written, read):
    assert read_json(b'{"%s": ["%s"]}' % (written, written)) == {read: [read]}


def test_mending_agrees_with_the_standard_library():
    pick, parts = random.Random(0), [r"\ud83d", r"\uDE00", r"\udfff", r"\ud7ff", r"\\", r"\"", "ud83d", "é"]
    for _ in range(2000):
        text = '"' + "".join(pick.choices(parts, k=6)) + '"'
        expected = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert read_json(text.encode()) == expected


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"])
def test_a_body_with_a_mark_a_cut_emoji_and_an_ignored_nan_is_served(agent, route):
    body = b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "cut \\ud83d"}], "max_tokens": 1, "score": NaN}'
    assert agent.http.post(route, content=body).status_code == 200


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 7, 1000])
def test_values_are_counted_alike_wherever_a_slice_ends(monkeypatch, slice_bytes):
    text = json.dumps({"a\\": ['\\",[', 1e-9, 1.5, 22, 333, True], '"': {"b": 10**399}}).encode()
    monkeypatch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(json_limits, "MAX_VALUES", 11)
    assert exceeded_limit(text) is None
    assert "400 digits" in exceeded_limit(text.replace(b"100", b"1000"))
    monkeypatch.setattr(json_limits, "MAX_VALUES", 10)
    assert "10 JSON values" in exceeded_limit(text) and exceeded_limit(text, has_token_ids=True) is None


def test_a_long_reply_is_written_in_short_calls(monkeypatch):
    choice = {"text": "é", "token_ids": list(range(5000)), "logprobs": {"top": [{"a": -1.5}] * 5000, "none": []}}
    reply = {"id": "a", "choices": [choice, choice], "usage": {}, "tokens": ["a", None] * 5000}
    expected, encode, sizes = msgspec.json.encode(reply), msgspec.json.encode, []
    monkeypatch.setattr(msgspec.json, "encode", lambda value: sizes.append(len(part := encode(value))) or part)
    assert write_long_json(reply) == expected and max(sizes) < 12_000
