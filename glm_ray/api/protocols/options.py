"""Objects that several protocols have alike: the shape of the answer, and how much to think."""

from typing import Literal, Self

from pydantic import model_validator

from glm_ray.api.conversation import effort_options
from glm_ray.api.grammar import Shape
from glm_ray.api.protocols.fields import Fields
from glm_ray.api.tools import Json, check_schema_size

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Format(Fields):
    """Chat nests the schema in `json_schema`, and the other protocols don't."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and not isinstance(self._given().get("schema"), dict):
            raise ValueError("json_schema needs a schema, as an object")
        return self

    def _given(self) -> Json:
        return self.json_schema or self.model_extra or {}

    def shape(self, field: str, is_strict: bool = False) -> Shape | None:
        if self.type != "json_schema":
            return Shape({"type": "object"}, True, field) if self.type == "json_object" else None
        check_schema_size(schema := self._given()["schema"], field, field)
        return Shape(schema, is_strict or bool(self._given().get("strict")), field)


class Reasoning(Fields):
    effort: Effort | None = None
    enabled: bool = True

    def options(self) -> Json:
        return effort_options(self.effort if self.enabled else "none")
