"""Finds the image in a part of a message's content, in the forms that the protocols, MCP and gateways give it."""

from typing import Any

IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot", "image_pil")
FILE_TYPES = ("document", "file", "input_file", "container_upload")
_HOLDER_KEYS = ("image_url", "image_pil", "image", "source", "file")  # of a string, or of an object with a source
_DATA_KEYS = ("data", "file_data", "blob")
_MEDIA_TYPE_KEYS = ("media_type", "mime_type", "mediaType", "mimeType")
_IMAGE_DATA_URLS = ("data:image/png", "data:image/jpeg", "data:image/jpg", "data:image/webp", "data:image/gif")
_IMAGE_MEDIA_TYPES = tuple(prefix.removeprefix("data:") for prefix in _IMAGE_DATA_URLS)


def image_source(part: Any) -> str | None:
    """A URL, a data URL or plain base64. None if the part is no image, and "" if it is one that has none of these."""
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    if kind is not None and kind not in IMAGE_TYPES and kind not in FILE_TYPES:
        return None
    inner = [part.get(key) for key in _HOLDER_KEYS]
    holders = [holder for holder in (*inner, part) if isinstance(holder, dict)]
    sources = [*(holder.get(key) for holder in holders for key in ("url", *_DATA_KEYS)), *inner]
    source = next((source for source in sources if isinstance(source, str) and source), "")
    if kind in IMAGE_TYPES:
        return source
    if kind is None:  # vLLM needs no type. But with any other keys, this is a tool's own data.
        return source if source.startswith("data:image/") and part.keys() <= {*_HOLDER_KEYS, "uuid"} else None
    return source if source and (any(map(_has_image_type, holders)) or source.startswith(_IMAGE_DATA_URLS)) else None


def embedded_image(value: Any) -> str | None:
    """The data URL or base64 of a value in a tool's own data, if that value is an image."""
    if isinstance(value, str):
        return value if value.startswith(_IMAGE_DATA_URLS) else None
    if isinstance(value, dict) and _has_image_type(value):
        return next((value[key] for key in _DATA_KEYS if isinstance(value.get(key), str)), None)
    return None


def _has_image_type(holder: dict[str, Any]) -> bool:
    return any(holder.get(key) in _IMAGE_MEDIA_TYPES for key in _MEDIA_TYPE_KEYS)
