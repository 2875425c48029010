"""Reads JSON as clients really write it."""

import codecs
import re
from typing import Any

from pydantic_core import from_json

_SLICE_BYTES = 2**20
# Text and sound escapes, few enough for other threads to get their turn, and then perhaps half of a surrogate pair.
_UP_TO_A_LONE_SURROGATE = re.compile(
    rb"(?: [^\\]++ | \\[^u] | \\u(?![dD][89a-fA-F]) | \\u[dD][89abAB]..\\u[dD][c-fC-F].. ){0,4096}+"
    rb"( \\u[dD][89a-fA-F][0-9a-fA-F]{2} )?",
    re.VERBOSE,
)


def _mended(text: bytes) -> bytearray:
    slices = (text[start : start + _SLICE_BYTES] for start in range(0, len(text), _SLICE_BYTES))
    mended = bytearray()
    for characters in codecs.iterdecode(slices, "utf-8", errors="replace"):
        mended += characters.encode()
    for found in _UP_TO_A_LONE_SURROGATE.finditer(mended):
        if found[1]:
            mended[found.start(1) : found.end(1)] = rb"\ufffd"
    return mended


def read_json(text: bytes) -> Any:
    """Clients cut text in the middle of a character, and resend it with every turn. What is left becomes U+FFFD.

    So no string that comes out holds a surrogate, which `seams.CUT` relies on.
    """
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(text)
    except ValueError:
        return from_json(_mended(text))
