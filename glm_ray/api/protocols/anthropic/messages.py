"""Anthropic's /v1/messages: the request."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.history import History
from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.chat.tools import Tool, ToolMode, ToolUse
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_MESSAGES, MAX_TOOLS
from glm_ray.api.protocols.anthropic.messages_reply import MessagesReply
from glm_ray.api.protocols.chat_request import ChatLikeRequest, OutputConfig
from glm_ray.api.protocols.content_parts import (
    Attachments,
    Content,
    as_list,
    first_unreadable_type,
    record_text,
    string_at,
    system_text,
    text_of,
)
from glm_ray.api.protocols.fields import ApiModel, FailFastList
from glm_ray.api.protocols.structured_outputs import ResponseFormat
from glm_ray.api.protocols.unsupported import Unsupported
from glm_ray.api.served_model import ServedModel

_HOSTED_TOOL_PREFIXES = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_", "wait_")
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
        if kind != "custom" and not kind.startswith(_HOSTED_TOOL_PREFIXES):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it with an input_schema instead")
        return kind

    def to_tool(self) -> Tool:
        tool = Tool.function(self.name, self.description, self.input_schema, self.strict)
        if self.input_examples:
            tool.definition["function"]["examples"] = self.input_examples
        return replace(tool, is_deferred=self.defer_loading)


def _result_text(block: Json, attachments: Attachments, registry: ToolRegistry) -> str:
    """Templates have no mark for a tool that failed, so the text says it."""
    content = block.get("content")
    is_from_client = block["type"] in ("tool_result", "mcp_tool_result")
    text = text_of(content, attachments, registry) if is_from_client else record_text(content or "", attachments)
    if block.get("is_error") or block.get("status") == "failed":
        return f"[The tool failed.]\n{text}" if text else "[The tool failed.]"
    if block.get("status") == "running":
        return f"[The tool is still running.]\n{text}"
    return text


def _block_text(block: Any, attachments: Attachments, registry: ToolRegistry) -> str:
    """A block that changes the tools is applied to the registry."""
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
            changes = (_block_text(change, attachments, registry) for change in as_list(block.get("tool_changes")))
            return "".join(f"{text}\n\n" for text in (string_at(block, "content"), *changes) if text)
        case {"type": "redacted_thinking" | "fallback" | "tool_addition" | "tool_removal"}:
            return ""
    return text_of(block, attachments)


class _Message(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    # These two are only for a system message.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig | None = None

    def add_to(self, history: History, registry: ToolRegistry, is_past: bool) -> None:
        """The message `is_past` if a user message comes after it."""
        if self.role == "assistant":
            self._add_answer(history, registry)
            return
        texts: list[str] = []  # since the last result
        has_results = False
        for block in as_list(self.content):
            if string_at(block, "type").endswith("tool_result"):
                if any(texts):
                    history.add_user("".join(texts))
                history.add_result(string_at(block, "tool_use_id"), _result_text(block, history.attachments, registry))
                texts, has_results = [], True
            else:
                texts.append(_block_text(block, history.attachments, registry))
        is_cleared = is_past and self.clear_at == "next_user_message"
        if self.role == "user" and (any(texts) or not has_results):
            history.add_user("".join(texts), first_unreadable_type(self.content, history.attachments))
        elif any(texts) and not is_cleared:
            history.add_system(system_text(texts))

    def _add_answer(self, history: History, registry: ToolRegistry) -> None:
        """A hosted tool's call and its result are both blocks of the answer."""
        history.begin_assistant()
        for block in as_list(self.content):
            kind = string_at(block, "type")
            if kind in ("thinking", "redacted_thinking"):
                history.add_reasoning(string_at(block, "thinking"))
            elif kind.endswith("tool_use"):
                history.add_call(string_at(block, "id"), string_at(block, "name"), block.get("input"))
            elif kind.endswith("tool_result"):
                text = _result_text(block, history.attachments, registry)
                history.add_hosted_result(string_at(block, "tool_use_id"), text)
            else:
                history.add_assistant_text(_block_text(block, history.attachments, registry))


class _ToolChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ContextEdit(ApiModel):
    type: str
    keep: Any = None


class _ContextManagement(ApiModel):
    edits: FailFastList[_ContextEdit] = Field(default_factory=list)

    def template_options(self) -> Json:
        """Templates can keep the thinking of the current turn or of all turns, so any number of turns means one."""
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

    def conversation(self, model: ServedModel) -> Conversation:
        history, registry = History("messages", model.why_no_images), self._registry()
        if system := system_text(self.system, history.attachments):
            history.add_system(system)
        user_indices = [index for index, message in enumerate(self.messages) if message.role == "user"]
        last_user_index = max(user_indices, default=0)
        effort = None
        for index, message in enumerate(self.messages):
            is_past = index < last_user_index
            message.add_to(history, registry, is_past)
            if not is_past and message.output_config:
                effort = message.output_config.effort or effort
        messages = history.messages()
        return Conversation(
            messages=messages,
            tool_use=self._tool_use(registry.available),
            listed_tools=registry.listed,
            template_options=self.context_management.template_options() | self.template_options(effort),
            continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            asks_for_reasoning=self.asks_for_reasoning,
            protocol_options=self._default_template_options(),
            attachments=history.attachments or [],
        )

    def reply(self, model: ServedModel, max_model_len: int) -> MessagesReply:
        constraint = None
        if not self.output_config.format:  # That is the newer name of `output_format`, and wins.
            constraint = self.output_format.constraint("output_format", is_strict=True)
        generation = self.chat_generation(self.conversation(model), constraint, model, max_model_len)
        return MessagesReply(generation, model, self.max_tokens and model.capped(self.max_tokens))

    def _default_template_options(self) -> Json:
        """In this protocol thinking is off, unless a field of any protocol speaks of it."""
        has_effort_or_reasoning = bool(self.reasoning_effort or self.reasoning.model_fields_set)
        enable_thinking = has_effort_or_reasoning or self.reasoning_limit() is not None
        return {"enable_thinking": enable_thinking}

    def _registry(self) -> ToolRegistry:
        custom_tools = [tool.to_tool() for tool in self.tools if tool.type == "custom"]
        has_hosted_search = any(tool.type.startswith("tool_search_tool_") for tool in self.tools)
        return ToolRegistry(custom_tools, [self.tool_choice.name], has_hosted_search)

    def _tool_use(self, tools: list[Tool]) -> ToolUse:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolUse(tools, "required", [choice.name], is_parallel=False)
        mode: ToolMode = "required" if choice.type == "any" else choice.type
        return ToolUse(tools, mode, is_parallel=self.parallel_tool_calls and not choice.disable_parallel_tool_use)
