"""The parts of a message's content, in any protocol, as the text that a template takes."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any

from pydantic import AfterValidator

from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.images.attachments import Attachment, attach
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.image_parts import FILE_TYPES, IMAGE_TYPES, embedded_image, image_source
from glm_ray.api.protocols.text_files import file_text


def _string_or_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return content


Content = Annotated[Any, AfterValidator(_string_or_parts)]
# An image is added to this list, and its mark to the text. With None, the text only says that an image was there.
Attachments = list[Attachment] | None

# By a part's type, the key that holds its text.
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
# By a part's type, what the model is told was there.
_MEDIA_NAMES = {
    **dict.fromkeys(IMAGE_TYPES, "An image"),
    **dict.fromkeys(FILE_TYPES, "A file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "A video"),
}
_HEADING_KEYS = ("title", "filename", "path", "source", "context")
_OPAQUE_KEYS = {"type", "execution", "caller", "cache_control", "prompt_cache_breakpoint", "signature", "fingerprint"}
_OPAQUE_KEYS |= {"encrypted_content", "encrypted_stdout", "encrypted_index", "image_url", "thumbnail_url"}
# Claude Code puts this line first, with a value that differs between requests and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE | re.IGNORECASE)


def string_at(part: Any, key: str) -> str:
    """The string under this key, or "". A past item is never refused, so a part may be anything."""
    value = part.get(key) if isinstance(part, dict) else None
    return value if isinstance(value, str) else ""


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def without_opaque(item: Json) -> Json:
    """Without signatures, encoded data and the like, which say nothing to a model."""
    is_encoded = "media_type" in item or "mimeType" in item or item.get("type") == "redacted_thinking"
    opaque_keys = _OPAQUE_KEYS | {"data"} if is_encoded else _OPAQUE_KEYS
    return {key: value for key, value in item.items() if value is not None and key not in opaque_keys}


def text_of(content: Any, attachments: Attachments = None, registry: ToolRegistry | None = None) -> str:
    """Parts are joined with nothing between them, as GLM's templates do."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and not any(_is_part(item, attachments) for item in content):
        return _as_json(content, attachments) if content else ""  # It is a tool's own data, and no parts.
    texts = []
    for is_reference, run in groupby(as_list(content), lambda part: string_at(part, "type") == "tool_reference"):
        if is_reference and registry:
            texts.append(registry.show(string_at(part, "tool_name") or string_at(part, "name") for part in run))
        else:
            texts += (_part_text(part, attachments) for part in run)
    return "".join(texts)


def system_text(content: Any, attachments: Attachments = None) -> str:
    return "".join(_BILLING_LINE.sub("", _part_text(part, attachments)) for part in as_list(content))


def first_unreadable_type(content: Any, attachments: Attachments) -> str | None:
    """The type of the first part of which the model would see nothing."""
    for part in as_list(content):
        kind = string_at(part, "type")
        if kind in _MEDIA_NAMES and not _is_shown_image(part, attachments) and _document_body(part, None) is None:
            return kind
    return None


def _is_shown_image(part: Any, attachments: Attachments) -> bool:
    return attachments is not None and image_source(part) is not None


def _is_part(item: Any, attachments: Attachments) -> bool:
    return isinstance(item, str) or bool(string_at(item, "type")) or _is_shown_image(item, attachments)


def _part_text(part: Any, attachments: Attachments) -> str:
    if isinstance(part, str):
        return part
    if attachments is not None and (source := image_source(part)) is not None:
        return attach(source, attachments)
    kind = string_at(part, "type")
    if not kind:
        return _as_json(part, attachments)
    if isinstance(text := part.get(_TEXT_KEYS.get(kind)), str):
        return text
    if kind not in _MEDIA_NAMES and kind != "search_result":
        return "".join([f"[{kind}]\n", *_record_lines(without_opaque(part), attachments)])
    if (body := _document_body(part, attachments)) is None:
        body = f"[{_MEDIA_NAMES[kind]} was here, which you can't perceive.]"
    headings = (string_at(part.get("file", part), key) for key in _HEADING_KEYS)
    return "".join(f"{line}\n" for line in (*filter(None, headings), body))


def _as_json(data: Any, attachments: Attachments) -> str:
    return json.dumps(data if attachments is None else _with_marks(data, attachments), ensure_ascii=False)


def _with_marks(data: Any, attachments: list[Attachment]) -> Any:
    """As text, an image's base64 would tell the model nothing, and fill its context."""
    if source := embedded_image(data):
        return attach(source, attachments, is_guess=True)
    if isinstance(data, dict):
        return {key: _with_marks(item, attachments) for key, item in data.items()}
    if isinstance(data, list):
        return [_with_marks(item, attachments) for item in data]
    return data


def _document_body(part: Json, attachments: Attachments) -> str | None:
    """None if it is no text, as a PDF is."""
    source = part.get("source")
    if part["type"] == "search_result":
        return text_of(part.get("content"), attachments)
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return string_at(source, "data") or text_of(source.get("content"), attachments)
    if data := string_at(part.get("file", part), "file_data"):
        return file_text(data)
    if part["type"] in FILE_TYPES:
        return string_at(part, "content") or string_at(part, "text") or None
    return None


def _record_lines(value: Any, attachments: Attachments, key: str = "") -> Iterator[str]:
    """What can be read of a record that GLM has no form for, with its strings as they are."""
    kind = string_at(value, "type")
    if kind in _MEDIA_NAMES or kind in _TEXT_KEYS:
        yield _part_text(value, attachments).removesuffix("\n") + "\n"
    elif attachments is not None and (source := embedded_image(value)):
        yield f"{key}: {attach(source, attachments, is_guess=True)}\n"
    elif isinstance(value, dict):
        for inner_key, item in without_opaque(value).items():
            yield from _record_lines(item, attachments, inner_key[:64])
    elif isinstance(value, list):
        for item in value:
            yield from _record_lines(item, attachments, key)
    else:
        yield f"{key}: {value if isinstance(value, str) else json.dumps(value)}\n"


def record_text(record: Any, attachments: Attachments) -> str:
    return record if isinstance(record, str) else "".join(_record_lines(record, attachments, "content"))
