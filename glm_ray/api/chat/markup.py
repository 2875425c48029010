"""Keeps a client's text from being read as the model's markup, by the template or by the tokenizer."""

import re
from itertools import groupby
from typing import Any

from glm_ray.api.chat.tags import END_THINK, TAGS, THINK
from glm_ray.api.chat.tools import Json
from glm_ray.api.tokenization.splitter import TOKEN_BREAK
from glm_ray.api.tokenization.tokenizer import Tokenizer

_LONG_CHARACTERS = 2**20  # one search for all markers in a longer text could hold up other threads
_FIRST_WORD_END = re.compile("(?<=[A-Za-z])(?=[^A-Za-z])")


class MarkupEscaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.backend.get_added_tokens_decoder().values()
        markers = {token.content for token in added if token.special or token.content.startswith("<|")} | {*TAGS}
        # A marker is cut where its first word ends, as ordinary text would be. GLM-4.5's `/nothink` has no such place
        # and stays a token: it is meant to be typed.
        self._cut = {
            marker: cut for marker in markers if (cut := _FIRST_WORD_END.sub(TOKEN_BREAK, marker, 1)) != marker
        }
        # A search for one first character is several times quicker than a search for any of two.
        alike = groupby(sorted(self._cut), lambda marker: marker[0])
        self._patterns = [(first, re.compile("|".join(map(re.escape, own)))) for first, own in alike]

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value in whose strings the model's markers and tags will be encoded as plain text."""
        if isinstance(value, str) and len(value) > _LONG_CHARACTERS:
            for marker, cut in self._cut.items():
                value = value.replace(marker, cut)
            return value
        if isinstance(value, str):
            for first, pattern in self._patterns:
                if first in value:
                    value = pattern.sub(self._cut_found, value)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def escape_message(self, message: Json, is_continued: bool) -> Json:
        """Tags stay tags around reasoning that opens an answer, and in the answer that the model is to go on with."""
        safe = self.escape(message)
        if message["role"] != "assistant":
            return safe
        content, kept = safe["content"], []
        opens = message["content"].lstrip().startswith(THINK)
        if not message.get("reasoning_content") and (is_continued or (opens and END_THINK in message["content"])):
            kept = [(THINK, int(opens)), (END_THINK, 1)]
        if is_continued:
            kept += [(tag, -1) for tag in TAGS if tag not in (THINK, END_THINK)]
        for tag, count in kept:
            content = content.replace(self._cut[tag], tag, count)
        if END_THINK in content:  # templates look for reasoning in the content only if there is no such key
            safe.pop("reasoning_content", None)
        return safe | {"content": content}

    def _cut_found(self, found: re.Match[str]) -> str:
        return self._cut[found[0]]
