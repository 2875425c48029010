"""vLLM's `structured_outputs`: an answer that is JSON, matches a regex, is one of some choices or follows a grammar."""

import json
from typing import Any

from llguidance import regex_to_lark
from pydantic import Field
from pydantic_core import from_json

from glm_ray.api.chat.tools import Json, check_schema_size
from glm_ray.api.grammars.grammar import BLANKS, Shape
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.errors import RequestError

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ADVICE = {
    "structural_tag": "use tools with strict: true, or a grammar",
    "disable_additional_properties": "set additionalProperties: false in the schema",
}


class StructuredOutputs(ApiModel):
    json_schema: Json | str | None = Field(None, alias="json")  # pydantic has a method of that name
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = Field(None, min_length=1)
    grammar: str | None = None  # GBNF or Lark
    whitespace_pattern: str | None = Field(None, max_length=1024)
    disable_any_whitespace: bool = False
    disable_fallback: bool = False  # there is only one back end

    def constraint(self, field: str) -> Shape | None:
        self._refuse_other_members(field)
        values = self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar
        given = {kind: value for kind, value in zip(_KINDS, values, strict=True) if value is not None}
        if not given:
            return None
        if len(given) > 1:
            raise RequestError(f"{field} has {' and '.join(given)}: give only one of them.", param=field)
        [value] = given.values()
        check_schema_size(value, field, field)
        if self.regex is not None:
            if (len(self.regex) - len(self.regex.rstrip("\\"))) % 2:  # regex_to_lark would drop it
                raise RequestError(f"The regex in {field} ends with a lone backslash.", param=field)
            return Shape(f"start: /{regex_to_lark(self.regex)}/", True, field)
        if self.choice is not None:
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choice)
            return Shape(f"start: CHOICE\nCHOICE: {choices}", True, field)
        if self.grammar is not None:
            return Shape(self.grammar, True, field)
        blanks = BLANKS if self.whitespace_pattern is None else self.whitespace_pattern
        return Shape(self._schema(field), True, field, "" if self.disable_any_whitespace else blanks)

    def _refuse_other_members(self, field: str) -> None:
        """vLLM's own class also has private members, which its clients may send along."""
        for member, value in (self.model_extra or {}).items():
            if value and not member.startswith("_"):
                advice = _ADVICE.get(member, f"use one of {', '.join(_KINDS)}")
                message = f"{field}.{member[:64]} is not supported: {advice}."
                raise RequestError(message, param=field, code="unsupported_parameter")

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
