"""The ways in which a request can constrain its answer: to JSON, a regex, one of some choices, or a grammar."""

import json
from typing import Any, Literal, Self

from llguidance import regex_to_lark
from pydantic import Field, ValidationError, model_validator
from pydantic_core import from_json

from glm_ray.api.chat.tools import check_schema_size
from glm_ray.api.grammars.grammar import Shape
from glm_ray.api.grammars.writer import JSON_WHITESPACE
from glm_ray.api.json_text import Json
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.errors import RequestError, describe

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ADVICE_FOR_UNSUPPORTED = {
    "structural_tag": "use tools with strict: true, or a grammar",
    "disable_additional_properties": "set additionalProperties: false in the schema",
}
# Fields of SGLang and of older vLLM, each of which stands for one member of `structured_outputs`.
_KINDS_BY_SHORTHAND = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


class ResponseFormat(ApiModel):
    """OpenAI's and Anthropic's. Chat nests `schema` and `strict` in `json_schema`, and the other protocols don't."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        """Chat's may have only a name, which stands for any object."""
        options = self._schema_options()
        has_only_name = "name" in options and "schema" not in options
        if self.type == "json_schema" and not has_only_name and not isinstance(options.get("schema"), dict):
            raise ValueError("json_schema needs a schema, as an object")
        return self

    def _schema_options(self) -> Json:
        return self.json_schema or self.model_extra or {}

    def constraint(self, field: str, is_strict: bool = False) -> Shape | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return Shape({"type": "object"}, is_strict=True, field=field)
        options = self._schema_options()
        schema = options.get("schema", {"type": "object"})
        check_schema_size(schema, field, field)
        return Shape(schema, is_strict or bool(options.get("strict")), field)


class StructuredOutputs(ApiModel):
    """vLLM's, which is always strict."""

    json_schema: Json | str | None = Field(None, alias="json")  # pydantic has a method of that name.
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = Field(None, min_length=1)
    grammar: str | None = None  # GBNF or Lark
    whitespace_pattern: str | None = Field(None, max_length=1024)
    disable_any_whitespace: bool = False
    disable_fallback: bool = False  # There is only one back end, so this changes nothing.

    def constraint(self, field: str) -> Shape | None:
        self._refuse_other_members(field)
        values = self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar
        values_by_kind = {kind: value for kind, value in zip(_KINDS, values, strict=True) if value is not None}
        if not values_by_kind:
            return None
        if len(values_by_kind) > 1:
            raise RequestError(f"{field} has {' and '.join(values_by_kind)}: give only one of them.", param=field)
        [value] = values_by_kind.values()
        check_schema_size(value, field, field)
        if (grammar := self._as_grammar(field)) is not None:
            return Shape(grammar, is_strict=True, field=field)
        return Shape(self._schema(field), is_strict=True, field=field, whitespace_pattern=self._whitespace())

    def _refuse_other_members(self, field: str) -> None:
        """vLLM's own class also has private members, which its clients may send along."""
        for member, value in (self.model_extra or {}).items():
            if value and not member.startswith("_"):
                advice = _ADVICE_FOR_UNSUPPORTED.get(member, f"use one of {', '.join(_KINDS)}")
                message = f"{field}.{member[:64]} is not supported: {advice}."
                raise RequestError(message, param=field, code="unsupported_parameter")

    def _as_grammar(self, field: str) -> str | None:
        """None if the answer is to be JSON."""
        if self.regex is not None:
            num_final_backslashes = len(self.regex) - len(self.regex.rstrip("\\"))
            if num_final_backslashes % 2:  # regex_to_lark would drop the last one without a word.
                raise RequestError(f"The regex in {field} ends with a lone backslash.", param=field)
            return f"start: /{regex_to_lark(self.regex)}/"
        if self.choice is not None:
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choice)
            return f"start: CHOICE\nCHOICE: {choices}"
        return self.grammar

    def _whitespace(self) -> str:
        if self.disable_any_whitespace:
            return ""
        return JSON_WHITESPACE if self.whitespace_pattern is None else self.whitespace_pattern

    def _schema(self, field: str) -> Json:
        schema: Any = {"type": "object"} if self.json_object else self.json_schema
        if isinstance(schema, str):
            try:
                schema = from_json(schema, allow_inf_nan=False)
            except ValueError as error:
                raise RequestError(f"The schema in {field} is not valid JSON: {error}.", param=field) from None
        if not isinstance(schema, dict):
            raise RequestError(f"The schema in {field} should be a JSON object.", param=field)
        return schema


class ConstraintFields(ApiModel):
    """`structured_outputs` and its shorthands, which every generating route takes."""

    structured_outputs: StructuredOutputs | None = None

    @property
    def has_constraints(self) -> bool:
        return bool(self.structured_outputs or self._shorthands())

    def only_constraint(self, *from_protocol: Shape | None) -> Shape | None:
        """The one that these fields or the protocol's own put on the answer. Raises RequestError if there are two."""
        candidates = list(from_protocol)
        if self.structured_outputs:
            candidates.append(self.structured_outputs.constraint("structured_outputs"))
        for field, value in self._shorthands().items():
            try:
                structured_outputs = StructuredOutputs.model_validate({_KINDS_BY_SHORTHAND[field]: value})
            except ValidationError as error:
                raise RequestError(f"Invalid request. In {field}, {describe(error)}.", param=field) from None
            candidates.append(structured_outputs.constraint(field))
        constraints = [constraint for constraint in candidates if constraint]
        if len(constraints) > 1:
            first, second = constraints[0].field, constraints[1].field
            raise RequestError(f"{first} and {second} both shape the answer: give only one of them.", param=second)
        return constraints[0] if constraints else None

    def _shorthands(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return {field: extra[field] for field in _KINDS_BY_SHORTHAND if field in extra}
