"""Splits a model's output into reasoning, text and tool calls as it comes. How it is cut never changes the result.

GLM doesn't escape string arguments, so a closing tag ends a value only if what follows goes on with the call, and if
it doesn't close a call that the value quotes. Text that can't be told yet is held. Held text is looked at again only
once it has doubled, which keeps the time linear.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

import regex
from pydantic_core import from_json

from glm_ray.api.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, THINK, VALUE, Opening
from glm_ray.api.tools import NAME, Tool, ValueKind, type_name

_ARGUMENT = rf"{KEY}(?P<key>(?:(?!</?(?:arg_|tool_call|think))(?s:.)){{0,256}}){END_KEY}\s*+{VALUE}"
_GOING_ON = rf"\s*+(?:{_ARGUMENT}|{END_CALL})"
_HEADER = rf"{CALL}\s*+(?P<name>{NAME}){_GOING_ON}"

_OPENS_THINKING = regex.compile(rf"\s*+{THINK}")
_ENDS_THINKING = regex.compile(END_THINK)
_ENDS_THINKING_OR_CALLS = regex.compile(rf"{END_THINK}|\n{{0,2}}{_HEADER}")
_CALLS = regex.compile(rf"\n{{0,2}}{_HEADER}")
_WITHIN_VALUE = regex.compile(f"{END_VALUE}|{_ARGUMENT}")
_AFTER_VALUE = regex.compile(_GOING_ON)
_AFTER_CALL = regex.compile(f"{END_VALUE}|{CALL}")
_NEWLINES, _SPACES = regex.compile(r"\n*"), regex.compile(r"\s*")
_SHORT = 256  # characters that are cheap to look at again and again

_LOOKS = {"null": "null", "boolean": "true|false", "array": r"\[.*", "object": r"\{.*"}
_LOOKS |= dict.fromkeys(("integer", "number"), r"[-\d][-+.\deE]*")

Kind = Literal["reasoning", "text", "call", "arguments"]


class Delta(NamedTuple):
    kind: Kind
    text: str  # for a call, its tool's name. The arguments after it add up to a JSON object


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@cache
def _other_looks(types: frozenset[str]) -> Any:
    return regex.compile("|".join(_LOOKS[name] for name in types - {"string"}), regex.DOTALL)


class _Value:
    """One argument's raw text, turned into JSON. A string streams; anything else must be seen whole to be valid."""

    def __init__(self, kind: ValueKind) -> None:
        self._kind, self._is_string = kind, False
        self._held: list[str] = []
        self._is_undecided = "string" in kind.types

    def add(self, text: str) -> str:
        if self._is_string:
            return _escaped(text)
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
        return "" if was_string else '"' + _escaped("".join(self._held))

    def end(self) -> str:
        text, types = "".join(self._held), self._kind.types
        if not self._is_string and text not in self._kind.strings:
            with suppress(ValueError):
                name = type_name(from_json(text, allow_inf_nan=False))
                if "string" not in types or (name in types - {"string"} and _other_looks(types).fullmatch(text)):
                    return text.strip()
        return self.cut_short() + '"'


class OutputParser:
    """Each state reads on from `_at`, and returns False when it needs more text. Without tools, calls are text."""

    def __init__(self, opening: Opening, tools: list[Tool]) -> None:
        self.reasoning_span = range(0)  # in characters of the output
        self.is_within_call = False
        self._tools = {tool.name: tool for tool in tools}
        states = {"fresh": self._fresh, "thinking": self._reasoning, "answer": self._past_thinking}
        self._state: Callable[[], bool] = states.get(opening, self._content)
        self._text, self._at, self._dropped = "", 0, 0
        self._unread: list[str] = []
        self._unread_length = 0
        self._is_final = self._is_cut = False
        self._quotes_calls, self._is_thinking_open = True, opening == "thinking"
        self._deltas: list[tuple[Kind, list[str]]] = []

    def feed(self, text: str) -> list[Delta]:
        self._unread.append(text)
        self._unread_length += len(text)
        held = len(self._text) - self._at
        return self._read() if held <= max(_SHORT, self._unread_length) else []

    def finish(self, is_cut: bool) -> list[Delta]:
        """`is_cut`: a limit ended the output, and not the model."""
        self._is_final, self._is_cut = True, is_cut
        return self._read()

    def _read(self) -> list[Delta]:
        self._text, self._dropped = self._text[self._at :] + "".join(self._unread), self._dropped + self._at
        self._at, self._unread, self._unread_length = 0, [], 0
        while self._state():
            pass
        deltas, self._deltas = self._deltas, []
        return [Delta(kind, "".join(parts)) for kind, parts in deltas]

    def _emit(self, kind: Kind, text: str) -> None:
        if text and self._deltas and self._deltas[-1][0] == kind:
            self._deltas[-1][1].append(text)
        elif text:
            self._deltas.append((kind, [text]))

    def _take(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        return text

    def _up_to(self, pattern: Any) -> tuple[str, Any]:
        """Takes the text that lies before any match. The match is None unless it is complete."""
        match = pattern.search(self._text, self._at, partial=not self._is_final)
        text = self._take(match.start() if match else len(self._text))
        return text, None if match is None or match.partial else match

    def _go(self, state: Callable[[], bool], at: int) -> bool:
        self._state, self._at = state, at
        return True

    def _fresh(self) -> bool:
        match = _OPENS_THINKING.match(self._text, self._at, partial=not self._is_final)
        if match is None:
            return self._go(self._content, self._at)
        if match.partial:
            return False
        self._is_thinking_open = True
        self.reasoning_span = range(self._dropped + match.end(), self._dropped + match.end())
        return self._go(self._reasoning, match.end())

    def _reasoning(self) -> bool:
        text, match = self._up_to(_ENDS_THINKING_OR_CALLS if self._tools else _ENDS_THINKING)
        self._emit("reasoning", text)
        self.reasoning_span = range(self.reasoning_span.start, self._dropped + self._at)
        if match is None:
            return False
        return self._end_thinking_or_call(match)

    def _end_thinking_or_call(self, match: Any) -> bool:
        """A call ends the reasoning, but the model may still close it afterwards, and that tag is no text."""
        if match[0] == END_THINK:
            self._is_thinking_open = False
            return self._go(self._past_thinking, match.end())
        return self._begin_call(match)

    def _past_thinking(self) -> bool:
        return self._skip(_NEWLINES)

    def _past_call(self) -> bool:
        return self._skip(_SPACES)

    def _skip(self, pattern: Any) -> bool:
        self._at = pattern.match(self._text, self._at).end()
        return self._at < len(self._text) and self._go(self._content, self._at)

    def _content(self) -> bool:
        pattern = _ENDS_THINKING_OR_CALLS if self._is_thinking_open else _CALLS
        text, match = self._up_to(pattern) if self._tools else (self._take(len(self._text)), None)
        self._emit("text", text)
        return match is not None and self._end_thinking_or_call(match)

    def _begin_call(self, header: Any) -> bool:
        """A name that no tool has is still a call: the client can tell the model, which it couldn't for text."""
        self._tool = self._tools.get(header["name"]) or Tool(header["name"], {})
        self._separator = ""
        self.is_within_call = True
        self._emit("call", self._tool.name)
        self._emit("arguments", "{")
        return self._go_on(header)

    def _go_on(self, match: Any) -> bool:
        if match["key"] is None:
            return self._end_call(match.end())
        key = match["key"].strip()
        self._emit("arguments", f'{self._separator}"{_escaped(key)}": ')
        self._separator = ", "
        self._value = _Value(self._tool.kind_of(key))
        return self._go(self._within_value, match.end())

    def _end_call(self, at: int) -> bool:
        self._emit("arguments", "}")
        self.is_within_call = False
        return self._go(self._past_call, at)

    def _within_value(self) -> bool:
        text, tag = self._up_to(_WITHIN_VALUE)
        self._emit("arguments", self._value.add(text))
        if tag is None:
            if self._is_final:
                self._emit("arguments", self._value.cut_short())
            return False
        return self._at_closing_tag(tag) if tag["key"] is None else self._at_quoted_argument(tag)

    def _keep(self, stop: int) -> bool:
        self._emit("arguments", self._value.add(self._take(stop)))
        return True

    def _at_quoted_argument(self, opener: Any) -> bool:
        depth = 0
        for tag in _WITHIN_VALUE.finditer(self._text, self._at) if self._quotes_calls else ():
            depth += -1 if tag["key"] is None else 1
            if depth < 0:
                return self._keep(tag.start())
        if not self._is_final:
            return False
        self._quotes_calls = False  # this one is never closed, so the tags don't pair up
        return self._keep(opener.end())

    def _at_closing_tag(self, tag: Any) -> bool:
        after = _AFTER_VALUE.match(self._text, tag.end(), partial=True)
        if after is None:
            return self._keep(tag.end())
        if after.partial and not self._is_final:
            return False
        if not after.partial and after["key"] is None:
            later = _AFTER_CALL.search(self._text, after.end())
            if later is None and not self._is_final:
                return False
            if later and later[0] == END_VALUE:
                return self._keep(after.end())
        self._emit("arguments", self._value.end())
        if not after.partial:
            return self._go_on(after)
        return not (self._is_cut or after[0].strip()) and self._end_call(after.end())
