"""What the bodies of all protocols are read with."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from glm_ray.api.json_text import excess, read_json
from glm_ray.errors import RequestError, describe

_FIELDS_OF_TOKEN_IDS = {"prompt", "tokens"}

Item = TypeVar("Item")
# Without fail_fast, a long list of bad items would take seconds, and gigabytes of errors.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]

# For a tool_choice, where "auto" is short for {"type": "auto"}.
STRING_OR_OBJECT = BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)


class ApiModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class RequestBody(ApiModel):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if too_many := excess(body, has_token_ids=not _FIELDS_OF_TOKEN_IDS.isdisjoint(cls.model_fields)):
            raise RequestError(f"The request's body has {too_many}.", 413)
        try:
            values = read_json(body)
        except ValueError as error:
            cause = str(error).replace("recursion limit exceeded", "nesting deeper than 200")
            raise RequestError(f"Invalid request. Invalid JSON: {cause}.") from None
        if not isinstance(values, dict):
            raise RequestError("Invalid request. The body should be a JSON object.")
        return cls.from_values(values)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise RequestError(f"Invalid request. {describe(error)}.", param=str(place[0]) if place else None) from None
