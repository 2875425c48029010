"""OpenAI's /v1/responses: tools, and the names by which the model knows them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from glm_ray.api.chat.tools import Json, Tool
from glm_ray.api.limits import MAX_TOOLS
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.api.protocols.openai.custom_tools import custom_tool

SEARCH = "tool_search"
_REPEATED_CHARACTERS = 512  # of a namespace's description. A longer one stands with its first tool alone
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "program", SEARCH)


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    type: str = "function"  # or custom, or tool_search


class _Member(ApiModel):
    type: str = "function"
    name: str = Field("", max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    format: Json = Field(default_factory=dict)
    execution: Literal["server", "client"] = "server"

    @field_validator("type")
    @classmethod
    def _can_be_offered_or_is_hosted(cls, kind: str) -> str:
        if kind not in ("function", "custom", "namespace") and not kind.startswith(_HOSTED_TOOLS):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it as a function instead")
        return kind

    @property
    def is_offered(self) -> bool:
        """Nothing here could run a hosted tool."""
        return self.type in ("function", "custom") or (self.type == SEARCH and self.execution == "client")


class ToolEntry(_Member):
    tools: FailFastList[_Member] = Field(default_factory=list, max_length=MAX_TOOLS)  # of a namespace

    def members(self) -> Iterator[tuple[Callee, _Member]]:
        is_space = self.type == "namespace"
        for member in self.tools if is_space else [self]:
            if member.is_offered:
                name = SEARCH if member.type == SEARCH else member.name
                yield Callee(name, self.name if is_space else None, member.type), member


class ToolNames:
    """A tool is known by its own name, and with its namespace only if another tool has the same.

    A tool that is added later takes no name from an earlier one, since that would change the cached prefix.
    """

    def __init__(self, declared: list[ToolEntry]) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model knows
        self._names: dict[tuple[str | None, str], str] = {}
        self._spaces: dict[str, set[str | None]] = {}  # that have a tool of each name
        self._members: dict[str | None, dict[str, None]] = {}  # of each namespace, in order
        for callee, _ in (each for entry in declared for each in entry.members()):
            self._spaces.setdefault(callee.name, set()).add(callee.namespace)

    def of(self, namespace: str | None, name: str) -> str:
        return self._names.get((namespace or None, name), name)

    def within(self, namespace: str) -> list[str]:
        return list(self._members.get(namespace, ()))

    def offer(self, entry: ToolEntry) -> Iterator[Tool]:
        about = entry.description or ""
        for callee, member in entry.members():
            preface = f"Part of {entry.name}. {about}".strip() if entry.type == "namespace" else None
            about = about if len(about) <= _REPEATED_CHARACTERS else ""
            name, description = self._learn(callee), "\n\n".join(filter(None, [preface, member.description])) or None
            if member.type == "custom":
                tool = custom_tool(name, description, member.format)
            else:
                tool = Tool.function(name, description, member.parameters, member.strict)
            yield replace(tool, is_deferred=member.defer_loading)

    def _learn(self, callee: Callee) -> str:
        (spaces := self._spaces.setdefault(callee.name, set())).add(callee.namespace)
        full = f"{callee.namespace}.{callee.name}" if callee.namespace and len(spaces) > 1 else callee.name
        name = self._names.setdefault((callee.namespace, callee.name), full)
        self.callees[name] = callee
        self._members.setdefault(callee.namespace, {})[name] = None
        return name
