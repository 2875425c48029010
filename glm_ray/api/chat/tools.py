"""Tools, how a reply may use them, and how their arguments are written."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from glm_ray.api.grammars.schemas import ALL_TYPES, SchemaDocument, keywords_of, members, types_of
from glm_ray.api.grammars.schemas import Json as Json
from glm_ray.api.limits import MAX_SCHEMA_BYTES, MAX_TOOLS
from glm_ray.api.parsing.argument_types import ArgumentType, EarlierArguments, argument_type
from glm_ray.errors import RequestError

TOOL_NAME_PATTERN = r"[^\s<>]{1,256}"
_RAW_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "nullable"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "nullable"}


def check_schema_size(schema: Any, owner: str, param: str) -> None:
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"The schema of {owner} is larger than {MAX_SCHEMA_BYTES // 2**20} MiB.", param=param)


class Signature(NamedTuple):
    """The arguments that a grammar offers."""

    properties: Json
    required: frozenset[str]
    others: Any  # the schema of any other key, or False
    shortfall: str | None  # why the tool's schema asks for more than this


@dataclass(frozen=True)
class Tool:
    name: str
    definition: Json  # for the template, in the shape of OpenAI's chat
    parameters: Json = field(default_factory=dict)
    is_strict: bool = False
    is_constrained: bool = False  # a grammar holds its arguments to `parameters`
    is_deferred: bool = field(default=False, compare=False)  # left out of the prompt until a search finds it

    @classmethod
    def function(cls, name: str, description: str | None, parameters: Json | None, is_strict: bool) -> "Tool":
        function = {"name": name, "description": description, "parameters": parameters}
        definition = {"type": "function", "function": {key: part for key, part in function.items() if part is not None}}
        return cls(name, definition, parameters or {}, is_strict)

    @cached_property
    def document(self) -> SchemaDocument:
        return SchemaDocument(self.parameters)

    @cached_property
    def signature(self) -> Signature:
        tops = list(islice(self.document.alternatives(self.parameters), 2))
        top = tops[0] if len(tops) == 1 else keywords_of(self.parameters)
        properties, named = members(top, "properties"), top.get("required", [])
        required = [key for key in named if isinstance(key, str) and key in properties] if type(named) is list else []
        # Beside named keys, others are offered only if the schema speaks of them. No schema means no arguments.
        others = top.get("additionalProperties", bool(top) and "properties" not in top)
        shortfall = None
        if len(tops) != 1 or top.keys() - _OBJECT_KEYWORDS or "object" not in types_of(top):
            shortfall = f"its top must be one object, with no keywords but {sorted(_OBJECT_KEYWORDS)}"
            others = "patternProperties" in top or self.parameters.get("additionalProperties", True)
        elif not (isinstance(top.get("properties", {}), dict) and isinstance(named, list)):
            shortfall, others = "properties must be an object, and required a list", others or not properties
        elif len(required) < len(named):
            shortfall, others = "required names a key that properties lacks", top.get("additionalProperties", True)
        return Signature(properties, frozenset(required), others, shortfall)

    def is_raw(self, schema: Any) -> bool:
        """Whether a grammar can hold this value in GLM's own form, with strings unquoted. Else it asks for JSON."""
        if id(schema) not in self._is_raw:
            keywords = _RAW_KEYWORDS if self.is_strict else _RAW_KEYWORDS | {"format"}
            self._is_raw[id(schema)] = all(
                not own or (own.keys() <= keywords and types_of(own) <= {"string", "null", "boolean"})
                for own in self.document.alternatives(schema)
            )
        return self._is_raw[id(schema)]

    @cached_property
    def _is_raw(self) -> dict[int, bool]:
        """By the id of a part of `parameters`. The parser asks again for every call."""
        return {}

    def argument_type(self, key: str, earlier: EarlierArguments) -> ArgumentType:
        if self.is_constrained and not self.is_raw(self.signature.properties.get(key, self.signature.others)):
            return ArgumentType(ALL_TYPES - {"string"}, has_any_string=False)
        return argument_type(self.document, key, earlier)


@dataclass(frozen=True)
class ToolUse:
    tools: list[Tool] = field(default_factory=list)
    mode: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None  # None: all
    is_parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"There are {len(self.tools)} tools, and the most is {MAX_TOOLS}.", param="tools")
        names = set()
        for tool in self.tools:
            if not re.fullmatch(TOOL_NAME_PATTERN, tool.name):
                message = (
                    f"Among tools, {tool.name[:64]!r} can't be a name: use 1 to 256 characters but spaces, < and >."
                )
                raise RequestError(message, param="tools")
            if tool.name in names:
                raise RequestError(f"Two tools are named {tool.name!r}.", param="tools")
            names.add(tool.name)
            check_schema_size(tool.parameters, f"{tool.name!r} in tools", "tools")
        if unknown := [name for name in self.allowed or () if name not in names]:
            raise RequestError(f"tool_choice names {unknown[0][:64]!r}, which is not among tools.", param="tool_choice")
        if self.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice asks for a call, but there are no tools to call.", param="tool_choice")

    @cached_property
    def callable_tools(self) -> list[Tool]:
        allowed = set(self.allowed or ())
        tools = [tool for tool in self.tools if self.allowed is None or tool.name in allowed]
        return [] if self.mode == "none" else tools
