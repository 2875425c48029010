import pytest
from llguidance import LLMatcher

from glm_ray.api.chat.tools import ToolUse
from glm_ray.api.grammars.grammar import constrain
from glm_ray.api.protocols.structured_outputs import StructuredOutputs
from glm_ray.errors import RequestError
from tests.api.helpers import call
from tests.api.test_grammar import LOOSE, model  # noqa: F401
from tests.support.timing import assert_quicker

LIST = {"type": "array", "items": {"type": "integer"}}
SUMS = """
    # Sums in brackets
    root ::= term ("+" term)*  # any number
    term ::= [0-9]+
           | "(" root ")"
"""


def verdicts(served, members, texts, opening="continuing", use=None):
    constraint = StructuredOutputs.model_validate(members).constraint("structured_outputs")
    matcher = LLMatcher(served.vocabulary, constrain(served, opening, use or ToolUse(), constraint)[0], log_level=0)
    copies = [(matcher.deep_copy(), served.tokenizer.encode(text, False)) for text in texts]
    return [copy.consume_tokens(token_ids) and copy.is_accepting() for copy, token_ids in copies]


@pytest.mark.parametrize(
    ("members", "accepted", "rejected"),
    [
        ({"json": LIST}, ["[1, 2]"], ['["a"]']),
        ({"json": '{"type": "integer"}', "json_object": False, "_backend": "xgrammar"}, ["1"], ["[]"]),
        ({"json_object": True, "disable_fallback": True}, ['{"a": 1}'], ["[]"]),
        ({"json": LIST, "disable_any_whitespace": True}, ["[1,2]"], ["[1, 2]"]),
        ({"json": LIST, "whitespace_pattern": "[ ]?"}, ["[1, 2]", "[1,2]"], ["[1,\n2]"]),
        ({"regex": r"^\d+/[a-c]é$"}, ["12/aé"], ["12/", "12/aéx", ""]),
        ({"regex": 'a/ | "b"\nstart: /c'}, ["a/ ", ' "b"\nstart: /c'], ["a", "b", "c"]),
        ({"choice": ["yes", "yes, but", '" | "\\\n🙂', ""]}, ["yes", "yes, but", '" | "\\\n🙂', ""], ["yes,", "no"]),
        ({"grammar": SUMS}, ["1+(22+3)"], ["1+", "(1"]),
        ({"grammar": 'root ::= [a-z]+ "ing" "\\u00e9#" [\\u0030-\\u0039]'}, ["inkingé#1"], ["ingé#1"]),
        ({"grammar": '?start: r0 "!"\nr0: NUMBER\n%import common.NUMBER\n%ignore " "'}, ["1.5 !"], ["!"]),
    ],
)
@pytest.mark.usefixtures("compiler_in_process")
def test_the_answer_is_constrained_after_free_thinking(model, members, accepted, rejected):  # noqa: F811
    expected = [True] * len(accepted) + [False] * len(rejected)
    for opening, before in [("continuing", ""), ("thinking", "any {text</think>"), ("fresh", "<think>a</think>")]:
        assert verdicts(model, members, [before + text for text in accepted + rejected], opening) == expected


def test_a_tool_may_be_called_instead(model):  # noqa: F811
    texts = ["a", call("setup"), "b"]
    assert verdicts(model, {"choice": ["a"]}, texts, "answer", ToolUse([LOOSE])) == [True, True, False]


def test_no_member_is_no_constraint():
    assert (
        StructuredOutputs.model_validate({"regex": None, "disable_additional_properties": False}).constraint("x")
        is None
    )


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
        ({"structural_tag": "{}"}, "structural_tag is not supported: use tools"),
        ({"json": LIST, "disable_additional_properties": True}, "additionalProperties: false"),
        ({"ebnf": 'root ::= "a"'}, "ebnf is not supported.*grammar"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "JSON object"),
        ({"json": LIST | {"uniqueItems": True}}, "uniqueItems"),
        ({"json": LIST, "whitespace_pattern": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-ahead"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a" * 2**20}, "1 MiB"),
        ({"choice": ["a" * 2**10] * 2**10}, "1 MiB"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "recursion"),
        ({"grammar": "start: r0"}, "r0"),
        ({"grammar": ""}, "Empty"),
        ({"grammar": 'start: a "b"\na[max_tokens=3]: /a*/'}, "max_tokens"),
        ({"grammar": 'start: "x" a "b"\na[stop="c"]: /a*/'}, "stop"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(agent, members, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        verdicts(agent.model, members, [])
    assert refusal.value.param == "structured_outputs"


@pytest.mark.parametrize(
    ("members", "begun"),
    [({"regex": "[xy]a{100000000}"}, "x"), ({"json": {"type": "string", "pattern": "^[xy]a{100000000}$"}}, '"x')],
)
def test_a_mask_takes_no_longer_for_all_the_text_that_must_follow(agent, members, begun):
    constraint = StructuredOutputs.model_validate(members).constraint("structured_outputs")
    matcher = LLMatcher(agent.model.vocabulary, constrain(agent.model, "continuing", ToolUse(), constraint)[0])
    assert matcher.consume_tokens(agent.model.tokenizer.encode(begun, False))
    assert_quicker(lambda: matcher.deep_copy().compute_bitmask(), 0.02)
