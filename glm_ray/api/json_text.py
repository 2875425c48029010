"""Reads JSON as clients really write it, and writes long JSON in calls that are too short to hold up streams."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from pydantic_core import from_json

from glm_ray.api.json_limits import slices

Json = dict[str, Any]

_ITEMS_PER_CALL = 1024
_REPLY_DEPTH = 4  # a reply, its choices, one of them, and its log-probabilities
# Matches text and valid escapes, and then perhaps half of a surrogate pair. The bound lets other threads run.
_UP_TO_A_LONE_SURROGATE = re.compile(
    rb"(?: [^\\]++ | \\[^u] | \\u(?![dD][89a-fA-F]) | \\u[dD][89abAB]..\\u[dD][c-fC-F].. ){0,4096}+"
    rb"( \\u[dD][89a-fA-F][0-9a-fA-F]{2} )?",
    re.VERBOSE,
)


def _replace_broken_characters(text: bytes) -> bytearray:
    mended = bytearray()
    for characters in codecs.iterdecode(slices(text), "utf-8", errors="replace"):
        mended += characters.encode()
    for match in _UP_TO_A_LONE_SURROGATE.finditer(mended):
        if match[1]:
            mended[match.start(1) : match.end(1)] = rb"\ufffd"
    return mended


def read_json(text: bytes) -> Any:
    """Clients cut text in the middle of a character, and resend it with every turn. What is left becomes U+FFFD.

    So no string that comes out holds a surrogate, which `splitter.TOKEN_BREAK` relies on.
    """
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(text)
    except ValueError:
        return from_json(_replace_broken_characters(text))


def _encode_in_parts(value: Any, depth: int) -> Iterator[bytes]:
    """Looks for long lists in the top `depth` levels of the value."""
    if isinstance(value, dict) and value and depth > 0:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode(key) + b":"
            yield from _encode_in_parts(item, depth - 1)
        yield b"}"
    elif isinstance(value, list) and len(value) > _ITEMS_PER_CALL:
        for start in range(0, len(value), _ITEMS_PER_CALL):
            without_brackets = msgspec.json.encode(value[start : start + _ITEMS_PER_CALL])[1:-1]
            yield (b"," if start else b"[") + without_brackets
        yield b"]"
    elif isinstance(value, list) and value and depth >= _REPLY_DEPTH - 1:  # Only the choices hold further long lists.
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _encode_in_parts(item, depth - 1)
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def write_long_json(value: Any) -> bytes:
    """Gives what msgspec would, but encodes a part at a time. Keys must be strings."""
    text = bytearray()
    for part in _encode_in_parts(value, _REPLY_DEPTH):
        text += part
    return bytes(text)
