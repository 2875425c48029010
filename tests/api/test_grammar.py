import dataclasses
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from glm_ray.api.chat.tools import Tool, ToolUse
from glm_ray.api.grammars import validation
from glm_ray.api.grammars.grammar import Shape, constrain
from glm_ray.api.parsing.parser import OutputParser, merge_deltas
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.errors import RequestError
from tests.api.helpers import call
from tests.api.test_parser import parse, summary
from tests.support.checkpoints import byte_tokenizer
from tests.support.families import EOS_IDS
from tests.support.timing import assert_quicker

NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "anything"},
        "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["c", "1", "", 'a "b"\n']},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "either": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 5, "maximum": 6}]},
        "flag": {"type": "boolean"},
        "list": {"$ref": "#/$defs/node"},
    },
    "required": ["count", "unit"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"required": ["next"], "additionalProperties": False}},
}
STRICT, LOOSE = Tool.function("set", None, PARAMETERS, True), Tool.function("setup", None, {"type": "object"}, False)
GOOD = call("set", unit="c", count=1)


@pytest.fixture(params=["tags are tokens", "tags are text"])
def model(request, agent):
    if request.param == "tags are tokens":
        return agent.model
    config = agent.model.config.model_copy(update={"eos_token_ids": EOS_IDS})
    return dataclasses.replace(agent.model, tokenizer=Tokenizer(byte_tokenizer()), config=config)


def accepts(model, text, opening="answer", use=None, schema=None, is_strict=True):
    grammar, _ = constrain(model, opening, use or ToolUse(), schema and Shape(schema, is_strict, "response_format"))
    matcher = LLMatcher(model.vocabulary, grammar, log_level=0)
    return matcher.consume_tokens(model.tokenizer.encode(text, False)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("opening", "accepted", "rejected"),
    [
        ("answer", ['"x"', '\n"x"'], ["x", 'a</think>"x"', ""]),
        ("thinking", ['any {text</think>"x"', '</think>\n"x"'], ['"x"', "a</think>b", "a</think>"]),
        ("fresh", ['"x"', '\n<think>a</think>\n"x"'], ["a", '\n"x"', "<think>a"]),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_the_grammar_starts_where_thinking_ends(model, opening, accepted, rejected):
    verdicts = [accepts(model, text, opening, schema={"enum": ["x"]}) for text in accepted + rejected]
    assert verdicts == [True] * len(accepted) + [False] * len(rejected)


@pytest.mark.parametrize(
    ("use", "accepted", "rejected"),
    [
        (
            ToolUse([STRICT, LOOSE]),
            [
                "just text",
                f"so{GOOD}{call('setup', any='thing')}",
                call("set", "\n", text="<b>\n", unit="", count=2),
            ],
            [call("set", count=1), call("set", unit="c", count=0), call("other"), call("set", unit="c", count=1, x=1)],
        ),
        (ToolUse([STRICT, LOOSE], "required"), [GOOD + GOOD, call("setup", "\n", any=1)], ["text", ""]),
        (ToolUse([STRICT, LOOSE], "required", ["set"], False), [GOOD], [GOOD + GOOD, call("setup")]),
        (ToolUse([dataclasses.replace(STRICT, is_strict=False), LOOSE], "auto", ["setup"]), [call("setup")], [GOOD]),
    ],
)
@pytest.mark.parametrize(
    ("opening", "before"), [("answer", ""), ("thinking", "a</think>"), ("fresh", "\n<think></think>")]
)
@pytest.mark.usefixtures("compiler_in_process")
def test_which_calls_are_allowed(model, use, accepted, rejected, opening, before):
    verdicts = [accepts(model, before + text, opening, use) for text in accepted + rejected]
    assert verdicts == [True] * len(accepted) + [False] * len(rejected)


def test_a_schema_and_tools_allow_either(model):
    verdicts = [
        accepts(model, text, use=ToolUse([LOOSE]), schema={"type": "object"}) for text in ("{}", call("setup"), "a")
    ]
    assert verdicts == [True, True, False]


@pytest.mark.usefixtures("compiler_in_process")
def test_whatever_the_grammar_allows_parses_to_valid_arguments(model):
    grammar, tools = constrain(model, "thinking", ToolUse([STRICT], "required", is_parallel=False), None)
    choose, keys = random.Random(0), set()
    for _ in range(60):
        matcher, token_ids, ending = LLMatcher(model.vocabulary, grammar), [], []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            if not ending and len(allowed) > 100 and choose.random() < 0.3:  # or free text would never end
                endings = (model.tokenizer.encode(text, False) for text in ("</think>", "</arg_value>"))
                ending = next(
                    (ids for ids in endings if ids[0] in allowed and matcher.validate_tokens(ids) == len(ids)), []
                )
            token_ids.append(ending.pop(0) if ending else choose.choice(allowed))
            assert matcher.consume_token(token_ids[-1])
        parser = OutputParser("thinking", tools)
        found = parser.feed(model.tokenizer.backend.decode(token_ids)) + parser.finish(is_cut=False)
        [(_, arguments)] = summary(merge_deltas(found))[2]
        jsonschema.validate(arguments, PARAMETERS)
        keys |= arguments.keys()
    assert keys == PARAMETERS["properties"].keys()


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"properties": {"x": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"x": {"$ref": "#/nowhere"}}}, "nowhere"),
        ({"properties": {"x": {"type": "string", "maxLength": "/"}}}, "maxLength"),
        ({"properties": {"x": {"enum": []}}}, "no value"),
        ({"anyOf": [{"type": "object"}, {"type": "object"}]}, "one object"),
        ({"required": ["x"]}, "required"),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(model, parameters, cause):
    with pytest.raises(RequestError, match=f"'f' is strict.*{cause}"):
        constrain(model, "answer", ToolUse([Tool.function("f", None, parameters, True)]), None)
    assert accepts(model, call("f", x=[1, 1]), use=ToolUse([Tool.function("f", None, parameters, False)], "required"))


def test_a_strict_string_may_hold_tags(agent):
    assert accepts(agent.model, call("set", text="<think><tool_call>", unit="c", count=1), use=ToolUse([STRICT]))


def many_tools(count, is_strict):
    def parameters(index):
        unique = {f"key_{index}_{number}": {"type": "integer", "maximum": index + number} for number in range(7)}
        return PARAMETERS | {"properties": PARAMETERS["properties"] | unique}

    tools = [Tool.function(f"tool_{index}", None, parameters(index), is_strict) for index in range(count)]
    return ToolUse(tools, "required")


def test_500_strict_tools_make_one_grammar(agent):
    assert accepts(agent.model, call("tool_499", unit="c", count=1), use=many_tools(500, is_strict=True))


def test_tools_that_are_too_large_only_together_are_left_free_or_if_strict_refused(agent, monkeypatch):
    def compile_errors(*sources):
        return ["it has too many parts" if source.count("key_") > 7 else None for source in sources]

    monkeypatch.setattr(validation, "compile_errors", compile_errors)
    assert not accepts(agent.model, call("tool_0", any="thing"), use=many_tools(1, is_strict=False))
    assert accepts(agent.model, call("tool_1", any="thing"), use=many_tools(2, is_strict=False))
    with pytest.raises(RequestError, match="too many parts"):
        accepts(agent.model, "", use=many_tools(2, is_strict=True))


@pytest.mark.full
def test_1024_large_tools_are_too_many_for_llguidance(agent):
    assert accepts(agent.model, call("tool_1023", any="thing"), use=many_tools(1024, is_strict=False))
    with pytest.raises(RequestError, match="too many parts"):
        accepts(agent.model, "", use=many_tools(1024, is_strict=True))


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.usefixtures("compiler_in_process")
def test_other_keys_are_offered_where_the_schema_has_them(model, is_strict):
    def verdicts(parameters, *calls):
        use = ToolUse([Tool.function("f", None, parameters, is_strict)], "required")
        return [accepts(model, call("f", **arguments), use=use) for arguments in calls]

    assert verdicts({"type": "object"}, {}, {"a": "b", "c": 1}) == [True, True]
    assert verdicts({"properties": {}}, {}, {"a": "b"}) == [True, False]
    counts = {"properties": {"a": {"const": "x"}}, "additionalProperties": {"type": "integer"}}
    assert verdicts(counts, {"a": "x", "ab": 1}, {"b": "x"}, {"a": 1}) == [True, False, False]


@pytest.mark.usefixtures("compiler_in_process")
def test_a_call_may_end_the_thinking(model):
    verdicts = [accepts(model, f"look{text}", "thinking", ToolUse([STRICT])) for text in (GOOD, call("set"))]
    assert verdicts == [True, False]


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.usefixtures("compiler_in_process")
def test_reasoning_may_go_on_after_a_call_which_then_does_not_count(model, is_parallel):
    accepted = [f"{GOOD} or{GOOD}", f"{GOOD}\nno</think>{GOOD}", f"{GOOD}\n</think>", f"{GOOD}</think>{GOOD}"]
    rejected = [f"{GOOD} no", f"{GOOD} no</think>", f"{GOOD}</think>{call('set')}"]
    use = ToolUse([STRICT], "required", is_parallel=is_parallel)
    verdicts = [accepts(model, text, "thinking", use) for text in [*accepted, *rejected, f"{GOOD}\n{GOOD}"]]
    assert verdicts == [True] * len(accepted) + [False] * len(rejected) + [is_parallel]
    assert [len(parse(text, "thinking", [STRICT])[2]) for text in accepted] == [1] * len(accepted)


def annotated(schema, key, value):
    """At its top, and in each property and definition."""
    parts = {
        keyword: {name: annotated(part, key, value) for name, part in schema[keyword].items()}
        for keyword in schema.keys() & {"properties", "$defs"}
    }
    return schema | parts | {key: value}


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("x-order", ["unit", "count"]),
        ("id", "http://example.com/set#"),
        ("$id", "set"),
        ("$schema", "a draft of our own"),
        ("x-guidance", {"lenient": 1}),
        ("example", {"$ref": "#/nowhere"}),
        ("contentMediaType", "text/plain"),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_annotations_change_nothing(agent, key, value, is_strict):
    def grammar(parameters):
        return constrain(
            agent.model, "answer", ToolUse([Tool.function("f", None, parameters, is_strict)], "required"), None
        )

    source, [known] = grammar(annotated(PARAMETERS, key, value))
    assert source == grammar(PARAMETERS)[0] and known.is_constrained
    assert parse(call("f", text='"a"', code='"AB"'), tools=[known])[2] == [("f", {"text": '"a"', "code": "AB"})]


INTEGER = {"type": "integer"}
OWN_DEFINITIONS = {"$ref": "#/$defs/n", "$defs": {"n": INTEGER}}


@pytest.mark.parametrize(
    ("part", "top", "accepted", "rejected"),
    [
        (INTEGER, {"$schema": "a draft of our own"}, 1, 0.5),
        (INTEGER, {"$schema": "http://json-schema.org/schema#"}, 1, 0.5),
        (INTEGER, {"$schema": "https://json-schema.org/draft-07/schema#"}, 1, 0.5),
        (
            INTEGER | {"minimum": 0, "exclusiveMinimum": True},
            {"$schema": "http://json-schema.org/draft-04/schema#"},
            1,
            0,
        ),
        ({"items": [INTEGER]}, {"$schema": "http://json-schema.org/draft-07/schema#"}, [1, 0.5], [0.5]),
        (INTEGER | {"$id": "#/properties/a"}, {"$id": "#root"}, 1, 0.5),
        ({"$ref": "#/$defs/n"}, {"$id": "http://[", "$defs": {"n": INTEGER}}, 1, 0.5),
        ({"$ref": "a/b.json#/$defs/n"}, {"$id": "a/b.json", "$defs": {"n": INTEGER}}, 1, 0.5),
        ({"$ref": "#n"}, {"$defs": {"a": INTEGER | {"$anchor": "n"}}}, 1, 0.5),
        ({"$ref": "#n"}, {"definitions": {"a": INTEGER | {"$id": "#n"}}}, 1, 0.5),
        ({"$ref": "n"}, {"$id": "https://x.test/a", "$defs": {"a": INTEGER | {"$id": "https://x.test/n"}}}, 1, 0.5),
        ({"$ref": "n.json"}, {"$defs": {"a": OWN_DEFINITIONS | {"$id": "n.json"}, "n": {"type": "number"}}}, 1, 0.5),
        (INTEGER | {"nullable": True}, {}, None, 0.5),
        (INTEGER | {"nullable": False}, {}, 1, None),
        ({"enum": ["a"], "nullable": True}, {}, None, "b"),
        ({"items": {"$ref": "#/$defs/n", "nullable": True}}, {"$defs": {"n": INTEGER}}, [1, None], [0.5]),
        ({"type": "ARRAY", "items": {"type": ["INTEGER", "NULL"]}}, {"type": "OBJECT"}, [1, None], [0.5]),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_answers_and_tools_read_a_schema_alike(agent, part, top, accepted, rejected):
    schema, values = {"type": "object", "properties": {"a": part}} | top, (accepted, rejected)
    assert [accepts(agent.model, json.dumps({"a": value}), schema=schema) for value in values] == [True, False]
    use = ToolUse([Tool.function("f", None, schema, True)])
    assert [accepts(agent.model, call("f", a=value), use=use) for value in values] == [True, False]
    assert parse(call("f", a=accepted), tools=constrain(agent.model, "answer", use, None)[1])[2] == [
        ("f", {"a": accepted})
    ]


def test_one_reference_may_mean_two_things(agent):
    properties = {"a": OWN_DEFINITIONS | {"$id": "a"}, "b": {"$ref": "#/$defs/n"}}
    use = ToolUse([Tool.function("f", None, {"properties": properties, "$defs": {"n": {"type": "boolean"}}}, True)])
    assert [accepts(agent.model, call("f", a=1, b=b), use=use) for b in (True, 1)] == [True, False]


def test_an_answers_keys_come_in_the_schemas_order(agent):
    schema = {"properties": {"b": {}, "a": {}}, "anyOf": [{"required": ["a"]}], "additionalProperties": False}
    assert [accepts(agent.model, text, schema=schema) for text in ('{"b":1,"a":1}', '{"a":1,"b":1}')] == [True, False]


def test_a_reference_within_a_constant_is_no_reference(agent):
    use = ToolUse([Tool.function("f", None, {"properties": {"x": {"const": {"$ref": "#/a"}}}}, True)])
    assert accepts(agent.model, call("f", x={"$ref": "#/a"}), use=use)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ({"type": "string", "pattern": "^(?!a).*$"}, "a"),
        ({"type": "string", "pattern": r"^(a)\1\b"}, "b"),
        ({"type": "string", "required": True, "maxLength": 2**40}, "a"),
        ({"type": "number", "maximum": 1.7e308, "minimum": "1", "multipleOf": 1e-30}, 0),
        ({"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False}, {"a": 1}),
        ({"type": "object", "patternProperties": {"a": {}, "ab": {}}}, {"a": 1}),
        ({"type": "array", "items": {"$ref": "#/nowhere"}}, [1]),
        ({"type": "object", "properties": {"a": "string"}}, {"a": 1}),
        ({"type": "any"}, 1),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_what_llguidance_fails_on_is_passed_over_and_the_rest_is_enforced(agent, part, value):
    properties = {"pattern": {"$ref": "#/$defs/part"}, "n": {"type": "array", "items": {"pattern": "^x$"}}}
    schema = {"type": "object", "properties": properties, "required": ["pattern", "n"], "$defs": {"part": part}}
    answers = [{"pattern": value, "n": ["x"]}, {"pattern": value, "n": ["y"]}, {"n": ["x"]}]
    use = ToolUse([Tool.function("f", None, schema, False)], "required")
    assert [accepts(agent.model, call("f", **answer), use=use) for answer in answers] == [True, False, False]
    verdicts = [accepts(agent.model, json.dumps(answer), schema=schema, is_strict=False) for answer in answers]
    assert verdicts == [True, False, False]
    with pytest.raises(RequestError, match="can't be enforced"):
        accepts(agent.model, "", schema=schema)


@pytest.mark.parametrize(
    "more",
    [
        {"minProperties": 1},
        {"required": ["n", "other"]},
        {"anyOf": [{"required": ["n"]}, {"properties": {"other": {}}}]},
        {"patternProperties": {"^o": {}}, "additionalProperties": False},
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_a_keyword_at_the_top_of_a_tool_that_is_not_strict_leaves_its_properties_enforced(agent, more):
    use = ToolUse([Tool.function("f", None, {"properties": {"n": {"type": "integer"}}} | more, False)], "required")
    assert [accepts(agent.model, call("f", n=n, other="a"), use=use) for n in (1, "a")] == [True, False]


def test_a_long_list_of_allowed_tools_is_read_once():
    tools = [Tool(f"tool_{index}", {}) for index in range(1024)]
    assert_quicker(lambda: ToolUse(tools, "required", ["tool_0"] * 200_000).callable_tools, 0.2)


@pytest.mark.parametrize(
    "definitions",
    [
        {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(4000)} | {"d4000": {"type": "string"}},
        pytest.param({"d0": {"const": "a" * 100_000, "anyOf": [{}] * 4000}}, marks=pytest.mark.full),
        pytest.param({"d0": {"type": ["null"] * 50_000, "anyOf": [{}] * 4000}}, marks=pytest.mark.full),
    ],
)
def test_parts_that_many_properties_share_take_a_bounded_time(agent, definitions):
    properties = {f"p{at}": {"$ref": "#/$defs/d0", "minLength": at} for at in range(5000)}
    use = ToolUse([Tool.function("f", None, {"properties": properties, "$defs": definitions}, False)], "required")
    assert_quicker(lambda: constrain(agent.model, "answer", use, None), 20)


def test_only_a_strict_schema_is_refused_for_a_keyword(agent):
    schema = {"type": "array", "uniqueItems": True, "items": {"oneOf": [{"type": "integer"}, {"minimum": 1}]}}
    assert [accepts(agent.model, text, schema=schema, is_strict=False) for text in ("[1]", "{}")] == [True, False]
    with pytest.raises(RequestError, match=r"response_format can't be enforced.*uniqueItems"):
        accepts(agent.model, "[1]", schema=schema)


def test_a_schema_that_would_crash_or_hang_the_compiler_is_refused(agent, monkeypatch):
    def chain(links):
        parts = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(links)}
        return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": parts | {f"d{links}": {}}}

    assert accepts(agent.model, '{"x": [[]]}', schema=chain(200))
    with pytest.raises(RequestError, match="too deep"):
        accepts(agent.model, "", schema=chain(5000))
    with pytest.raises(RequestError, match=r"'f' is strict.*too deep"):
        accepts(agent.model, "", use=ToolUse([LOOSE, Tool.function("f", None, chain(5000), True)]))
    monkeypatch.setattr(validation, "TIMEOUT_S", 0.001)
    with pytest.raises(RequestError, match="to compile"):
        accepts(agent.model, "", schema=chain(3))


def test_a_tool_that_comes_constrained_is_enforced_and_never_refused(agent):
    best_effort = dataclasses.replace(STRICT, is_strict=False, is_constrained=True)
    broken = Tool("f", {}, {"properties": {"x": {"$ref": "#/nowhere"}}}, is_constrained=True)
    verdicts = [
        accepts(agent.model, text, use=ToolUse([best_effort, broken])) for text in (GOOD, call("f", x=1), call("set"))
    ]
    assert verdicts == [True, True, False]
