"""The parts of a message's content, as the text that a template takes."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import from_json

from glm_ray.api.tools import Json

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "image_url", "input_image", "document", "file", "input_file")


def part_text(part: Any) -> str:
    kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
    if isinstance(part, dict) and isinstance(text := part.get(_TEXT_KEYS.get(kind)), str):
        return text
    raise ValueError(
        f'this server takes text only, in parts like {{"type": "text", "text": "..."}}, not this {kind[:64]}'
    )


def _join_parts(content: Any) -> Any:
    """With nothing between them, as GLM's templates do."""
    return "".join(map(part_text, content)) if isinstance(content, list) else content


def document_text(part: Any) -> str | None:
    """Of an Anthropic document or search result, with its title and the like. None if it is no text, as a PDF is."""
    if not isinstance(part, dict) or part.get("type") not in ("document", "search_result"):
        return None
    source = part.get("source")
    body = source.get("data" if source.get("type") == "text" else "content") if isinstance(source, dict) else None
    body = result_text(part.get("content") if part["type"] == "search_result" else body)
    if not isinstance(body, str):
        return None
    return "".join(
        f"{line}\n" for line in (part.get("title"), source, part.get("context"), body) if isinstance(line, str)
    )


def result_text(content: Any) -> Any:
    """What a tool returns stays in an agent's history, so refusing its images would refuse every later turn."""

    def text(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_reference":  # no tool is deferred here, so one that a search found needs only to be named
            return f"{part.get('tool_name') or part.get('name')}\n"
        if (readable := document_text(part)) is not None:
            return readable
        return "[The tool returned an image or a file, which you can't see.]" if kind in _MEDIA else part_text(part)

    return "".join(map(text, content)) if isinstance(content, list) else content


def as_object(arguments: Any) -> Json:
    """Clients send a JSON string, and templates take an object. One that max_tokens cut off comes back too.

    The call is in the past and will be sent with every later turn, so whatever else it holds is kept as text.
    """
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
    if value is None or isinstance(value, dict):
        return value or {}
    return {"arguments": arguments}


ResultText = Annotated[str, BeforeValidator(result_text)]
Text = Annotated[str, BeforeValidator(_join_parts)]
Arguments = Annotated[Json, BeforeValidator(as_object)]
