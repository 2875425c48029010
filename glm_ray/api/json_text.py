"""Reads JSON as clients really write it, and reads and writes it in calls that are too short to hold up streams."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from pydantic_core import from_json

from glm_ray.api.limits import MAX_BRACKETS, MAX_DIGITS, MAX_PROMPT_TOKENS, MAX_VALUES

_SLICE_BYTES = 2**18
_SLICE_ITEMS = 1024
_REPLY_DEPTH = 4  # a reply, its choices, one of them, and its log-probabilities
_ALIKE = bytes.maketrans(b"123456789{E", b"000000000[e")
# Text and sound escapes, few enough for other threads to get their turn, and then perhaps half of a surrogate pair.
_UP_TO_A_LONE_SURROGATE = re.compile(
    rb"(?: [^\\]++ | \\[^u] | \\u(?![dD][89a-fA-F]) | \\u[dD][89abAB]..\\u[dD][c-fC-F].. ){0,4096}+"
    rb"( \\u[dD][89a-fA-F][0-9a-fA-F]{2} )?",
    re.VERBOSE,
)


def _slices(text: bytes) -> Iterator[bytes]:
    return (text[start : start + _SLICE_BYTES] for start in range(0, len(text), _SLICE_BYTES))


def _outlines(text: bytes) -> Iterator[bytes]:
    """The text without strings and spaces, with 0 for every digit and [ for {."""
    is_in_string, open_escape = False, b""
    for part in _slices(text):
        part = (open_escape + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if part.endswith(b"\\") else b""
        between_quotes = part.split(b'"')
        yield b"".join(between_quotes[is_in_string::2]).translate(_ALIKE, delete=b" \t\r\n")
        is_in_string ^= len(between_quotes) % 2 == 0


def _values_in(outline: bytes) -> int:
    """A decimal point or an exponent counts as one, since fractions are slow to print."""
    return sum(map(outline.count, b",[.")) + outline.count(b"0e")


def count_values(text: bytes) -> int:
    return sum(map(_values_in, _outlines(text)))


def _is_plainly_within_limits(text: bytes) -> bool:
    """Counts within strings too, which is quicker than finding them, and enough for a conversation."""
    if len(text) > MAX_BRACKETS:
        return False
    alike = text.translate(_ALIKE)
    values = alike.count(b",") + alike.count(b"[") + 1  # each counts up to thrice, with a fraction and an exponent
    return 3 * values <= MAX_VALUES and b"0" * (MAX_DIGITS + 1) not in alike


def excess(text: bytes, has_token_ids: bool = False) -> str | None:
    """What the text has too many of. It is found without parsing, and the text need not be whole or valid."""
    if _is_plainly_within_limits(text):
        return None
    if sum(part.count(b"{") + part.count(b"[") for part in _slices(text)) > MAX_BRACKETS:
        return f"more than {MAX_BRACKETS} opening brackets"
    values = listed_numbers = 0
    end = b""  # of the outline so far, since a slice may end within a number
    for outline in _outlines(text):
        joined = end[-1:] + outline
        values += _values_in(joined) - _values_in(end[-1:])
        listed_numbers += joined.count(b",0") if has_token_ids else 0
        if b"0" * (MAX_DIGITS + 1) in (end := end[-MAX_DIGITS:] + outline):
            return f"a number of more than {MAX_DIGITS} digits"
    if listed_numbers > MAX_PROMPT_TOKENS:
        return f"more than {MAX_PROMPT_TOKENS} token ids"
    if values - listed_numbers > MAX_VALUES:
        return f"more than {MAX_VALUES} JSON values"
    return None


def _mended(text: bytes) -> bytearray:
    mended = bytearray()
    for characters in codecs.iterdecode(_slices(text), "utf-8", errors="replace"):
        mended += characters.encode()
    for found in _UP_TO_A_LONE_SURROGATE.finditer(mended):
        if found[1]:
            mended[found.start(1) : found.end(1)] = rb"\ufffd"
    return mended


def read_json(text: bytes) -> Any:
    """Clients cut text in the middle of a character, and resend it with every turn. What is left becomes U+FFFD.

    So no string that comes out holds a surrogate, which `splitter.TOKEN_BREAK` relies on.
    """
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(text)
    except ValueError:
        return from_json(_mended(text))


def as_object(arguments: Any) -> dict[str, Any]:
    """Clients send a JSON string, and templates take an object. One that max_tokens cut off comes back too.

    Whatever else a past call holds is kept as text.
    """
    value = arguments
    if isinstance(arguments, str) and not excess(text := arguments.strip().encode() or b"{}"):
        try:
            value = read_json(text)
        except ValueError as error:
            with suppress(ValueError):
                if str(error).startswith("EOF"):
                    value = from_json(arguments, allow_partial="trailing-strings")
    if value is None or isinstance(value, dict):
        return value or {}
    return {"arguments": arguments}


def _written(value: Any, depth: int) -> Iterator[bytes]:
    if depth and value and isinstance(value, dict):
        for index, (key, each) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode(key) + b":"
            yield from _written(each, depth - 1)
        yield b"}"
    elif isinstance(value, list) and len(value) > _SLICE_ITEMS:
        for start in range(0, len(value), _SLICE_ITEMS):
            yield (b"," if start else b"[") + msgspec.json.encode(value[start : start + _SLICE_ITEMS])[1:-1]
        yield b"]"
    elif depth > 2 and value and isinstance(value, list):
        for index, each in enumerate(value):
            yield b"," if index else b"["
            yield from _written(each, depth - 1)
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def write_long_json(value: Any) -> bytes:
    """As msgspec would, but a part at a time. Keys must be strings."""
    text = bytearray()
    for part in _written(value, _REPLY_DEPTH):
        text += part
    return bytes(text)
