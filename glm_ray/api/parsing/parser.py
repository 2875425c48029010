"""Splits a model's output into reasoning, text and tool calls as it comes. How it is cut never changes the result.

GLM doesn't escape string arguments, so a closing tag ends a value only if what follows goes on with the call, and if
it doesn't close a call that the value quotes. Text that can't be told yet is held. Held text is looked at again only
once it has doubled, which keeps the time linear.

A call in open reasoning counts only if the reasoning ends with it (with more calls, the closing tag or the model's own
stop) and the answer makes no call of its own. Otherwise the model only thought about it, and it is reasoning.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import regex

from glm_ray.api.chat.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, THINK, VALUE, Opening
from glm_ray.api.chat.tools import TOOL_NAME_PATTERN, Tool
from glm_ray.api.parsing.argument_types import EarlierArguments
from glm_ray.api.parsing.values import ArgumentValue, escaped

_ARGUMENT = rf"{KEY}(?P<key>(?:(?!</?(?:arg_|tool_call|think))(?s:.)){{0,256}}){END_KEY}\s*+{VALUE}"
_GOING_ON = rf"\s*+(?:{_ARGUMENT}|{END_CALL})"
_HEADER = rf"{CALL}\s*+(?P<name>{TOOL_NAME_PATTERN}){_GOING_ON}"

_OPENS_THINKING = regex.compile(rf"\s*+{THINK}")
_ENDS_THINKING = regex.compile(END_THINK)
_ENDS_THINKING_OR_CALLS = regex.compile(rf"{END_THINK}|\n{{0,2}}{_HEADER}")
_CALLS = regex.compile(rf"\n{{0,2}}{_HEADER}")
_WITHIN_VALUE = regex.compile(f"{END_VALUE}|{_ARGUMENT}")
_AFTER_VALUE = regex.compile(_GOING_ON)
_AFTER_CALL = regex.compile(f"{END_VALUE}|{CALL}")
_NEWLINES, _SPACES = regex.compile(r"\n*"), regex.compile(r"\s*")
_SHORT = 256  # characters that are cheap to look at again and again
_MAX_EARLIER = 8  # of a call's first arguments, which may say what types the later ones have

Kind = Literal["reasoning", "text", "call", "arguments"]


class Delta(NamedTuple):
    kind: Kind
    text: str  # for a call, its tool's name. The arguments after it add up to a JSON object


@dataclass
class _TentativeCalls:
    """Calls in open reasoning, for as long as more reasoning may follow."""

    start: int  # of their text, in `OutputParser._text`
    earlier_text: list[str] = field(default_factory=list)  # that is no longer there
    deltas: list[Delta] = field(default_factory=list)


class OutputParser:
    """Each state reads on from `_at`, and returns False when it needs more text. Without tools, calls are text."""

    def __init__(self, opening: Opening, tools: list[Tool], is_verbatim: bool = False) -> None:
        """`is_verbatim`: newlines that open the answer are part of it."""
        self._is_verbatim = is_verbatim
        self.reasoning_span = range(0)  # in characters of the output
        self.is_within_call = False
        self.closing_calls: list[Delta] = []  # that the reasoning ended with, whether or not they count
        self._closing_text = ""  # theirs, until that is known
        self._tools = {tool.name: tool for tool in tools}
        states = {"fresh": self._fresh, "thinking": self._reasoning, "answer": self._past_thinking}
        self._state: Callable[[], bool] = states.get(opening, self._content)
        self._text, self._at, self._dropped = "", 0, 0
        self._unread: list[str] = []
        self._unread_length = 0
        self._is_final = self._is_cut = False
        self._quotes_calls, self._may_call_in_reasoning = True, bool(tools)
        self._tentative: _TentativeCalls | None = None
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
        if self._tentative:
            self._tentative.earlier_text.append(self._text[self._tentative.start : self._at])
            self._tentative.start = 0
        self._text, self._dropped = self._text[self._at :] + "".join(self._unread), self._dropped + self._at
        self._at, self._unread, self._unread_length = 0, [], 0
        while self._state() or (self._is_final and self._settle_at_end()):
            pass
        deltas, self._deltas = self._deltas, []
        return [Delta(kind, "".join(parts)) for kind, parts in deltas]

    def _emit(self, kind: Kind, text: str) -> None:
        if self._tentative:
            self._tentative.deltas.append(Delta(kind, text))
        elif text and self._deltas and self._deltas[-1][0] == kind:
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
        self.reasoning_span = range(self._dropped + match.end(), self._dropped + match.end())
        return self._go(self._reasoning, match.end())

    def _reasoning(self) -> bool:
        text, match = self._up_to(_ENDS_THINKING_OR_CALLS if self._may_call_in_reasoning else _ENDS_THINKING)
        self._emit("reasoning", text)
        self.reasoning_span = range(self.reasoning_span.start, self._dropped + self._at)
        if match is None:
            return False
        if match[0] == END_THINK:
            return self._go(self._past_thinking, match.end())
        self._tentative = _TentativeCalls(match.start())
        return self._begin_call(match)

    def _past_tentative_call(self) -> bool:
        self._at = _SPACES.match(self._text, self._at).end()
        if self._at == len(self._text):
            return False
        match = _ENDS_THINKING_OR_CALLS.match(self._text, self._at, partial=not self._is_final)
        if match is None:
            self._emit_as_reasoning()
            return self._go(self._reasoning, self._at)
        if match.partial:
            return False
        if match[0] != END_THINK:
            return self._begin_call(match)
        self._hold_calls()
        return self._go(self._past_thinking, match.end())

    def _tentative_text(self, stop: int) -> str:
        return (
            "".join([*self._tentative.earlier_text, self._text[self._tentative.start : stop]])
            if self._tentative
            else ""
        )

    def _emit_as_reasoning(self) -> None:
        text, self._tentative = self._tentative_text(self._at), None
        self._emit("reasoning", text)

    def _hold_calls(self) -> None:
        if self._tentative:
            self.closing_calls, self._closing_text = self._tentative.deltas, self._tentative_text(self._at)
            self._tentative = None

    def _settle_closing_calls(self, do_count: bool) -> None:
        text, self._closing_text = self._closing_text, ""
        if text and do_count:
            for delta in self.closing_calls:
                self._emit(*delta)
        elif text:
            self._emit("reasoning", text)
            self.reasoning_span = range(self.reasoning_span.start, self.reasoning_span.stop + len(text))

    def _settle_at_end(self) -> bool:
        """Nobody knows what would have followed a cut. A call that was never closed may have run over the tag."""
        if self._tentative and (self._is_cut or (self.is_within_call and END_THINK in self._tentative_text(self._at))):
            return self._read_again_as_reasoning()
        self._hold_calls()
        self._settle_closing_calls(do_count=not self._is_cut)
        return False

    def _read_again_as_reasoning(self) -> bool:
        """At most once, and only when all of the output is there."""
        text = self._tentative_text(len(self._text))
        self._text, self._dropped = text, self._dropped + len(self._text) - len(text)
        self._tentative, self.is_within_call, self._may_call_in_reasoning = None, False, False
        return self._go(self._reasoning, 0)

    def _past_thinking(self) -> bool:
        return self._go(self._content, self._at) if self._is_verbatim else self._skip(_NEWLINES)

    def _past_call(self) -> bool:
        return self._skip(_SPACES)

    def _skip(self, pattern: Any) -> bool:
        self._at = pattern.match(self._text, self._at).end()
        return self._at < len(self._text) and self._go(self._content, self._at)

    def _content(self) -> bool:
        text, match = self._up_to(_CALLS) if self._tools else (self._take(len(self._text)), None)
        self._emit("text", text)
        if match is None:
            return False
        self._settle_closing_calls(do_count=False)
        return self._begin_call(match)

    def _begin_call(self, header: Any) -> bool:
        """A name that no tool has is still a call: the client can tell the model, which it couldn't for text."""
        self._tool = self._tools.get(header["name"]) or Tool(header["name"], {})
        self._separator = ""
        self._earlier: EarlierArguments = {}
        self.is_within_call = True
        self._emit("call", self._tool.name)
        self._emit("arguments", "{")
        return self._go_on(header)

    def _go_on(self, match: Any) -> bool:
        if match["key"] is None:
            return self._end_call(match.end())
        self._key = key = match["key"].strip()
        self._emit("arguments", f'{self._separator}"{escaped(key)}": ')
        self._separator = ", "
        self._value = ArgumentValue(self._tool.argument_type(key, self._earlier))
        return self._go(self._within_value, match.end())

    def _end_call(self, at: int) -> bool:
        self._emit("arguments", "}")
        self.is_within_call = False
        return self._go(self._past_tentative_call if self._tentative else self._past_call, at)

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
        if self._quotes_calls and END_THINK in self._tentative_text(len(self._text)):
            return self._read_again_as_reasoning()
        self._quotes_calls = False  # this one is never closed, so the tags don't pair up
        return self._keep(opener.end())

    def _at_closing_tag(self, tag: Any) -> bool:
        after = _AFTER_VALUE.match(self._text, tag.end(), partial=True)
        if after is None:
            return self._keep(tag.end())
        if after.partial and not self._is_final:
            return False
        if not after.partial and after["key"] is None and not self._tentative:
            later = _AFTER_CALL.search(self._text, after.end())
            if later is None and not self._is_final:
                return False
            if later and later[0] == END_VALUE:
                return self._keep(after.end())
        self._emit("arguments", self._value.end())
        if len(self._earlier) < _MAX_EARLIER:
            self._earlier[self._key] = self._value.readings()
        if not after.partial:
            return self._go_on(after)
        return not (self._is_cut or after[0].strip()) and self._end_call(after.end())
