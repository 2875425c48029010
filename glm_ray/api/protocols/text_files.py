"""The text of a file that a client has attached, in base64 or as a data URL."""

import base64
import json
import re

_DATA_URL = re.compile(r"data:(?P<type>[^;,]{0,256})(?P<parameters>[^,]{0,256});base64,", re.IGNORECASE)
_BINARY_TYPES = ("image/", "audio/", "video/", "application/pdf")
# Only these of Python's codecs are used, since some others take quadratic time, and some make surrogates.
_CHARSET = re.compile(r"charset=(utf-16\w*|iso-8859-\d+|windows-125\d|gbk|gb2312|gb18030|big5|shift_jis)")


def file_text(file_data: str) -> str | None:
    """None if it is no text. Only a file whose type says that it is text may have bytes that make no character."""
    header = _DATA_URL.match(file_data)
    if header:
        media_type, parameters, payload = (
            header["type"].lower(),
            header["parameters"].lower(),
            file_data[header.end() :],
        )
    else:
        media_type, parameters, payload = "", "", file_data
    if media_type.startswith(_BINARY_TYPES):
        return None
    charset = _CHARSET.search(parameters)
    try:
        data = base64.b64decode(payload)
        encoding = charset[1] if charset else json.detect_encoding(data)
        text = data.decode(encoding, "replace" if media_type.startswith("text/") else "strict")
    except (ValueError, LookupError):
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
