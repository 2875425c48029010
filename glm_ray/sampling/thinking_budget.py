"""Closes a sequence's reasoning when its budget has run out, by forcing the tokens of the closing tag.

What is forced depends on the output alone. That is read as text, as the ingress's parser reads it, so the tags need
not be single tokens.
"""

import re
from codecs import utf_8_decode
from collections.abc import Sequence

from llguidance import LLTokenizer

from glm_ray.ipc.requests import ThinkingBudget

_MAX_OPENING_TOKENS = 16  # blanks and the opening tag
_MAX_TOKENS_FOR_A_CHARACTER = 8  # allowed past the budget, since a model may write bytes that never make a character


def _ends_within_character(text: bytes) -> bool:
    tail = text[-3:]
    return utf_8_decode(tail, "ignore", False)[1] < len(tail)


class Thinking:
    """One sequence's reasoning, whose output begins at `first_position`."""

    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer, first_position: int) -> None:
        self.is_over = False  # it has ended, or will never begin
        self.earliest_position = first_position + budget.tokens  # of a forced token
        self._budget, self._tokenizer, self._first_position = budget, tokenizer, first_position
        self._text, self._decoded_until = b"", first_position
        self._think, self._end_think = (tag.encode() for tag in budget.think_tags)
        self._call, argument, self._end_call = (tag.encode() for tag in budget.call_tags)
        # A call's opening tag counts only if a name comes next, and then one of two tags, or the start of one of them.
        next_tags = (argument, self._end_call)
        unfinished_tags = [re.escape(tag[:stop]) + rb"\Z" for tag in next_tags for stop in range(len(tag))]
        after_name = b"|".join([*map(re.escape, next_tags), *unfinished_tags])
        call_start = re.escape(self._call) + rb"\s*+[^\s<>]{0,256}+\s*+(?=" + after_name + b")"
        self._call_edges = re.compile(call_start + b"|" + re.escape(self._end_call))

    def forced(self, tokens: Sequence[int], drafts: list[int]) -> list[int | None]:
        """The token that must come after these, if any, and after each draft, were it accepted."""
        if self.is_over or len(tokens) + len(drafts) < self.earliest_position:
            return [None] * (1 + len(drafts))
        self._text += self._tokenizer.decode_bytes(list(tokens[self._decoded_until :]))
        self._decoded_until, output = len(tokens), list(tokens[self._first_position :])
        never_begins = len(output) >= _MAX_OPENING_TOKENS and self._opening_tokens(output) is None
        self.is_over = never_begins or self._end_think in self._text
        forced = []
        for depth in range(1 + len(drafts)):
            accepted = drafts[:depth]
            forced.append(self._forced_after(output + accepted, self._text + self._tokenizer.decode_bytes(accepted)))
        return forced

    def _opening_tokens(self, output: list[int]) -> int | None:
        """How many come before the reasoning. None if it has not begun."""
        if self._budget.has_begun:
            return 0
        for count in range(1, 1 + min(len(output), _MAX_OPENING_TOKENS)):
            if self._tokenizer.decode_bytes(output[:count]).lstrip().startswith(self._think):
                return count
        return None

    def _forced_after(self, output: list[int], text: bytes) -> int | None:
        if self._end_think in text or (opening_tokens := self._opening_tokens(output)) is None:
            return None
        excess = len(output) - opening_tokens - self._budget.tokens
        if excess < 0 or (excess < _MAX_TOKENS_FOR_A_CHARACTER and _ends_within_character(text)):
            return None
        if self._budget.may_call and self._may_end_with_call(text):
            return None
        # The closing tag may be several tokens, of which some are written already.
        closing = self._budget.closing_token_ids
        written = max((count for count in range(1, len(closing)) if output[-count:] == closing[:count]), default=0)
        return closing[written]

    def _may_end_with_call(self, reasoning: bytes) -> bool:
        """Whether the reasoning is within a tool call, or right after one.

        A closing tag within a call would spoil it, and one right after would make a call that was only thought about.
        """
        depth, end = 0, None
        for edge in self._call_edges.finditer(reasoning):
            if edge[0] != self._end_call:
                depth += 1
            elif depth:
                depth, end = depth - 1, edge.end()
        return depth > 0 or (end is not None and self._call.startswith(reasoning[end:].lstrip()))
