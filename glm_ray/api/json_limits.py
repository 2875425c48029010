"""Measures JSON against the limits without parsing it. The text need not be whole or valid.

A parser holds the GIL from the first byte to the last, so a text that would take it long must be refused beforehand.
"""

from collections.abc import Iterator
from typing import NamedTuple

from glm_ray.api.limits import MAX_BRACKETS, MAX_DIGITS, MAX_PROMPT_TOKENS, MAX_VALUES

_SLICE_BYTES = 2**18
_TO_OUTLINE = bytes.maketrans(b"123456789{E", b"000000000[e")
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)


class JsonSize(NamedTuple):
    num_values: int  # A decimal point or an exponent counts as one more, since fractions are slow to print.
    num_listed_numbers: int  # those after a comma, which may be token ids
    has_too_many_digits: bool
    has_too_many_brackets: bool  # Those within strings count too.

    def exceeded_limit(self, has_token_ids: bool = False) -> str | None:
        """What the text has too many of. Token ids have a higher limit than other values."""
        num_token_ids = self.num_listed_numbers if has_token_ids else 0
        if self.has_too_many_brackets:
            return f"more than {MAX_BRACKETS} opening brackets"
        if self.has_too_many_digits:
            return f"a number of more than {MAX_DIGITS} digits"
        if num_token_ids > MAX_PROMPT_TOKENS:
            return f"more than {MAX_PROMPT_TOKENS} token ids"
        if self.num_values - num_token_ids > MAX_VALUES:
            return f"more than {MAX_VALUES} JSON values"
        return None


def slices(text: bytes) -> Iterator[bytes]:
    """Each is short enough for one call on it not to hold up other threads."""
    return (text[start : start + _SLICE_BYTES] for start in range(0, len(text), _SLICE_BYTES))


def _outlines(text: bytes) -> Iterator[bytes]:
    """Each slice without its strings and whitespace, with 0 for every digit and [ for {."""
    is_in_string = False
    open_escape = b""  # a backslash that ended the slice before
    for part in slices(text):
        part = (open_escape + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if part.endswith(b"\\") else b""
        between_quotes = part.split(b'"')
        outside_strings = between_quotes[1::2] if is_in_string else between_quotes[::2]
        yield b"".join(outside_strings).translate(_TO_OUTLINE, delete=b" \t\r\n")
        num_quotes = len(between_quotes) - 1
        if num_quotes % 2:
            is_in_string = not is_in_string


def _has_too_many_brackets(text: bytes) -> bool:
    if len(text) <= MAX_BRACKETS:
        return False
    return sum(part.count(b"{") + part.count(b"[") for part in slices(text)) > MAX_BRACKETS


def measure(text: bytes) -> JsonSize:
    num_values = num_listed_numbers = 0
    has_too_many_digits = False
    tail = b""  # of the outline so far, since a slice may end within a number
    for outline in _outlines(text):
        with_last_byte = tail[-1:] + outline  # for the pairs of bytes that span two slices
        num_values += outline.count(b",") + outline.count(b"[") + outline.count(b".") + with_last_byte.count(b"0e")
        num_listed_numbers += with_last_byte.count(b",0")
        tail = tail[-MAX_DIGITS:] + outline
        if _TOO_MANY_DIGITS in tail:
            has_too_many_digits = True
    return JsonSize(num_values, num_listed_numbers, has_too_many_digits, _has_too_many_brackets(text))


def _is_clearly_within_limits(text: bytes) -> bool:
    """Counts within strings too, which is quicker than finding them, and is close enough for most conversations."""
    if len(text) > MAX_BRACKETS:
        return False
    outline = text.translate(_TO_OUTLINE)
    num_items = outline.count(b",") + outline.count(b"[") + 1
    max_values = 3 * num_items  # A number with a decimal point and an exponent counts as three.
    return max_values <= MAX_VALUES and _TOO_MANY_DIGITS not in outline


def exceeded_limit(text: bytes, has_token_ids: bool = False) -> str | None:
    """What the text has too many of, or None."""
    if _is_clearly_within_limits(text):
        return None
    return measure(text).exceeded_limit(has_token_ids)
