"""The text of a file that a client has attached, in base64 or as a data URL."""

import base64
import json
import re

_DATA_URL = re.compile(r"data:(?P<type>[^;,]{0,256})(?P<parameters>[^,]{0,256});base64,", re.IGNORECASE)
_NO_TEXT = ("image/", "audio/", "video/", "application/pdf")
# Not any codec that Python has: some take quadratic time, and some make surrogates.
_CHARSET = re.compile(r"charset=(utf-16\w*|iso-8859-\d+|windows-125\d|gbk|gb2312|gb18030|big5|shift_jis)")


def file_text(file_data: str) -> str | None:
    """None if it is no text. Only a file whose type says that it is text may have bytes that make no character."""
    header = _DATA_URL.match(file_data)
    media_type = header["type"].lower() if header else ""
    if media_type.startswith(_NO_TEXT):
        return None
    charset = _CHARSET.search(header["parameters"].lower()) if header else None
    try:
        data = base64.b64decode(file_data[header.end() if header else 0 :])
        encoding = charset[1] if charset else json.detect_encoding(data)
        text = data.decode(encoding, "replace" if media_type.startswith("text/") else "strict")
    except (ValueError, LookupError):
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
