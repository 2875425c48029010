"""The shape of an answer, as OpenAI's and Anthropic's protocols ask for it."""

from typing import Literal, Self

from pydantic import model_validator

from glm_ray.api.chat.tools import Json, check_schema_size
from glm_ray.api.grammars.grammar import Shape
from glm_ray.api.protocols.fields import ApiModel


class ResponseFormat(ApiModel):
    """Chat nests the schema in `json_schema`, and the other protocols don't."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        """Chat's may be a name alone, which asks for any object."""
        given = self._given()
        if self.type == "json_schema" and not isinstance(given.get("schema", {} if "name" in given else None), dict):
            raise ValueError("json_schema needs a schema, as an object")
        return self

    def _given(self) -> Json:
        return self.json_schema or self.model_extra or {}

    def constraint(self, field: str, is_strict: bool = False) -> Shape | None:
        if self.type != "json_schema":
            return Shape({"type": "object"}, True, field) if self.type == "json_object" else None
        check_schema_size(schema := self._given().get("schema", {"type": "object"}), field, field)
        return Shape(schema, is_strict or bool(self._given().get("strict")), field)
