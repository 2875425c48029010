"""The images that a conversation names. Each stands in its message's text as a mark.

A mark goes wherever its text goes, so it still names its image after the history and the template have merged,
reordered or dropped messages. Like `splitter.TOKEN_BREAK`, it has halves of surrogate pairs, which no request holds.
"""

import re
from dataclasses import dataclass
from typing import Literal

_OPENING, _CLOSING = "\udffc", "\udffd"
_MARK = re.compile(f"{_OPENING}([0-9]+){_CLOSING}")

# The turn that is to be answered is either a user's message, or tools' results. All else is past.
Place = Literal["past", "question", "result"]


@dataclass
class Attachment:
    source: str  # a URL, a data URL or plain base64. Empty if its part has none of these
    is_guess: bool  # It was found in a tool's own data, and no part says that it is an image.
    place: Place = "past"


def attach(source: str, attachments: list[Attachment], is_guess: bool = False) -> str:
    """Returns the new attachment's mark."""
    attachments.append(Attachment(source, is_guess))
    return f"{_OPENING}{len(attachments) - 1}{_CLOSING}"


def has_marks(text: str) -> bool:
    return _OPENING in text


def marks_in(text: str) -> list[int]:
    """The index of each one's attachment."""
    return list(map(int, _MARK.findall(text)))


def texts_around_marks(text: str) -> list[str]:
    """One more than there are marks. What is left of a mark that a template has cut in two is dropped."""
    return [part.replace(_OPENING, "").replace(_CLOSING, "") for part in _MARK.split(text)[::2]]
