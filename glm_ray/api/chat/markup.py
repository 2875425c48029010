"""Keeps a client's text from being read as the model's markup, by the template or by the tokenizer.

A marker is a role marker such as `<|user|>`, another special token, or a tag such as `<think>`. It is escaped by
putting `TOKEN_BREAK` into it. The tokenizer leaves that character out, so the model sees the same text in plain tokens.
"""

import re
from itertools import groupby
from typing import Any

from glm_ray.api.chat.tags import END_THINK, TAGS, THINK
from glm_ray.api.json_text import Json
from glm_ray.api.tokenization.splitter import TOKEN_BREAK
from glm_ray.api.tokenization.tokenizer import Tokenizer

_MAX_SEARCHED_CHARACTERS = 2**20  # One search for all markers in a longer text could hold up other threads.
_FIRST_WORD_END = re.compile("(?<=[A-Za-z])(?=[^A-Za-z])")
_TOOL_TAGS = [tag for tag in TAGS if tag not in (THINK, END_THINK)]


class MarkupEscaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added_tokens = tokenizer.backend.get_added_tokens_decoder().values()
        markers = {token.content for token in added_tokens if token.special or token.content.startswith("<|")} | {*TAGS}
        # A marker is broken where its first word ends, as ordinary text would be split. GLM-4.5's `/nothink` has no
        # such place and stays a token, which is right: it is meant to be typed.
        self._escaped = {
            marker: _FIRST_WORD_END.sub(TOKEN_BREAK, marker, 1) for marker in markers if _FIRST_WORD_END.search(marker)
        }
        # A search for markers that share their first character is several times quicker than one for all markers.
        self._patterns_by_first_character = [
            (first, re.compile("|".join(map(re.escape, group))))
            for first, group in groupby(sorted(self._escaped), lambda marker: marker[0])
        ]

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with the markers in all of its strings escaped."""
        if isinstance(value, str):
            if len(value) > _MAX_SEARCHED_CHARACTERS:
                return self._escape_marker_by_marker(value)
            for first, pattern in self._patterns_by_first_character:
                if first in value:
                    value = pattern.sub(self._escape_match, value)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return value

    def escape_message(self, message: Json, is_continued: bool) -> Json:
        """Tags stay tags around reasoning that opens an answer, and in the answer that the model is to go on with."""
        escaped = self.escape(message)
        if message["role"] != "assistant":
            return escaped
        content = escaped["content"]
        opens_with_think = message["content"].lstrip().startswith(THINK)
        has_inline_reasoning = opens_with_think and END_THINK in message["content"]
        if not message.get("reasoning_content") and (is_continued or has_inline_reasoning):
            if opens_with_think:
                content = content.replace(self._escaped[THINK], THINK, 1)
            content = content.replace(self._escaped[END_THINK], END_THINK, 1)
        if is_continued:
            for tag in _TOOL_TAGS:
                content = content.replace(self._escaped[tag], tag)
        if END_THINK in content:  # Templates look for reasoning in the content only if this key is absent.
            escaped.pop("reasoning_content", None)
        return escaped | {"content": content}

    def _escape_marker_by_marker(self, text: str) -> str:
        for marker, escaped in self._escaped.items():
            text = text.replace(marker, escaped)
        return text

    def _escape_match(self, match: re.Match[str]) -> str:
        return self._escaped[match[0]]
