import json
import random

import pytest

from glm_ray.api.chat.tags import TAGS
from glm_ray.api.chat.tools import Tool
from glm_ray.api.parsing.parser import OutputParser, merge_deltas
from tests.api.helpers import call
from tests.support.timing import assert_quicker, processor_seconds

STRING = {"type": "string"}


def tool(name, **properties):
    return Tool.function(name, None, {"type": "object", "properties": properties}, False)


TOOLS = [tool("ping"), tool("git"), tool("git_log"), tool("ls"), tool("get", id=STRING, more=STRING)]


def deltas(parts, opening, tools, is_cut=False):
    parser = OutputParser(opening, tools)
    return merge_deltas([delta for part in parts for delta in parser.feed(part)] + parser.finish(is_cut))


def summary(found):
    reasoning, content = (
        "".join(text for delta_kind, text in found if delta_kind == kind) for kind in ("reasoning", "text")
    )
    names, arguments = ([text for delta_kind, text in found if delta_kind == kind] for kind in ("call", "arguments"))
    return reasoning, content, list(zip(names, map(json.loads, arguments), strict=True))


def agreed(text, opening="answer", tools=TOOLS, is_cut=False, cuts_in_two=True):
    """Whole, cut in two at every character, and one, three and seven characters at a time."""
    cuts = [[text[:at], text[at:]] for at in range(len(text))] if cuts_in_two else []
    cuts += [[text[at : at + size] for at in range(0, len(text), size)] for size in (1, 3, 7)]
    whole = deltas([text], opening, tools, is_cut)
    for parts in cuts:
        assert deltas(parts, opening, tools, is_cut) == whole, parts
    return whole


def parse(text, opening="answer", tools=TOOLS):
    return summary(agreed(text, opening, tools))


def typed(schema, text, **root):
    tools = [Tool.function("f", None, {"type": "object", "properties": {"x": schema}} | root, False)]
    [(_, arguments)] = parse(call("f", x=text), tools=tools)[2]
    return json.dumps(arguments["x"])


def test_a_call_without_arguments():
    assert agreed("<tool_call>ping</tool_call>") == [("call", "ping"), ("arguments", "{}")]


def test_a_name_that_begins_like_another():
    assert summary(deltas(["<tool_call>git", "_log</tool_call>"], "answer", TOOLS)) == parse(call("git_log"))
    assert parse(call("git_log"))[2] == [("git_log", {})]


def test_a_call_ends_thinking_that_was_never_closed():
    assert parse("look" + call("ls"), "thinking") == ("look", "", [("ls", {})])


def test_one_piece_ends_a_value_and_holds_a_whole_second_call():
    text = call("get", id="a") + call("get", id="b")
    at = text.index("a</")
    expected = ("", "", [("get", {"id": "a"}), ("get", {"id": "b"})])
    assert summary(deltas([text[:at], text[at:]], "answer", TOOLS)) == parse(text) == expected


@pytest.mark.parametrize("is_exhaustive", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("newline", ["", "\n"])
@pytest.mark.parametrize(
    "value",
    [
        *("7_001", "true", "007", "null", "", '"quoted"', "{}", "  indented\n", "\n\n", 'é🙂\\n\x00"', "a<b", "<"),
        *TAGS,
        "</arg_value></tool_call>",
        "</arg_value></tool_call> and on",
        "<arg_key>never</arg_key><arg_value>closed",
        f"Write {call('f', a='1', more='2')}{call('g', b='3')} to call.",
        call("f", "\n", a=call("g", b="deep")),
    ],
)
def test_strings_come_back_byte_for_byte(value, newline, is_exhaustive):
    def read(text):
        return summary(agreed(text, cuts_in_two=is_exhaustive))

    for arguments in ({"id": value}, {"id": value, "more": "x"}, {"more": "x", "id": value}):
        text = call("get", newline, **arguments)
        assert read(text + call("ping", newline)) == ("", "", [("get", arguments), ("ping", {})])
        assert read(text) == ("", "", [("get", arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, " null", " null"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [STRING, {"type": "integer"}]}, "12", 12),
        ({"oneOf": [STRING, {"type": "integer"}]}, "1.5", "1.5"),
        ({"type": "integer"}, " 12345678901234567890123\n", 12345678901234567890123),
        ({"type": "integer"}, "7_001", "7_001"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["number", "string"]}, "3", 3),
        ({"type": "boolean"}, "true", True),
        ({"type": "array"}, '["</arg_value>", 1]', ["</arg_value>", 1]),
        ({"type": "array"}, "[1,", "[1,"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "5"}, "5", "5"),
        ({"allOf": [{"$ref": "#/$defs/name"}]}, "5", "5"),
        ({"$ref": "#/$defs/loop"}, "5", "5"),
        ({"$ref": "#/nowhere"}, "5", 5),
        *[(schema, "[5]", [5]) for schema in ({}, True, {"type": 7}, {"anyOf": []}, {"type": [{}]})],
        ({}, "five", "five"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, " None\n", None),
        ({"type": "array"}, "['a', \"b's\", (1, 2),]", ["a", "b's", [1, 2]]),
        (
            {"type": "object"},
            "{'k': {'on': True, 'off': false, 'é': None}}",
            {"k": {"on": True, "off": False, "é": None}},
        ),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "boolean"}]}, "False", False),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "null"]}, "None", "None"),
        ({}, "True", "True"),
        *[({"type": "integer"}, text, text) for text in ("True", "1,000", "['a']")],
        *[({"type": "array"}, text, text) for text in ("[f()]", "[a]", "[{1}]", "[b'']", "[1e999,]", "['\\ud83d']")],
        ({"allOf": [{"type": "boolean"}, {"type": ["string", "boolean"]}]}, "True", True),
        ({"allOf": [{"$ref": "#/$defs/name"}, {"type": ["string", "integer"]}]}, "5", "5"),
        ({"type": ["string", "integer"], "$ref": "#/$defs/name"}, "5", "5"),
        ({"oneOf": [{"anyOf": [{"allOf": [{"items": {}}]}]}, {"type": "null"}]}, "['a']", ["a"]),
        ({"if": {"minimum": 1}, "then": {"type": "integer"}, "else": {"type": "boolean"}}, "True", True),
        ({"$ref": "#/$defs/name", "nullable": True}, "null", None),
        ({"type": "array"}, '[\n"a\nb\t", "\\/"]', ["a\nb\t", "/"]),
        ({"type": "object"}, "{'a': 'b\nc',\n'd': True}", {"a": "b\nc", "d": True}),
        *[({"type": "array"}, text, text) for text in ('["\n", NaN]', '["\n\\ud83d"]', '"\n"')],
        ({"type": ["array", "string"]}, '["\n"]', '["\n"]'),
        ({"type": "STRING"}, "123", "123"),
        ({"type": ["BOOLEAN", "NULL"]}, "True", True),
        ({"type": "OBJECT"}, "{'a': 1}", {"a": 1}),
        ({"$ref": "#flag", "$defs": {"a": {"$anchor": "flag", "type": "boolean"}}}, "True", True),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_values_are_typed_by_the_schema(schema, text, expected):
    definitions = {"name": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}}
    assert typed(schema, text, **{"$defs": definitions}) == json.dumps(expected)


@pytest.mark.parametrize(
    "parameters",
    [
        {"allOf": [{"properties": {"zip": STRING}}, {"properties": {"b": {}}}]},
        {
            "properties": {"b": {}},
            "oneOf": [{"properties": {"zip": STRING}}, {"properties": {"zip": {"minLength": 1}}}],
        },
        {"patternProperties": {"^z": STRING}},
        {"additionalProperties": STRING},
        {"allOf": [{"properties": {"zip": {"type": ["string", "integer"]}}}, {"properties": {"zip": STRING}}]},
        {"if": {"required": ["b"]}, "then": {"properties": {"zip": STRING}}},
        {"dependentSchemas": {"b": {"properties": {"zip": STRING}}}},
        {"id": "urn:f", "properties": {"zip": {"$ref": "urn:f#/definitions/a"}}, "definitions": {"a": STRING}},
        {"$ref": "#/$defs/a/0", "$defs": {"a": [{"properties": {"zip": STRING}}]}},
    ],
)
def test_a_keys_type_is_found_in_any_branch(parameters):
    assert parse(call("f", zip="12345"), tools=[Tool.function("f", None, parameters, False)])[2] == [
        ("f", {"zip": "12345"})
    ]


def branch(kind, value):
    return {"properties": {"kind": {"const": kind}, "value": {"type": value}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [{"$ref": "#/$defs/a"}, branch(2, "integer")], "$defs": {"a": branch("text", "string")}},
        {
            "properties": {"kind": {}, "value": {"type": ["string", "integer"]}},
            "if": {"properties": {"kind": {"enum": ["text"]}}},
            "then": {"properties": {"value": STRING}},
        },
    ],
)
def test_an_earlier_argument_chooses_the_branch(parameters):
    text, tools = (
        call("f", kind="text", value="5") + call("f", kind=2, value="5"),
        [Tool.function("f", None, parameters, False)],
    )
    assert [arguments["value"] for _, arguments in parse(text, tools=tools)[2]] == ["5", 5]


@pytest.mark.parametrize("text", ["[" * 30_000, "[" + "1+" * 15_000 + "1]", "[" + "-" * 30_000 + "1]", "['\0']"])
def test_what_python_cannot_read_stays_text(text):
    found = deltas([call("f", x=text)], "answer", [tool("f", x={"type": "array"})])
    assert summary(found)[2] == [("f", {"x": text})]


THOUGHT = call("get", id="x")


@pytest.mark.parametrize(
    ("reasoning", "rest", "content", "names"),
    [
        (f"I could do {THOUGHT} but no.", "</think>Not doing it.", "Not doing it.", []),
        (f"{THOUGHT}\n{call('ls')}\nor", f"</think>{call('ping')}", "", ["ping"]),
        (f"{THOUGHT} or rather", call("ls", "\n") + call("ping", "\n"), "", ["ls", "ping"]),
        (f"{THOUGHT} ends with </arg_value>.", "</think>a", "a", []),
        (f"{THOUGHT} no", "", "", []),
        (f"{THOUGHT}<tool_call> is a tag", "", "", []),
        (call("get", id="</think>") + " no", "</think>a", "a", []),
        ("", f"{THOUGHT}\n</think>a", "a", ["get"]),
        ("", f"{THOUGHT}{call('ls')}</think>", "", ["get", "ls"]),
        ("", f"{THOUGHT}</think>a <tool_call> b", "a <tool_call> b", ["get"]),
        (f"I will send {THOUGHT}", f"</think>{THOUGHT}", "", ["get"]),
        (
            f"Not\n{THOUGHT}{call('ls')}\n",
            f"</think>\nSending.{call('ping')}{call('git')}",
            "Sending.",
            ["ping", "git"],
        ),
        ("", call("get", id="</think>"), "", ["get"]),
        ("<tool_call>get<arg_key>id</arg_key><arg_value>and so on", "</think>a", "a", []),
        ("<tool_call>get<arg_key>id</arg_key><arg_value>and so on", f"</think>a{THOUGHT}", "a", ["get"]),
    ],
)
def test_a_call_in_open_reasoning_counts_only_if_no_more_reasoning_follows(reasoning, rest, content, names):
    for opening, before in (("thinking", ""), ("fresh", "<think>")):
        found = parse(before + reasoning + rest, opening)
        assert (*found[:2], [name for name, _ in found[2]]) == (reasoning, content, names)


def test_a_call_in_reasoning_that_is_cut_off_is_reasoning():
    text = f"so {THOUGHT} "
    for stop in range(1, len(text) + 1):
        assert agreed(text[:stop], "thinking", is_cut=True) == [("reasoning", text[:stop])]


def test_the_answer_streams_while_a_call_that_ended_the_reasoning_waits():
    parser = OutputParser("thinking", TOOLS)
    assert parser.feed(f"{THOUGHT}</think>So") == [("text", "So")]
    assert parser.feed(call("ls")) == [("reasoning", THOUGHT), ("call", "ls"), ("arguments", "{}")]
    assert parser.finish(is_cut=False) == [] and parser.reasoning_span == range(len(THOUGHT))


def test_an_answer_that_is_cut_off_might_have_made_its_own_call():
    assert agreed(f"{THOUGHT}</think>So", "thinking", is_cut=True) == [("text", "So"), ("reasoning", THOUGHT)]


def test_reasoning_streams_on_after_a_call_that_was_only_thought_about():
    parser = OutputParser("thinking", TOOLS)
    assert parser.feed(THOUGHT) == [] and parser.feed(" no") == [("reasoning", f"{THOUGHT} no")]


@pytest.mark.parametrize("unit", [THOUGHT, f"{THOUGHT} no", "<tool_call>get<arg_key>id</arg_key><arg_value>", "\n"])
def test_calls_in_reasoning_take_linear_time(unit):
    def read(size):
        text = THOUGHT + unit * (size // len(unit)) + "."
        parts = [*(text[at : at + 16] for at in range(0, len(text), 16)), "</think>a"]
        assert summary(deltas(parts, "thinking", TOOLS)) == (text, "a", [])

    assert_quicker(lambda: read(2**18), 4 * 16 * max(0.003, processor_seconds(lambda: read(2**14))))


def test_a_wide_schema_takes_no_time_to_read():
    wide = {str(key): 0 for key in range(20_000)} | {"anyOf": [{}] * 4000, "oneOf": [{}] * 4000, "enum": ["a"] * 50_000}
    schema = wide | {"properties": {"x": wide}}
    assert_quicker(lambda: deltas([call("f", x="1")], "answer", [Tool.function("f", None, schema, False)]), 0.5)


@pytest.mark.parametrize(
    ("address", "count"), [("a", 80_000), ("a/" * 500, 40_000), ("a/" * 200_000, 20_000)], ids=range(3)
)
def test_many_named_parts_take_no_time_to_read(address, count):
    parts = {str(key): {"$id": f"{key}.json"} for key in range(count)}
    schema = {"$id": address, "properties": {"x": {"$ref": "#nowhere"}}, "$defs": parts}
    assert_quicker(lambda: deltas([call("f", x="1")], "answer", [Tool.function("f", None, schema, False)]), 0.5)


@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}])
def test_a_long_string_streams_before_its_closing_tag(schema):
    parser, value = OutputParser("answer", [tool("f", x=schema)]), "no <b>end</b>\n" * 300
    parser.feed("<tool_call>f<arg_key>x</arg_key><arg_value>")
    fragments = [text for at in range(0, len(value), 7) for _, text in parser.feed(value[at : at + 7])]
    assert len(fragments) == 600 and json.loads("".join(fragments) + '"') == value


@pytest.mark.parametrize("text", ["<tool_call>ls</arg_key>", "<tool_call>", "a <tool_call> b c</tool_call>", "<tool_c"])
def test_what_is_no_call_is_text(text):
    assert parse(text) == ("", text, [])
    assert parse(text, "thinking") == (text, "", [])


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("thinking", "hm</think>4", ("hm", "4", [])),
        ("thinking", " a\n</think>\n\n  b\n", (" a\n", "  b\n", [])),
        (
            "fresh",
            "\n<think>a</think>\nb" + call("ls", "\n") + call("ping", "\n"),
            ("a", "b", [("ls", {}), ("ping", {})]),
        ),
        ("fresh", "\n plain <think>a</think>", ("", "\n plain <think>a</think>", [])),
        ("fresh", " <thi", ("", " <thi", [])),
        ("answer", "\nb</think>", ("", "b</think>", [])),
        ("thinking", f"a{call('ls')}</think>\nb</think>", ("a", "b</think>", [("ls", {})])),
        (
            "answer",
            call("get", id="a") + "<tool_call>b</arg_value>",
            ("", "<tool_call>b</arg_value>", [("get", {"id": "a"})]),
        ),
        ("answer", call("get", id="a</arg_value><arg_key>id</arg_key><arg_value>b"), ("", "", [("get", {"id": "b"})])),
        ("continuing", "\n<think>b", ("", "\n<think>b", [])),
        ("answer", call("ls") + "\nDone." + call("unknown", n=1), ("", "Done.", [("ls", {}), ("unknown", {"n": 1})])),
        ("answer", call("get", id="a") + "\nDone.", ("", "Done.", [("get", {"id": "a"})])),
        ("answer", call("get", id="a").removesuffix("</tool_call>"), ("", "", [("get", {"id": "a"})])),
    ],
)
def test_reasoning_text_and_calls(opening, text, expected):
    assert parse(text, opening) == expected


def test_without_tools_a_call_is_text():
    assert parse(f"a</think>{call('ls')}", "thinking", []) == ("a", call("ls"), [])


def test_a_call_that_is_cut_off_never_looks_complete():
    text = call("get", id="abc", more="d")
    for stop in range(text.index("abc"), len(text)):
        (_, name), (_, arguments) = agreed(text[:stop], is_cut=True)
        assert name == "get" and arguments.startswith('{"id": "')
        with pytest.raises(ValueError):
            json.loads(arguments)


def random_text(choose):
    """Lone tags, parts of tags and whole quoted calls; but not a string that is also the rendering of two."""
    pieces = [*(f"{tag}." for tag in TAGS), "<", "</arg_", " ", "\n", '"', "\\", "null", "12", "é🙂", "\t", "{", "word"]
    pieces += [call("inner", key="value"), call("inner", "\n", a="1", b=[])]
    return "".join(choose.choices(pieces, k=choose.randint(0, 6)))


def random_value(choose, kind):
    makers = {
        "string": lambda: random_text(choose),
        "integer": lambda: choose.randint(-(10**20), 10**20),
        "number": lambda: choose.uniform(-1, 1) * 10 ** choose.randint(-30, 30),
        "boolean": lambda: choose.random() < 0.5,
        "null": lambda: None,
        "array": lambda: [random_text(choose), choose.random()],
        "object": lambda: {random_text(choose): [random_text(choose)]},
    }
    return makers[kind]()


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(5, 20))])
def test_random_calls_cut_anywhere_come_back(seed):
    choose = random.Random(seed)
    kinds = ["string"] * 4 + ["integer", "number", "boolean", "null", "array", "object"]
    for _ in range(100):
        keys = ["a", "file_path", "-n", "é <b>"]
        schemas = {name: {key: choose.choice(kinds) for key in keys} for name in ("f", "f.g", "mcp__x-y")}
        tools = [
            tool(name, **{key: {"type": kind} for key, kind in kinds_by_key.items()})
            for name, kinds_by_key in schemas.items()
        ]
        calls = [
            (name, {key: random_value(choose, schemas[name][key]) for key in choose.sample(keys, choose.randint(0, 4))})
            for name in choose.choices(list(schemas), k=choose.randint(0, 3))
        ]
        newline, reasoning, content = (
            choose.choice(["", "\n"]),
            choose.choice(["", " a <b\n"]),
            choose.choice(["", "ok"]),
        )
        text = f"\n<think>{reasoning}</think>" if newline else f"{reasoning}</think>"
        text += (newline + content if content else "") + "".join(
            call(name, newline, **arguments) for name, arguments in calls
        )
        cuts = sorted(choose.choices(range(len(text)), k=choose.choice([0, 3, 50, 500])))
        parts = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert summary(deltas(parts, "fresh" if newline else "thinking", tools)) == (reasoning, content, calls), text


def test_however_broken_the_output_its_cuts_agree():
    choose = random.Random(0)
    pieces = [*TAGS[:8], "get", "id", "\n", " ", "<", "x", "<tool_call>get<arg_key>id</arg_key><arg_value>"]
    pieces += ["</arg_value></tool_call>", "<arg_key>more</arg_key><arg_value>"]
    for _ in range(300):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 9)))
        agreed(text, choose.choice(["fresh", "thinking", "answer"]), is_cut=choose.random() < 0.5)


@pytest.mark.parametrize(
    ("schema", "first", "unit"),
    [
        (STRING, "", "some text\n"),
        (STRING, "", "</arg_value>x"),
        (STRING, "</arg_value>", " "),
        (STRING, "</arg_value></tool_call>", "x"),
        (STRING, "", "<arg_key>k</arg_key><arg_value>"),
        (STRING, "", call("g", a="1")),
        ({"type": "array"}, "[", "1,"),
        ({}, "", "1"),
    ],
)
def test_time_is_linear_up_to_a_megabyte(schema, first, unit):
    def read(size):
        value = first + unit * (size // len(unit)) + "?"
        text = call("f", x=value)
        found = deltas((text[at : at + 16] for at in range(0, len(text), 16)), "answer", [tool("f", x=schema)])
        assert summary(found)[2] == [("f", {"x": value})]

    linear_s = 32 * max(0.003, processor_seconds(lambda: read(2**15)))  # quadratic would be 32 times that again
    assert_quicker(lambda: read(2**20), 4 * linear_s)
