"""Turns the raw text of a call's argument into JSON."""

import ast
import json
from contextlib import suppress
from functools import cache
from typing import Any

import regex
from pydantic_core import from_json

from glm_ray.api.grammars.schemas import type_name
from glm_ray.api.parsing.argument_types import ArgumentType

SHORT_CHARACTERS = 256  # So short a text is cheap to scan again with every token.
_MAX_PYTHON_CHARACTERS = 2**15  # Python's parser holds up every other stream while it runs.
# `from_json` reads 201 levels, and a value may use 128. The rest is for the body in which a client sends it back.
_SPARE_DEPTH = 73

_NUMBER_PATTERN = r"[-\d][-+.\deE]*"
_PATTERNS_BY_TYPE = {  # Text that doesn't match is sure to be no JSON of that type.
    "null": "null",
    "boolean": "true|false",
    "integer": _NUMBER_PATTERN,
    "number": _NUMBER_PATTERN,
    "array": r"\[.*",
    "object": r"\{.*",
}
_MAYBE_PYTHON = regex.compile(r"True|False|None|[\[({].*", regex.DOTALL)
_QUOTED = regex.compile(r""" "(?:\\.|[^"\\])*+"? | '(?:\\.|[^'\\])*+'? """, regex.DOTALL | regex.VERBOSE)
_RAW_NEWLINE = regex.compile(r"(?<!\\)\n")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def json_escaped(text: str) -> str:
    """As within a JSON string, without the quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


@cache
def _non_string_pattern(types: frozenset[str]) -> Any:
    return regex.compile("|".join(_PATTERNS_BY_TYPE[name] for name in types - {"string"}), regex.DOTALL)


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _as_strict_json(value: Any) -> Any:
    """Tuples become lists. Raises ValueError for what JSON can't hold, such as NaN or half of a surrogate pair."""
    return from_json(json.dumps(value), allow_inf_nan=False)


def _parse_python(text: str) -> Any:
    """The JSON value of a Python literal. Raises ValueError. Nothing is run."""
    if len(text) > _MAX_PYTHON_CHARACTERS or not _MAYBE_PYTHON.fullmatch(text):
        raise ValueError("not a Python literal")
    text = _QUOTED.sub(lambda string: _RAW_NEWLINE.sub(r"\\n", string[0]), text)
    try:
        return _as_strict_json(ast.literal_eval(_WithJsonConstants().visit(ast.parse(text, mode="eval"))))
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError("not a Python literal") from error


def _parse_leniently(text: str) -> Any:
    """JSON or a Python literal, whose strings may hold raw newlines. Raises ValueError."""
    try:
        return _as_strict_json(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return _parse_python(text)


class ArgumentValue:
    """One value as it comes. Its methods return the JSON that can be sent so far.

    A string streams from the moment that it is known to be one. Anything else must be seen whole to be valid.
    """

    def __init__(self, argument_type: ArgumentType) -> None:
        self._type = argument_type
        self._is_streaming = False
        self._may_begin_streaming = argument_type.allows_any_string or argument_type.types == {"string"}
        self._held: list[str] = []
        self._beginning = ""

    def add(self, text: str) -> str:
        self._beginning = (self._beginning + text)[:SHORT_CHARACTERS]
        if self._is_streaming:
            return json_escaped(text)
        self._held.append(text)
        if self._may_begin_streaming and text:
            held = "".join(self._held)
            if not _non_string_pattern(self._type.types).fullmatch(held, partial=True):
                return self.flush_as_string()
            # If a long text still looks like another type, it is held to its end, which keeps the time linear.
            self._may_begin_streaming = len(held) < SHORT_CHARACTERS
        return ""

    def flush_as_string(self) -> str:
        """What is held, as the beginning of a string."""
        if self._is_streaming:
            return ""
        self._is_streaming = True
        return '"' + json_escaped("".join(self._held))

    def end(self) -> str:
        text = "".join(self._held)
        if not self._is_streaming and not any(text in enum for enum in self._type.enums):
            with suppress(ValueError):
                return self._as_json(text)
        return self.flush_as_string() + '"'

    def possible_values(self) -> list[Any]:
        """What a short one may stand for in a schema's `enum` or `const`."""
        for parse in (from_json, _parse_python):
            with suppress(ValueError):
                return [self._beginning, parse(self._beginning)]
        return [self._beginning]

    def _as_json(self, text: str) -> str:
        """Raises ValueError if the text is to be taken as a string."""
        types = self._type.types
        non_string_types = types - {"string"}
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError:
            if self._type.allows_any_string:  # Then only exact JSON makes another type, and `True` stays a string.
                raise
            value = _parse_leniently(text.strip())
            if type_name(value) not in non_string_types:
                raise
            encoded = json.dumps(value, ensure_ascii=False)
        else:
            has_allowed_type = type_name(value) in non_string_types
            if "string" in types and not (has_allowed_type and _non_string_pattern(types).fullmatch(text)):
                raise ValueError("a string")
            encoded = text.strip()
        from_json("[" * _SPARE_DEPTH + encoded + "]" * _SPARE_DEPTH)  # This raises if the value is too deep.
        return encoded
