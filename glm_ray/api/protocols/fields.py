"""The pydantic base classes and types with which the bodies of all protocols are read."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from glm_ray.api.json_limits import exceeded_limit
from glm_ray.api.json_text import read_json
from glm_ray.errors import RequestError, describe

_FIELDS_OF_TOKEN_IDS = {"prompt", "tokens"}

Item = TypeVar("Item")
# Without fail_fast, a long list of bad items would take seconds, and gigabytes of errors.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]

# For a tool_choice, where "auto" is short for {"type": "auto"}.
STRING_OR_OBJECT = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class ApiModel(BaseModel):
    """Any object in a body. Unknown fields are kept, in `model_extra`."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class RequestBody(ApiModel):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises RequestError, whatever is wrong with the body."""
        has_token_ids = not _FIELDS_OF_TOKEN_IDS.isdisjoint(cls.model_fields)
        if too_many := exceeded_limit(body, has_token_ids):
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
            location = error.errors()[0]["loc"]
            param = str(location[0]) if location else None
            raise RequestError(f"Invalid request. {describe(error)}.", param=param) from None
