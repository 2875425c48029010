"""OpenAI's /v1/responses: tools, and the names by which the model knows them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from pydantic import Field, field_validator

from glm_ray.api.chat.tools import Tool
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_TOOLS
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.api.protocols.openai.custom_tools import custom_tool

TOOL_SEARCH = "tool_search"
_MAX_REPEATED_CHARACTERS = 512  # of a namespace's description. A longer one stands with its first tool alone
_HOSTED_TOOL_PREFIXES = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "program",
    TOOL_SEARCH,
)


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"  # or custom, or tool_search


class _ToolDefinition(ApiModel):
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
        if kind not in ("function", "custom", "namespace") and not kind.startswith(_HOSTED_TOOL_PREFIXES):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it as a function instead")
        return kind

    @property
    def is_offered(self) -> bool:
        """A hosted tool is not offered to the model, since nothing here could run it."""
        return self.type in ("function", "custom") or (self.type == TOOL_SEARCH and self.execution == "client")


class ToolEntry(_ToolDefinition):
    tools: FailFastList[_ToolDefinition] = Field(default_factory=list, max_length=MAX_TOOLS)  # of a namespace

    def offered_tools(self) -> Iterator[tuple[ClientTool, _ToolDefinition]]:
        is_namespace = self.type == "namespace"
        namespace = self.name if is_namespace else None
        definitions = self.tools if is_namespace else [self]
        for definition in definitions:
            if definition.is_offered:
                name = TOOL_SEARCH if definition.type == TOOL_SEARCH else definition.name
                yield ClientTool(name, namespace, definition.type), definition


class ToolNames:
    """A tool is known by its own name, and with its namespace only if another tool has the same.

    A tool that is added later takes no name from an earlier one, since that would change the cached prefix.
    """

    def __init__(self, declared: list[ToolEntry]) -> None:
        self.client_tools: dict[str, ClientTool] = {}  # by the name in the prompt
        self._names_in_prompt: dict[tuple[str | None, str], str] = {}  # by namespace and name
        self._namespaces_by_name = defaultdict[str, set[str | None]](set)
        self._names_by_namespace = defaultdict[str | None, dict[str, None]](dict)  # each an ordered set
        for entry in declared:
            for client_tool, _ in entry.offered_tools():
                self._namespaces_by_name[client_tool.name].add(client_tool.namespace)

    def name_in_prompt(self, namespace: str | None, name: str) -> str:
        return self._names_in_prompt.get((namespace or None, name), name)

    def in_namespace(self, namespace: str) -> list[str]:
        return list(self._names_by_namespace.get(namespace, ()))

    def register(self, entry: ToolEntry) -> Iterator[Tool]:
        """Names the entry's tools, and gives them as the model is to see them."""
        namespace_description = entry.description or ""
        for client_tool, definition in entry.offered_tools():
            name = self._assign_name(client_tool)
            description = definition.description or None
            if entry.type == "namespace":
                preface = f"Part of {entry.name}. {namespace_description}".strip()
                description = f"{preface}\n\n{description}" if description else preface
                if len(namespace_description) > _MAX_REPEATED_CHARACTERS:
                    namespace_description = ""
            if definition.type == "custom":
                tool = custom_tool(name, description, definition.format)
            else:
                tool = Tool.function(name, description, definition.parameters, definition.strict)
            yield replace(tool, is_deferred=definition.defer_loading)

    def _assign_name(self, tool: ClientTool) -> str:
        namespaces = self._namespaces_by_name[tool.name]
        namespaces.add(tool.namespace)
        new_name = f"{tool.namespace}.{tool.name}" if tool.namespace and len(namespaces) > 1 else tool.name
        name = self._names_in_prompt.setdefault((tool.namespace, tool.name), new_name)
        self.client_tools[name] = tool
        self._names_by_namespace[tool.namespace][name] = None
        return name
