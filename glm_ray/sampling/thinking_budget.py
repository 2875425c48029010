"""Closes a sequence's reasoning when its budget has run out, by forcing the tokens of the closing tag.

What is forced depends on the output alone. That is read as text, as the ingress's parser reads it, so the tags need
not be single tokens.
"""

import re
from codecs import utf_8_decode

from llguidance import LLTokenizer

from glm_ray.ipc.requests import ThinkingBudget

_MAX_OPENING_TOKENS = 16  # blanks and the opening tag
_MAX_TOKENS_FOR_A_CHARACTER = 8  # past the budget. A model may write bytes that never make one


def _ends_within_character(text: bytes) -> bool:
    tail = text[-3:]
    return utf_8_decode(tail, "ignore", False)[1] < len(tail)


class Thinking:
    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer, first_position: int) -> None:
        self.is_over = False  # it has ended, or will never begin
        self.earliest_position = first_position + budget.tokens  # of a forced token
        self._budget, self._tokenizer, self._first = budget, tokenizer, first_position
        self._text, self._position = b"", first_position
        self._think, self._end_think = (tag.encode() for tag in budget.think_tags)
        self._call, key, self._end_call = (tag.encode() for tag in budget.call_tags)
        # After its name a call goes on with one of two tags, or with as much of one as has been written.
        begun = [re.escape(tag[:stop]) + rb"\Z" for tag in (key, self._end_call) for stop in range(len(tag))]
        going_on = b"|".join([re.escape(key), re.escape(self._end_call), *begun])
        header = re.escape(self._call) + rb"\s*+[^\s<>]{0,256}+\s*+(?=" + going_on + b")"
        self._call_edges = re.compile(header + b"|" + re.escape(self._end_call))

    def forced(self, tokens: list[int], drafts: list[int]) -> list[int | None]:
        """The token that must come after these, if any, and after each draft, were it accepted."""
        if self.is_over or len(tokens) + len(drafts) < self.earliest_position:
            return [None] * (1 + len(drafts))
        self._text += self._tokenizer.decode_bytes(tokens[self._position :])
        self._position, output = len(tokens), tokens[self._first :]
        never_begins = len(output) >= _MAX_OPENING_TOKENS and self._opening_tokens(output) is None
        self.is_over = never_begins or self._end_think in self._text
        guesses = (drafts[:depth] for depth in range(1 + len(drafts)))
        return [self._next(output + guess, self._text + self._tokenizer.decode_bytes(guess)) for guess in guesses]

    def _opening_tokens(self, output: list[int]) -> int | None:
        """How many come before the reasoning. None if it has not begun."""
        if self._budget.has_begun:
            return 0
        for count in range(1, 1 + min(len(output), _MAX_OPENING_TOKENS)):
            if self._tokenizer.decode_bytes(output[:count]).lstrip().startswith(self._think):
                return count
        return None

    def _next(self, output: list[int], text: bytes) -> int | None:
        if self._end_think in text or (opening_tokens := self._opening_tokens(output)) is None:
            return None
        excess = len(output) - opening_tokens - self._budget.tokens
        if excess < 0 or (excess < _MAX_TOKENS_FOR_A_CHARACTER and _ends_within_character(text)):
            return None
        if self._budget.may_call and self._may_end_with_call(text):
            return None
        closing = self._budget.closing_token_ids
        written = max((count for count in range(1, len(closing)) if output[-count:] == closing[:count]), default=0)
        return closing[written]

    def _may_end_with_call(self, reasoning: bytes) -> bool:
        """A tag within a call would spoil it. One right after it would make a call that was only thought about."""
        depth, end = 0, None
        for edge in self._call_edges.finditer(reasoning):
            if edge[0] != self._end_call:
                depth += 1
            elif depth:
                depth, end = depth - 1, edge.end()
        return depth > 0 or (end is not None and self._call.startswith(reasoning[end:].lstrip()))
