"""A tool, and what its JSON schema says about the raw text of each argument."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec

from glm_ray.api.limits import MOST_SCHEMA_BYTES, MOST_TOOLS
from glm_ray.errors import RequestError

Json = dict[str, Any]

NAME = r"[^\s<>]{1,256}"
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_NAMES |= {list: "array", dict: "object"}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$id", "$defs", "definitions"}
_RAW_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "nullable"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_UNIONS = ("anyOf", "oneOf", "allOf")
_READ_KEYWORDS = {*_RAW_KEYWORDS, *OBJECT_KEYWORDS, *_UNIONS, "$ref", "items", "format"}
_MOST_ALTERNATIVES = 4096


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def check_schema_size(schema: Any, owner: str, param: str) -> None:
    if len(msgspec.json.encode(schema)) > MOST_SCHEMA_BYTES:
        raise RequestError(f"The schema of {owner} is larger than {MOST_SCHEMA_BYTES // 2**20} MiB.", param=param)


def listed_values(schema: Json) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(schema: Json) -> frozenset[str]:
    """Of one alternative."""
    if (listed := listed_values(schema)) is not None:
        return frozenset(map(type_name, listed))
    declared = schema.get("type")
    names = {name for name in ALL_TYPES if name in (declared if isinstance(declared, list) else [declared])}
    if not names:
        names = {"object"} if "properties" in schema else {"array"} if "items" in schema else set(ALL_TYPES)
    return frozenset(
        names | ({"integer"} if "number" in names else set()) | ({"null"} if schema.get("nullable") else set())
    )


def _members(schema: Json, keyword: str) -> Iterable[tuple[str, Any]]:
    return schema[keyword].items() if isinstance(schema.get(keyword), dict) else ()


def _read(schema: Any) -> Json:
    """Its keywords that matter here. `more` stands for all others, which keeps merging cheap."""
    own = schema if isinstance(schema, dict) else {}
    kept = {key: own[key] for key in _READ_KEYWORDS if key in own}
    return kept | ({"more": True} if len(kept) + sum(key in own for key in _ANNOTATIONS) < len(own) else {})


class ValueKind(NamedTuple):
    types: frozenset[str]  # without "string", the text is JSON
    strings: frozenset[str] = frozenset()  # listed ones, which are strings whatever else they look like


@dataclass(frozen=True)
class Tool:
    name: str
    definition: Json  # for the template, in the shape of OpenAI's chat
    parameters: Json = field(default_factory=dict)
    is_strict: bool = False
    is_constrained: bool = False  # a grammar holds its arguments to `parameters`

    @classmethod
    def of(cls, name: str, description: str | None, parameters: Json | None, is_strict: bool) -> "Tool":
        function = {"name": name, "description": description, "parameters": parameters}
        definition = {"type": "function", "function": {key: part for key, part in function.items() if part is not None}}
        return cls(name, definition, parameters or {}, is_strict)

    def alternatives(self, schema: Any) -> Iterator[Json]:
        """The schemas that a value may follow, without references, unions or annotations at their top."""
        stack, followed, made = [_read(schema)], set(), 0
        while stack:
            own = stack.pop()
            union = next((key for key in _UNIONS if isinstance(own.get(key), list)), None)
            if isinstance(own.get("$ref"), str):
                reference = own.pop("$ref")
                parts = [] if reference in followed else [self._referred(reference)]
                followed.add(reference)
            elif union == "allOf":  # good enough for types, but no longer all of the schema
                parts = [
                    {key: each for part in own.pop(union)[:_MOST_ALTERNATIVES] for key, each in _read(part).items()}
                ]
                own["more"] = True
            elif union:
                parts = own.pop(union)
            else:
                yield own
                continue
            if (made := made + len(parts)) > _MOST_ALTERNATIVES:
                yield {"more": True}
                return
            shared = {key: each for key, each in own.items() if key not in ("enum", *_UNIONS) or len(parts) == 1}
            stack += [_read(part) | shared | ({"more": True} if shared != own else {}) for part in reversed(parts)]

    @cached_property
    def _declared(self) -> tuple[dict[str, list[Any]], list[Any]]:
        """From every branch of the parameters: the schemas of each named key, and those of any other."""
        named, others, stack, followed = defaultdict(list), [], list[Any]([self.parameters]), set()
        while stack:
            if not isinstance(own := stack.pop(), dict):
                continue
            for key, schema in _members(own, "properties"):
                named[key].append(schema)
            others += [schema for _, schema in _members(own, "patternProperties")] + [own.get("additionalProperties")]
            stack += [part for key in _UNIONS if isinstance(own.get(key), list) for part in own[key]]
            stack += [own.get("then"), own.get("else")]
            if isinstance(reference := own.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                stack.append(self._referred(reference))
        return named, [schema for schema in others if isinstance(schema, dict)]

    def is_raw(self, schema: Any) -> bool:
        """Whether a grammar can hold this value in GLM's own form, with strings unquoted. Else it asks for JSON."""
        keywords = _RAW_KEYWORDS if self.is_strict else _RAW_KEYWORDS | {"format"}
        return all(
            not each or (each.keys() <= keywords and types_of(each) <= {"string", "null", "boolean"})
            for each in self.alternatives(schema)
        )

    def kind_of(self, key: str) -> ValueKind:
        named, others = self._declared
        schema = {"anyOf": named.get(key, others)}
        if self.is_constrained and not self.is_raw(schema):
            return ValueKind(ALL_TYPES - {"string"})
        typed = [each for each in self.alternatives(schema) if types_of(each) != ALL_TYPES] or [{}]
        strings = (value for each in typed for value in listed_values(each) or () if isinstance(value, str))
        return ValueKind(frozenset().union(*map(types_of, typed)), frozenset(strings))

    def _referred(self, reference: str) -> Any:
        target: Any = self.parameters if reference.startswith("#") else {}
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return {"$ref": None} if target is None else target


@dataclass(frozen=True)
class ToolUse:
    tools: list[Tool] = field(default_factory=list)
    mode: Literal["auto", "none", "required"] = "auto"
    allowed: list[str] | None = None  # None: all
    is_parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MOST_TOOLS:
            raise RequestError(f"There are {len(self.tools)} tools, and the most is {MOST_TOOLS}.", param="tools")
        names = set()
        for tool in self.tools:
            if not re.fullmatch(NAME, tool.name):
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
        if self.mode == "required" and not self.callable:
            raise RequestError("tool_choice asks for a call, but there are no tools to call.", param="tool_choice")

    @property
    def callable(self) -> list[Tool]:
        allowed = [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]
        return [] if self.mode == "none" else allowed
