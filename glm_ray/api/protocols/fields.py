"""What the bodies of all protocols are read with."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from glm_ray.api.limits import MOST_BRACKETS
from glm_ray.api.tools import Json
from glm_ray.errors import RequestError, describe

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


Item = TypeVar("Item")
# Without fail_fast, a long list of bad items would take seconds, and gigabytes of errors.
Many = Annotated[list[Item], Field(fail_fast=True)]
ResultText = Annotated[str, BeforeValidator(result_text)]
Text = Annotated[str, BeforeValidator(_join_parts)]
Arguments = Annotated[Json, BeforeValidator(as_object)]


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class Body(Fields):
    # Fields that would change the result and are not implemented, with the values that change nothing.
    # Any other unknown field is ignored.
    neutral_values: ClassVar[dict[str, list[Any]]] = {}
    advice: ClassVar[dict[str, str]] = {}  # for some of those

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if len(body) > MOST_BRACKETS and body.count(b"{") + body.count(b"[") > MOST_BRACKETS:
            raise RequestError(f"The request's body has more than {MOST_BRACKETS} opening brackets.", 413)
        try:
            values = from_json(body)
        except ValueError as error:
            cause = str(error).replace("recursion limit exceeded", "nesting deeper than 200")
            raise RequestError(f"Invalid request. Invalid JSON: {cause}.") from None
        if not isinstance(values, dict):
            raise RequestError("Invalid request. The body should be a JSON object.")
        for field, neutral in cls.neutral_values.items():
            if field not in cls.model_fields and values.get(field) not in (None, *neutral):
                message = f"{field} is not supported: {cls.advice.get(field, 'leave it out')}."
                raise RequestError(message, param=field, code="unsupported_parameter")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise RequestError(f"Invalid request. {describe(error)}.", param=str(place[0]) if place else None) from None
