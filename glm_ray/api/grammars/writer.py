"""Writes the rules of an llguidance grammar, in Lark: for reasoning, for JSON, and for tool calls in GLM's own form.

Each method returns an expression that stands for what it describes, and adds the rules that the expression needs.
"""

import json
from typing import Any, NamedTuple

from glm_ray.api.chat.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, TAGS, VALUE
from glm_ray.api.chat.tools import Tool
from glm_ray.api.grammars.schemas import keywords_of, listed_values, types_of
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_GRAMMAR_BYTES

ANY_TEXT = "/(?s:.*)/"
OPTIONAL_NEWLINE = '"\\n"?'  # GLM-4.5 writes one between tags, and later models write none.
JSON_WHITESPACE = r"[ \t\n]{1,64}"  # It is bounded, or a model could write whitespace until max_tokens.
_MORE_REASONING = "/\\s*[^\\s<](?s:.*)/"  # text which shows that the reasoning goes on after a call
_ANY_KEY = "/[^<\\s]([^<]{0,254}[^<\\s])?/"
# Without this, a mask first writes out all the text that must come next. For /a{100000000}/ that takes seconds.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_BYTES_PER_SCHEMA_PART = 32  # what reading one part of a schema counts as, against the limit on size


class UnenforceableError(Exception):
    """The message completes "... can't be enforced: "."""


class _Rule(NamedTuple):
    body: str
    options: str


class _ValueKey(NamedTuple):
    """Values that agree in all of these can share their rules."""

    tool_name: str
    base_uri: str
    schema_json: str


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_GRAMMAR_BYTES:
        raise UnenforceableError(f"the grammar is larger than {MAX_GRAMMAR_BYTES // 2**20} MiB")


def json_expression(schema: Json, is_lenient: bool, whitespace_pattern: str = JSON_WHITESPACE) -> str:
    """If it is lenient, llguidance passes over the keywords that it doesn't implement."""
    whitespace = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else {"whitespace_flexible": False}
    options = {"x-guidance": whitespace | {"lenient": is_lenient, "coerce_one_of": is_lenient}}
    return f"%json {json.dumps(schema | options, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    def __init__(self, tag_ids: dict[str, int], size_bytes: int = 0) -> None:
        """`tag_ids` has the tags that are tokens of their own. `size_bytes` already count against the limit."""
        self.size_bytes = size_bytes  # It counts repeated rules too, so that the limit also bounds the work.
        self._tag_ids = tag_ids
        self._rule_names: dict[_Rule, str] = {}
        self._values: dict[_ValueKey, str] = {}

    def source(self, start: str) -> str:
        """The whole grammar, with `start` as its top."""
        rules = (f"{name}{rule.options}: {rule.body}" for rule, name in self._rule_names.items())
        return "\n".join([_NO_FORCING, f"start: {start}", *rules])

    def rule(self, body: str, options: str = "", is_terminal: bool = False) -> str:
        """The name of a rule with this body. Lark knows a terminal by its capital letter."""
        self._count(len(body.encode()))
        prefix = "K" if is_terminal else "r"
        return self._rule_names.setdefault(_Rule(body, options), f"{prefix}{len(self._rule_names)}")

    def tag(self, tag: str) -> str:
        return f"<[{self._tag_ids[tag]}]>" if tag in self._tag_ids else _literal(tag)

    def until(self, tag: str, text: str = ANY_TEXT) -> str:
        """Text and then the tag. A tag that is no token of its own has to be looked for in the text."""
        if tag in self._tag_ids:
            return f"{text} {self.tag(tag)}"
        return self.rule(text, f"[suffix={_literal(tag)}]")

    def thinking(self, answer: str, calls: str | None) -> str:
        """Open reasoning and all after it. As in the parser, calls may end the reply unless more reasoning comes."""
        without_calls = f"{self.until(END_THINK)} {answer}"
        if calls is None:
            return without_calls
        with_calls = f"{self.until(CALL)} {calls} ({self.until(CALL, _MORE_REASONING)} {calls})*"
        closed_at_once = f"{OPTIONAL_NEWLINE} {self.tag(END_THINK)} ({answer})?"
        closed_later = f"{self.until(END_THINK, _MORE_REASONING)} {answer}"
        return f"{without_calls} | {with_calls} ({closed_at_once} | {closed_later})?"

    def calls(self, tools: list[Tool], is_parallel: bool) -> str:
        """From just after the first opening tag."""
        by_tool = [self.rule(f"{_literal(tool.name)} {OPTIONAL_NEWLINE} {self._arguments(tool)}") for tool in tools]
        call = self.rule(f"({' | '.join(by_tool)}) {self.tag(END_CALL)}")
        return f"{call} ({OPTIONAL_NEWLINE} {self.tag(CALL)} {call})*" if is_parallel else call

    def _count(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        check_size(self.size_bytes)

    def _arguments(self, tool: Tool) -> str:
        if not tool.is_constrained:
            return self._argument(_ANY_KEY, self._any_string()) + "*"
        signature = tool.signature
        if signature.why_inexact and tool.is_strict:
            raise UnenforceableError(signature.why_inexact)
        arguments = []
        for key, schema in signature.properties.items():
            if schema is not False:
                argument = self._argument(_literal(key), self._value(tool, schema))
                arguments.append(argument if key in signature.required else f"{argument}?")
        if signature.other_keys_schema is not False:
            other_key = _ANY_KEY
            if signature.properties:
                named_keys = " | ".join(map(_literal, signature.properties))
                other_key = self.rule(f"{_ANY_KEY} & ~({named_keys})", is_terminal=True)
            arguments.append(self._argument(other_key, self._value(tool, signature.other_keys_schema)) + "*")
        return " ".join(arguments)

    def _argument(self, key: str, value: str) -> str:
        """Here and below, a value includes its closing tag."""
        tagged_key = f"{self.tag(KEY)} {key} {self.tag(END_KEY)}"
        return self.rule(f"{tagged_key} {OPTIONAL_NEWLINE} {self.tag(VALUE)} {value} {OPTIONAL_NEWLINE}")

    def _any_string(self) -> str:
        """Text never matches a tag's token, so the tags that a string may quote have to be named."""
        quotable_ids = [self._tag_ids[tag] for tag in TAGS if tag in self._tag_ids and tag not in (VALUE, END_VALUE)]
        with_quoted_tags = ""
        if quotable_ids and END_VALUE in self._tag_ids:
            with_quoted_tags = f"({ANY_TEXT} <[{','.join(map(str, quotable_ids))}]>)* "
        return self.rule(with_quoted_tags + self.until(END_VALUE))

    def _value(self, tool: Tool, schema: Any) -> str:
        key = _ValueKey(tool.name, tool.document.base_uri_of(schema), json.dumps(keywords_of(schema) or schema))
        if key not in self._values:
            self._values[key] = self._new_value(tool, schema)
        return self._values[key]

    def _new_value(self, tool: Tool, schema: Any) -> str:
        document = tool.document
        num_parts_before = document.num_parts_read
        alternatives = list(document.alternatives(schema))
        self._count(_BYTES_PER_SCHEMA_PART * (document.num_parts_read - num_parts_before))
        if not tool.is_raw(schema):
            as_json = self.rule(json_expression(document.standalone(schema), is_lenient=not tool.is_strict))
            return f"{as_json} {self.tag(END_VALUE)}"
        raw_values = [value for alternative in alternatives for value in self._raw_values(alternative)]
        if not raw_values:
            raise UnenforceableError("one of its properties can have no value")
        return self.rule(" | ".join(raw_values))

    def _raw_values(self, schema: Json) -> list[str]:
        """For a schema of strings, booleans and null, in GLM's own form."""
        listed = listed_values(schema)
        if listed is not None:
            return self._raw_constants([*listed, None] if schema.get("nullable") else listed)
        types = types_of(schema)
        constants: list[Any] = []
        if "null" in types:
            constants.append(None)
        if "boolean" in types:
            constants += [True, False]
        if "string" not in types:
            return self._raw_constants(constants)

        min_length, max_length = schema.get("minLength", 0), schema.get("maxLength", "")  # as a regex's {m,n} has them
        if min_length == 0 and max_length == "":
            return [self._any_string()]  # This matches the constants' text too.
        if type(min_length) is not int or (max_length != "" and type(max_length) is not int):
            raise UnenforceableError("minLength and maxLength must be whole numbers")
        return [self.until(END_VALUE, f"/(?s:.{{{min_length},{max_length}}})/"), *self._raw_constants(constants)]

    def _raw_constants(self, values: list[Any]) -> list[str]:
        texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
        return [f"{_literal(text)} {self.tag(END_VALUE)}" for text in texts]
