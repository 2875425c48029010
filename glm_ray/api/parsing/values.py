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

_SHORT = 256  # characters that are cheap to look at again and again
_MAX_PYTHON_CHARACTERS = 2**15  # Python's parser holds up every other stream while it runs
_SPARE_DEPTH = 73  # of what `from_json` reads, which leaves 128: a reply that holds a value is sent back in a body
_LOOKS = {"null": "null", "boolean": "true|false", "array": r"\[.*", "object": r"\{.*"}
_LOOKS |= dict.fromkeys(("integer", "number"), r"[-\d][-+.\deE]*")
_PYTHON_LOOKS = regex.compile(r"True|False|None|[\[({].*", regex.DOTALL)
_QUOTED = regex.compile(r""" "(?:\\.|[^"\\])*+"? | '(?:\\.|[^'\\])*+'? """, regex.DOTALL | regex.VERBOSE)
_RAW_NEWLINE = regex.compile(r"(?<!\\)\n")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@cache
def _other_looks(types: frozenset[str]) -> Any:
    return regex.compile("|".join(_LOOKS[name] for name in types - {"string"}), regex.DOTALL)


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _from_python(text: str) -> Any:
    """The JSON value that a Python literal spells. Raises ValueError. Nothing is run."""
    if len(text) > _MAX_PYTHON_CHARACTERS or not _PYTHON_LOOKS.fullmatch(text):
        raise ValueError("not a Python literal")
    text = _QUOTED.sub(lambda string: _RAW_NEWLINE.sub(r"\\n", string[0]), text)
    try:
        value = ast.literal_eval(_WithJsonWords().visit(ast.parse(text, mode="eval")))
        return from_json(json.dumps(value), allow_inf_nan=False)
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError) as error:
        raise ValueError("not a Python literal") from error


def _from_loose(text: str) -> Any:
    """JSON or a Python literal, whose strings may hold raw newlines. Raises ValueError."""
    try:
        return from_json(json.dumps(json.loads(text, strict=False)), allow_inf_nan=False)
    except (ValueError, RecursionError):
        return _from_python(text)


class ArgumentValue:
    """A string streams; anything else must be seen whole to be valid."""

    def __init__(self, kind: ArgumentType) -> None:
        self._kind, self._is_string = kind, False
        self._held: list[str] = []
        self._beginning = ""
        self._is_undecided = kind.has_any_string or kind.types == {"string"}

    def add(self, text: str) -> str:
        self._beginning = (self._beginning + text)[:_SHORT]
        if self._is_string:
            return escaped(text)
        self._held.append(text)
        if self._is_undecided and text:
            held = "".join(self._held)
            if not _other_looks(self._kind.types).fullmatch(held, partial=True):
                return self.cut_short()
            self._is_undecided = len(held) < _SHORT
        return ""

    def cut_short(self) -> str:
        """What is held, as the beginning of a string."""
        was_string, self._is_string = self._is_string, True
        return "" if was_string else '"' + escaped("".join(self._held))

    def end(self) -> str:
        text = "".join(self._held)
        if not self._is_string and not any(text in listed for listed in self._kind.listed):
            with suppress(ValueError):
                return self._as_json(text)
        return self.cut_short() + '"'

    def readings(self) -> list[Any]:
        """What a short one may stand for in a schema's `enum` or `const`."""
        for read in (from_json, _from_python):
            with suppress(ValueError):
                return [self._beginning, read(self._beginning)]
        return [self._beginning]

    def _as_json(self, text: str) -> str:
        """Raises ValueError for a string. Where any string is valid, only GLM's own spelling makes another type."""
        types, others = self._kind.types, self._kind.types - {"string"}
        try:
            value, spelt = from_json(text, allow_inf_nan=False), text.strip()
        except ValueError:
            if self._kind.has_any_string or type_name(value := _from_loose(text.strip())) not in others:
                raise
            spelt = json.dumps(value, ensure_ascii=False)
        else:
            if "string" in types and not (type_name(value) in others and _other_looks(types).fullmatch(text)):
                raise ValueError("a string")
        from_json("[" * _SPARE_DEPTH + spelt + "]" * _SPARE_DEPTH)  # raises if it is too deep
        return spelt
