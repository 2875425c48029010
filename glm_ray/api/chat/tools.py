"""Tools, how a reply may use them, and how their arguments are written."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from glm_ray.api.grammars.schemas import ALL_TYPES, SchemaDocument, keywords_of, members, types_of
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_SCHEMA_BYTES, MAX_TOOLS
from glm_ray.api.parsing.argument_types import ArgumentType, EarlierArguments, argument_type
from glm_ray.errors import RequestError

TOOL_NAME_PATTERN = r"[^\s<>]{1,256}"
# What a grammar can enforce on a raw value, which is one in GLM's own form, with strings unquoted.
_RAW_TYPES = {"string", "null", "boolean"}
_RAW_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "nullable"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "nullable"}
_ANY_JSON = ArgumentType(ALL_TYPES - {"string"}, allows_any_string=False)  # Its strings come quoted, as JSON.

ToolMode = Literal["auto", "none", "required"]


def check_schema_size(schema: Any, owner: str, param: str) -> None:
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"The schema of {owner} is larger than {MAX_SCHEMA_BYTES // 2**20} MiB.", param=param)


class Signature(NamedTuple):
    """The arguments that a grammar offers for a tool."""

    properties: Json
    required: frozenset[str]
    other_keys_schema: Any  # False if there may be no other keys
    why_inexact: str | None  # None if the tool's schema demands no more than this


@dataclass(frozen=True)
class Tool:
    name: str
    definition: Json  # for the template, in the form of OpenAI's chat
    parameters: Json = field(default_factory=dict)
    is_strict: bool = False  # The request is refused if `parameters` can't be enforced in full.
    is_constrained: bool = False  # A grammar holds its arguments to `parameters`.
    is_deferred: bool = field(default=False, compare=False)  # It is left out of the prompt until a search finds it.

    @classmethod
    def function(cls, name: str, description: str | None, parameters: Json | None, is_strict: bool) -> "Tool":
        fields = {"name": name, "description": description, "parameters": parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return cls(name, {"type": "function", "function": function}, parameters or {}, is_strict)

    @cached_property
    def document(self) -> SchemaDocument:
        return SchemaDocument(self.parameters)

    @cached_property
    def signature(self) -> Signature:
        alternatives = list(islice(self.document.alternatives(self.parameters), 2))
        is_single = len(alternatives) == 1
        top = alternatives[0] if is_single else keywords_of(self.parameters)
        properties = members(top, "properties")
        listed_required = top.get("required", [])
        required = []
        if isinstance(listed_required, list):
            required = [key for key in listed_required if isinstance(key, str) and key in properties]
        # Beside named keys, others are offered only if the schema speaks of them. No schema means no arguments.
        other_keys_schema = top.get("additionalProperties", bool(top) and "properties" not in top)

        why_inexact = None
        if not is_single or top.keys() - _OBJECT_KEYWORDS or "object" not in types_of(top):
            why_inexact = f"its top must be one object, with no keywords but {sorted(_OBJECT_KEYWORDS)}"
            other_keys_schema = "patternProperties" in top or self.parameters.get("additionalProperties", True)
        elif not (isinstance(top.get("properties", {}), dict) and isinstance(listed_required, list)):
            why_inexact = "properties must be an object, and required a list"
            other_keys_schema = other_keys_schema or not properties
        elif len(required) < len(listed_required):
            why_inexact = "required names a key that properties lacks"
            other_keys_schema = top.get("additionalProperties", True)
        return Signature(properties, frozenset(required), other_keys_schema, why_inexact)

    def is_raw(self, schema: Any) -> bool:
        """Whether a grammar can hold this value in GLM's own form, with strings unquoted. If not, it demands JSON."""
        if id(schema) not in self._is_raw_by_id:
            keywords = _RAW_KEYWORDS if self.is_strict else _RAW_KEYWORDS | {"format"}
            self._is_raw_by_id[id(schema)] = all(
                not alternative or (alternative.keys() <= keywords and types_of(alternative) <= _RAW_TYPES)
                for alternative in self.document.alternatives(schema)
            )
        return self._is_raw_by_id[id(schema)]

    @cached_property
    def _is_raw_by_id(self) -> dict[int, bool]:
        """By the id of a part of `parameters`, since the parser needs it again for every call."""
        return {}

    def argument_type(self, key: str, earlier: EarlierArguments) -> ArgumentType:
        if self.is_constrained:
            schema = self.signature.properties.get(key, self.signature.other_keys_schema)
            if not self.is_raw(schema):
                return _ANY_JSON
        return argument_type(self.document, key, earlier)


@dataclass(frozen=True)
class ToolUse:
    """A request's tools and its tool_choice."""

    tools: list[Tool] = field(default_factory=list)
    mode: ToolMode = "auto"
    allowed_names: list[str] | None = None  # None allows all.
    is_parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"There are {len(self.tools)} tools, and the most is {MAX_TOOLS}.", param="tools")
        names = set()
        for tool in self.tools:
            if not re.fullmatch(TOOL_NAME_PATTERN, tool.name):
                advice = "use 1 to 256 characters but spaces, < and >"
                raise RequestError(f"Among tools, {tool.name[:64]!r} can't be a name: {advice}.", param="tools")
            if tool.name in names:
                raise RequestError(f"Two tools are named {tool.name!r}.", param="tools")
            names.add(tool.name)
            check_schema_size(tool.parameters, f"{tool.name!r} in tools", "tools")
        for name in self.allowed_names or ():
            if name not in names:
                raise RequestError(f"tool_choice names {name[:64]!r}, which is not among tools.", param="tool_choice")
        if self.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice asks for a call, but there are no tools to call.", param="tool_choice")

    @cached_property
    def callable_tools(self) -> list[Tool]:
        if self.mode == "none":
            return []
        if self.allowed_names is None:
            return self.tools
        allowed_names = set(self.allowed_names)
        return [tool for tool in self.tools if tool.name in allowed_names]
