"""Splits a model's output into reasoning, text and tool calls as it comes. How it is cut never changes the result.

GLM writes a call as `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>`.

It doesn't escape string values, so a closing tag ends a value only if what comes next goes on with the call, and if it
doesn't close a call that the value quotes. Text whose meaning isn't known yet is held. A long held text is scanned
again only once it has doubled, which keeps the time linear.

A call in open reasoning is tentative. It counts only if the reasoning ends with it (with more calls, the closing tag or
the model's own stop) and the answer makes no call of its own. Otherwise the model only thought about it, and it is
reasoning.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import regex

from glm_ray.api.chat.tags import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, THINK, VALUE, Opening
from glm_ray.api.chat.tools import TOOL_NAME_PATTERN, Tool
from glm_ray.api.parsing.argument_types import EarlierArguments
from glm_ray.api.parsing.values import SHORT_CHARACTERS, ArgumentValue, json_escaped

# In a match of any pattern below, the group `key` is set if it ends with the opening of an argument.
_ARGUMENT_OPENING = rf"{KEY}(?P<key>(?:(?!</?(?:arg_|tool_call|think))(?s:.)){{0,256}}){END_KEY}\s*+{VALUE}"
_NEXT_ARGUMENT_OR_END = rf"\s*+(?:{_ARGUMENT_OPENING}|{END_CALL})"
_CALL_OPENING = rf"\n{{0,2}}{CALL}\s*+(?P<name>{TOOL_NAME_PATTERN}){_NEXT_ARGUMENT_OR_END}"

_THINKING_START = regex.compile(rf"\s*+{THINK}")
_THINKING_END = regex.compile(END_THINK)
_THINKING_END_OR_CALL = regex.compile(f"{END_THINK}|{_CALL_OPENING}")
_CALL = regex.compile(_CALL_OPENING)
_VALUE_END_OR_ARGUMENT = regex.compile(f"{END_VALUE}|{_ARGUMENT_OPENING}")
_AFTER_VALUE = regex.compile(_NEXT_ARGUMENT_OR_END)
_VALUE_END_OR_CALL_TAG = regex.compile(f"{END_VALUE}|{CALL}")
_NEWLINES = regex.compile(r"\n*")
_WHITESPACE = regex.compile(r"\s*")
_MAX_EARLIER_ARGUMENTS = 8  # A call's first arguments may choose the branch of its schema that types the later ones.

DeltaKind = Literal["reasoning", "text", "call", "arguments"]
_State = Callable[[], bool]


class Delta(NamedTuple):
    kind: DeltaKind
    text: str  # For a call it is the tool's name. The deltas of arguments after it add up to a JSON object.


def merge_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    """Joins neighbours of the same kind."""
    runs: list[tuple[DeltaKind, list[str]]] = []
    for kind, text in deltas:
        if runs and runs[-1][0] == kind:
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Delta(kind, "".join(texts)) for kind, texts in runs]


@dataclass
class _TentativeCalls:
    """Calls in open reasoning, kept both as text and as deltas for as long as more reasoning may come."""

    start: int  # of their text, in the parser's buffer
    dropped_text: list[str] = field(default_factory=list)  # that the buffer no longer has
    deltas: list[Delta] = field(default_factory=list)


class OutputParser:
    """A state machine over a buffer of text.

    Each state is a method that reads on from `_position`. It returns True to have the current state run next, and
    False when it needs more text. Without tools, a call is text like any other.
    """

    def __init__(self, opening: Opening, tools: list[Tool], is_verbatim: bool = False) -> None:
        """If the answer `is_verbatim`, newlines at its start are part of it."""
        self.reasoning_span = range(0)  # in characters of the output
        self.is_within_call = False
        self.calls_ending_reasoning: list[Delta] = []  # whether or not they will count
        self._text_ending_reasoning = ""  # of those calls, until it is known whether they count
        self._tools = {tool.name: tool for tool in tools}
        self._is_verbatim = is_verbatim
        first_states: dict[Opening, _State] = {
            "fresh": self._before_thinking,
            "thinking": self._in_reasoning,
            "answer": self._after_thinking,
            "continuing": self._in_answer,
        }
        self._state = first_states[opening]

        self._buffer = ""
        self._position = 0
        self._buffer_offset = 0  # in the output
        self._unread: list[str] = []  # text that is not in the buffer yet
        self._unread_length = 0
        self._is_final = False
        self._is_cut = False

        self._may_call_in_reasoning = bool(tools)
        self._quoted_tags_pair_up = True
        self._tentative: _TentativeCalls | None = None
        self._deltas: list[Delta] = []

    def feed(self, text: str) -> list[Delta]:
        self._unread.append(text)
        self._unread_length += len(text)
        held_length = len(self._buffer) - self._position
        if held_length > max(SHORT_CHARACTERS, self._unread_length):
            return []
        return self._run()

    def finish(self, is_cut: bool) -> list[Delta]:
        """The output `is_cut` if a limit ended it, and not the model."""
        self._is_final = True
        self._is_cut = is_cut
        return self._run()

    def _run(self) -> list[Delta]:
        self._refill_buffer()
        while self._state() or (self._is_final and self._settle_at_end()):
            pass
        deltas, self._deltas = self._deltas, []
        return merge_deltas(deltas) if len(deltas) > 1 else deltas

    def _refill_buffer(self) -> None:
        """Drops what has been read, and appends what is new."""
        if self._tentative:
            self._tentative.dropped_text.append(self._buffer[self._tentative.start : self._position])
            self._tentative.start = 0
        self._buffer = self._buffer[self._position :] + "".join(self._unread)
        self._buffer_offset += self._position
        self._position = 0
        self._unread, self._unread_length = [], 0

    def _emit(self, kind: DeltaKind, text: str) -> None:
        if self._tentative:
            self._tentative.deltas.append(Delta(kind, text))
        elif text:
            self._deltas.append(Delta(kind, text))

    def _consume(self, stop: int) -> str:
        text = self._buffer[self._position : stop]
        self._position = stop
        return text

    def _consume_until(self, pattern: Any) -> tuple[str, Any]:
        """The text before any match, even a partial one at the buffer's end, and the match if it is complete."""
        match = pattern.search(self._buffer, self._position, partial=not self._is_final)
        if match is None:
            return self._consume(len(self._buffer)), None
        return self._consume(match.start()), None if match.partial else match

    def _skip(self, pattern: Any) -> bool:
        """Returns False if the match reaches the buffer's end, and so may go on."""
        self._position = pattern.match(self._buffer, self._position).end()
        return self._position < len(self._buffer)

    def _enter(self, state: _State, position: int) -> bool:
        self._state = state
        self._position = position
        return True

    # Reasoning

    def _before_thinking(self) -> bool:
        match = _THINKING_START.match(self._buffer, self._position, partial=not self._is_final)
        if match is None:
            return self._enter(self._in_answer, self._position)
        if match.partial:
            return False
        start = self._buffer_offset + match.end()
        self.reasoning_span = range(start, start)
        return self._enter(self._in_reasoning, match.end())

    def _in_reasoning(self) -> bool:
        text, match = self._consume_until(_THINKING_END_OR_CALL if self._may_call_in_reasoning else _THINKING_END)
        self._emit("reasoning", text)
        self.reasoning_span = range(self.reasoning_span.start, self._buffer_offset + self._position)
        if match is None:
            return False
        if match[0] == END_THINK:
            return self._enter(self._after_thinking, match.end())
        self._tentative = _TentativeCalls(match.start())
        return self._begin_call(match)

    def _after_tentative_call(self) -> bool:
        if not self._skip(_WHITESPACE):
            return False
        match = _THINKING_END_OR_CALL.match(self._buffer, self._position, partial=not self._is_final)
        if match is None:  # The reasoning goes on, so the calls were a part of it.
            text = self._tentative_text(self._position)
            self._tentative = None
            self._emit("reasoning", text)
            return self._enter(self._in_reasoning, self._position)
        if match.partial:
            return False
        if match[0] != END_THINK:
            return self._begin_call(match)
        self._end_reasoning_with_calls()
        return self._enter(self._after_thinking, match.end())

    def _tentative_text(self, stop: int) -> str:
        """From the first tentative call up to this position in the buffer."""
        if self._tentative is None:
            return ""
        return "".join([*self._tentative.dropped_text, self._buffer[self._tentative.start : stop]])

    def _end_reasoning_with_calls(self) -> None:
        """The tentative calls now wait for the answer, which may still make its own."""
        if self._tentative:
            self.calls_ending_reasoning = self._tentative.deltas
            self._text_ending_reasoning = self._tentative_text(self._position)
            self._tentative = None

    def _settle_calls_ending_reasoning(self, do_count: bool) -> None:
        text, self._text_ending_reasoning = self._text_ending_reasoning, ""
        if not text:
            return
        if do_count:
            for delta in self.calls_ending_reasoning:
                self._emit(*delta)
        else:
            self._emit("reasoning", text)
            self.reasoning_span = range(self.reasoning_span.start, self.reasoning_span.stop + len(text))

    def _settle_at_end(self) -> bool:
        """Decides on the calls in reasoning. Returns True if there is text to read again."""
        if self._tentative:
            # Nobody knows what would have come after a cut. And a call that was never closed may have swallowed the
            # end of the reasoning.
            has_swallowed_end = self.is_within_call and END_THINK in self._tentative_text(self._position)
            if self._is_cut or has_swallowed_end:
                return self._read_again_as_reasoning()
        self._end_reasoning_with_calls()
        self._settle_calls_ending_reasoning(do_count=not self._is_cut)
        return False

    def _read_again_as_reasoning(self) -> bool:
        """Goes back to the first tentative call. This happens at most once, when all of the output is there."""
        output_length = self._buffer_offset + len(self._buffer)
        self._buffer = self._tentative_text(len(self._buffer))
        self._buffer_offset = output_length - len(self._buffer)
        self._tentative = None
        self.is_within_call = False
        self._may_call_in_reasoning = False
        return self._enter(self._in_reasoning, 0)

    # The answer

    def _after_thinking(self) -> bool:
        if not self._is_verbatim and not self._skip(_NEWLINES):
            return False
        return self._enter(self._in_answer, self._position)

    def _after_call(self) -> bool:
        if not self._skip(_WHITESPACE):
            return False
        return self._enter(self._in_answer, self._position)

    def _in_answer(self) -> bool:
        if not self._tools:
            self._emit("text", self._consume(len(self._buffer)))
            return False
        text, match = self._consume_until(_CALL)
        self._emit("text", text)
        if match is None:
            return False
        self._settle_calls_ending_reasoning(do_count=False)
        return self._begin_call(match)

    # A call

    def _begin_call(self, opening: Any) -> bool:
        """A name that no tool has is still a call: the client can then tell the model, which it couldn't for text."""
        self._tool = self._tools.get(opening["name"]) or Tool(opening["name"], {})
        self._separator = ""
        self._earlier_arguments: EarlierArguments = {}
        self.is_within_call = True
        self._emit("call", self._tool.name)
        self._emit("arguments", "{")
        return self._begin_argument_or_end_call(opening)

    def _begin_argument_or_end_call(self, match: Any) -> bool:
        if match["key"] is None:
            return self._end_call(match.end())
        self._key = match["key"].strip()
        self._emit("arguments", f'{self._separator}"{json_escaped(self._key)}": ')
        self._separator = ", "
        self._value = ArgumentValue(self._tool.argument_type(self._key, self._earlier_arguments))
        return self._enter(self._in_value, match.end())

    def _end_call(self, position: int) -> bool:
        self._emit("arguments", "}")
        self.is_within_call = False
        return self._enter(self._after_tentative_call if self._tentative else self._after_call, position)

    def _in_value(self) -> bool:
        text, match = self._consume_until(_VALUE_END_OR_ARGUMENT)
        self._emit("arguments", self._value.add(text))
        if match is None:
            if self._is_final:
                self._emit("arguments", self._value.flush_as_string())
            return False
        if match["key"] is None:
            return self._at_closing_tag(match)
        return self._at_quoted_argument(match)

    def _extend_value(self, stop: int) -> bool:
        """Takes the text up to there as a part of the value, tags and all."""
        self._emit("arguments", self._value.add(self._consume(stop)))
        return True

    def _at_quoted_argument(self, opening: Any) -> bool:
        """An argument opens within the value, so the value goes on to the first closing tag that has no partner."""
        if self._quoted_tags_pair_up:
            depth = 0
            for tag in _VALUE_END_OR_ARGUMENT.finditer(self._buffer, self._position):
                depth += -1 if tag["key"] is None else 1
                if depth < 0:
                    return self._extend_value(tag.start())
        if not self._is_final:
            return False
        if self._quoted_tags_pair_up and END_THINK in self._tentative_text(len(self._buffer)):
            return self._read_again_as_reasoning()
        self._quoted_tags_pair_up = False  # This one is never closed, so it is only text.
        return self._extend_value(opening.end())

    def _at_closing_tag(self, tag: Any) -> bool:
        after = _AFTER_VALUE.match(self._buffer, tag.end(), partial=True)
        if after is None:  # The call doesn't go on here, so the tag is a part of the value.
            return self._extend_value(tag.end())
        if after.partial:
            if not self._is_final:
                return False
            self._end_value()
            # If the model itself stopped right after the value, it has only left out the call's closing tag.
            if self._is_cut or after[0].strip():
                return False
            return self._end_call(after.end())
        if after["key"] is None and not self._tentative:
            # The call seems to end. But if a value is closed again before the next call, these tags were quoted.
            next_tag = _VALUE_END_OR_CALL_TAG.search(self._buffer, after.end())
            if next_tag is None and not self._is_final:
                return False
            if next_tag and next_tag[0] == END_VALUE:
                return self._extend_value(after.end())
        self._end_value()
        return self._begin_argument_or_end_call(after)

    def _end_value(self) -> None:
        self._emit("arguments", self._value.end())
        if len(self._earlier_arguments) < _MAX_EARLIER_ARGUMENTS:
            self._earlier_arguments[self._key] = self._value.possible_values()
