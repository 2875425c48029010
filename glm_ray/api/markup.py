"""Keeps a client's text from being read as the model's markup."""

import re
from typing import Any

from glm_ray.api.seams import CUT
from glm_ray.api.tokenizer import Tokenizer

_FIRST_WORD_END = re.compile("(?<=[A-Za-z])(?=[^A-Za-z])")


class Markup:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.backend.get_added_tokens_decoder()
        # A marker is cut where its first word ends, as ordinary text would be. GLM-4.5's `/nothink` has no such place
        # and stays a token: it is meant to be typed.
        cut = {(text := added[each].content): _FIRST_WORD_END.sub(CUT, text, 1) for each in tokenizer.special_ids}
        self._cut_markers = {marker: text for marker, text in cut.items() if text != marker}
        self._markers = re.compile("|".join(map(re.escape, self._cut_markers)) or CUT)

    def disarm(self, value: Any) -> Any:
        """A copy of a JSON value in whose strings the model's control tokens will be encoded as plain text."""
        if isinstance(value, str):
            return self._markers.sub(lambda found: self._cut_markers[found[0]], value)
        if isinstance(value, dict):
            return {self.disarm(key): self.disarm(each) for key, each in value.items()}
        return list(map(self.disarm, value)) if isinstance(value, list) else value
