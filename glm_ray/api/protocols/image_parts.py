"""Finds the image in a part of a message's content, in the forms that the protocols, MCP and gateways give it."""

from typing import Any

IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot", "image_pil")
FILE_TYPES = ("document", "file", "input_file", "container_upload")
_HOLDER_KEYS = ("image_url", "image_pil", "image", "source", "file")  # of a string, or of an object with a source
_SOURCE_KEYS = ("url", "data", "file_data")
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
    sources = [*(holder.get(key) for holder in holders for key in _SOURCE_KEYS), *inner]
    source = next((source for source in sources if isinstance(source, str) and source), "")
    if kind in IMAGE_TYPES:
        return source
    if kind is None:  # vLLM needs no type. But with any other keys, this is a tool's own data.
        return source if source.startswith("data:image/") and part.keys() <= {*_HOLDER_KEYS, "uuid"} else None
    has_image_type = any(holder.get(key) in _IMAGE_MEDIA_TYPES for holder in holders for key in _MEDIA_TYPE_KEYS)
    return source if source and (has_image_type or source.startswith(_IMAGE_DATA_URLS)) else None
