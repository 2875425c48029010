"""Anthropic's /v1/messages: the request."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.history import History
from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.chat.tools import Json, Tool, ToolUse
from glm_ray.api.limits import MAX_MESSAGES, MAX_TOOLS
from glm_ray.api.protocols.anthropic.messages_reply import MessagesReply
from glm_ray.api.protocols.chat_request import ChatLikeRequest, OutputConfig
from glm_ray.api.protocols.content_parts import (
    Content,
    as_list,
    first_unreadable,
    record_text,
    string_at,
    system_text,
    text_of,
)
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.api.protocols.formats import ResponseFormat
from glm_ray.api.protocols.unsupported import Unsupported
from glm_ray.api.served_model import ServedModel

_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_", "wait_")
_STATELESS = "this server keeps no history, so send the whole conversation as messages"


class _Tool(ApiModel):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    input_examples: FailFastList[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    @field_validator("type")
    @classmethod
    def _has_a_schema_or_is_hosted(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith(_HOSTED_TOOLS):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it with an input_schema instead")
        return kind

    def to_tool(self) -> Tool:
        tool = Tool.function(self.name, self.description, self.input_schema, self.strict)
        if self.input_examples:
            tool.definition["function"]["examples"] = self.input_examples
        return replace(tool, is_deferred=self.defer_loading)


def _result_text(block: Json, registry: ToolRegistry) -> str:
    """Templates have no mark for a failure."""
    content = block.get("content")
    is_clients = block["type"] in ("tool_result", "mcp_tool_result")
    text = text_of(content, registry) if is_clients else record_text(content or "")
    if block.get("is_error") or block.get("status") == "failed":
        return f"[The tool failed.]\n{text}" if text else "[The tool failed.]"
    return f"[The tool is still running.]\n{text}" if block.get("status") == "running" else text


def _block_text(block: Any, registry: ToolRegistry) -> str:
    match block:
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            return registry.restore([name])
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            with suppress(ValidationError):
                if (tool := _Tool.model_validate(definition)).type == "custom":
                    return registry.add([tool.to_tool()])
            return ""
        case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            return registry.remove([name])
        case {"type": "compaction"}:
            changes = (_block_text(change, registry) for change in as_list(block.get("tool_changes")))
            return "".join(f"{text}\n\n" for text in (string_at(block, "content"), *changes) if text)
        case {"type": "redacted_thinking" | "fallback" | "tool_addition" | "tool_removal"}:
            return ""
    return text_of(block)


class _Message(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    # Only in a system message:
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None

    def add_to(self, history: History, registry: ToolRegistry, is_past: bool) -> None:
        if self.role == "assistant":
            self._add_answer(history, registry)
            return
        texts, has_results = list[str](), False
        for block in as_list(self.content):
            if string_at(block, "type").endswith("tool_result"):
                if any(texts):
                    history.user("".join(texts))
                history.result(string_at(block, "tool_use_id"), _result_text(block, registry))
                texts, has_results = [], True
            else:
                texts.append(_block_text(block, registry))
        if self.role == "user" and (any(texts) or not has_results):
            history.user("".join(texts), first_unreadable(self.content))
        elif any(texts) and not (is_past and self.clear_at == "next_user_message"):
            history.system(system_text(texts))

    def _add_answer(self, history: History, registry: ToolRegistry) -> None:
        """A hosted tool's call and its result are both blocks of the answer."""
        history.assistant()
        for block in as_list(self.content):
            kind = string_at(block, "type")
            if kind in ("thinking", "redacted_thinking"):
                history.think(string_at(block, "thinking"))
            elif kind.endswith("tool_use"):
                history.call(string_at(block, "id"), string_at(block, "name"), block.get("input"))
            elif kind.endswith("tool_result"):
                history.hosted_result(string_at(block, "tool_use_id"), _result_text(block, registry))
            else:
                history.say(_block_text(block, registry))


class _ToolChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Edit(ApiModel):
    type: str
    keep: Any = None


class _ContextManagement(ApiModel):
    edits: FailFastList[_Edit] = Field(default_factory=list)

    def options(self) -> Json:
        """Templates keep the thinking of the current turn, or of all."""
        keeps = [edit.keep for edit in self.edits if edit.type.startswith("clear_thinking_")]
        return {"clear_thinking": keeps[-1] not in ("all", {"type": "all"})} if keeps else {}


class MessagesRequest(ChatLikeRequest):
    id_prefix = "msg_"
    prompt_field = "messages"
    unsupported = ChatLikeRequest.unsupported | {
        "mcp_servers": Unsupported("offer their tools as tools, and call the servers yourself", []),
        "container": Unsupported("offer a tool that runs code, and run it yourself"),
        "compaction": Unsupported("ask for a summary in a message"),
        "thread": Unsupported(_STATELESS),
        "resumption": Unsupported(_STATELESS, {"type": "disabled"}, {"type": "enabled"}),
    }

    messages: FailFastList[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = ""
    max_tokens: int | None = Field(None, ge=0)
    tools: FailFastList[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    output_format: ResponseFormat = ResponseFormat(type="text")
    context_management: _ContextManagement = _ContextManagement()

    @property
    def has_schemas(self) -> bool:
        blocks = (block for message in self.messages for block in as_list(message.content))
        adds_tools = any(string_at(block, "type") in ("tool_addition", "compaction") for block in blocks)
        return adds_tools or bool(self.tools) or self.output_format.type != "text" or self.has_constraints

    def output_limit(self) -> int | None:
        return self.max_tokens

    def conversation(self) -> Conversation:
        history, registry, effort = History("messages"), self._registry(), None
        if system := system_text(self.system):
            history.system(system)
        last_user = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            message.add_to(history, registry, is_past=index < last_user)
            if index >= last_user and message.output_config:
                effort = message.output_config.effort or effort
        messages = history.messages()
        thinks = bool(self.reasoning_effort or self.reasoning.model_fields_set) or self.reasoning_limit() is not None
        options = {"enable_thinking": thinks} | self.context_management.options() | self.template_options(effort)
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Conversation(messages, self._tool_use(registry.available), registry.listed, options, True, is_begun)

    def reply(self, model: ServedModel, max_model_len: int) -> MessagesReply:
        shape = None if self.output_config.format else self.output_format.constraint("output_format", is_strict=True)
        generation = self.chat_generation(self.conversation(), shape, model, max_model_len)
        return MessagesReply(generation, model, self.max_tokens)

    def _registry(self) -> ToolRegistry:
        own = [tool.to_tool() for tool in self.tools if tool.type == "custom"]
        has_hosted_search = any(tool.type.startswith("tool_search_tool_") for tool in self.tools)
        return ToolRegistry(own, [self.tool_choice.name], has_hosted_search)

    def _tool_use(self, tools: list[Tool]) -> ToolUse:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolUse(tools, "required", [choice.name], is_parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if choice.type == "any" else choice.type
        return ToolUse(tools, mode, None, self.parallel_tool_calls and not choice.disable_parallel_tool_use)
