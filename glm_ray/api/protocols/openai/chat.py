"""OpenAI's /v1/chat/completions: the request."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, model_validator

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.history import History
from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.chat.tools import Tool, ToolUse
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_MESSAGES, MAX_TOOLS
from glm_ray.api.protocols.chat_request import ChatLikeRequest
from glm_ray.api.protocols.content_parts import as_list, first_unreadable_type, string_at, system_text, text_of
from glm_ray.api.protocols.fields import STRING_OR_OBJECT, ApiModel, FailFastList
from glm_ray.api.protocols.openai.chat_reply import ChatReply
from glm_ray.api.protocols.openai.choices import ChoicesRequest
from glm_ray.api.protocols.openai.custom_tools import custom_arguments, custom_tool
from glm_ray.api.protocols.request import LogprobCounts
from glm_ray.api.protocols.unsupported import Unsupported
from glm_ray.api.served_model import ServedModel
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS

_REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
)
_REASONING_PART_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


def _reasoning_in(value: Any) -> str:
    """A string, or blocks that hold one, as Anthropic, OpenRouter, LiteLLM and others shape them."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_reasoning_in, value))
    if isinstance(value, dict):
        return _first_reasoning(value, ("thinking", "text", "content", "summary"))
    return ""


def _first_reasoning(fields: Json, keys: tuple[str, ...]) -> str:
    for key in keys:
        if key in fields and (reasoning := _reasoning_in(fields[key])):
            return reasoning
    return ""


class _CalledTool(ApiModel):
    name: str = ""
    arguments: Any = None
    input: Any = ""  # of a custom tool


class _ToolCall(ApiModel):
    id: str | int = ""
    function: _CalledTool = _CalledTool()
    custom: _CalledTool | None = None


class _Message(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    refusal: str = ""
    tool_calls: FailFastList[_ToolCall] = Field(default_factory=list)
    function_call: _CalledTool | None = None
    tool_call_id: str | int = ""

    def add_to(self, history: History, registry: ToolRegistry) -> None:
        """The roles developer and function become system and tool, since templates would silently drop them."""
        extras = {key: value for key, value in (self.model_extra or {}).items() if key not in _REASONING_KEYS}
        content, attachments = self.content, history.attachments
        if self.role in ("system", "developer"):
            history.add_system(system_text(content, attachments), extras)
        elif self.role == "user":
            history.add_user(text_of(content, attachments), first_unreadable_type(content, attachments), extras)
        elif self.role in ("tool", "function"):
            history.add_result(str(self.tool_call_id), text_of(content, attachments, registry), extras)
        else:
            history.begin_assistant(extras)
            self._add_answer(history)

    def _add_answer(self, history: History) -> None:
        """Gateways give the same reasoning under several keys, so only the first counts."""
        extra = self.model_extra or {}
        reasoning = _first_reasoning(extra, _REASONING_KEYS)
        if reasoning or "reasoning_content" in extra:
            history.add_reasoning(reasoning)
        parts = as_list(self.content)
        reasoning_in_parts = [_reasoning_in(part) for part in parts if string_at(part, "type") in _REASONING_PART_TYPES]
        are_repeated = "".join(reasoning_in_parts) == reasoning
        for part in parts:
            if string_at(part, "type") not in _REASONING_PART_TYPES:
                history.add_assistant_text(text_of(part, history.attachments))
            elif not are_repeated:
                history.add_reasoning(_reasoning_in(part))
        history.add_assistant_text(self.refusal)
        if self.function_call and self.function_call.name and not self.tool_calls:
            history.add_call("", self.function_call.name, self.function_call.arguments)
        for call in self.tool_calls:
            if call.custom:
                history.add_call(str(call.id), call.custom.name, custom_arguments(call.custom.input))
            else:
                history.add_call(str(call.id), call.function.name, call.function.arguments)


class _FunctionDefinition(ApiModel):
    name: str
    parameters: Json = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False


class _CustomDefinition(ApiModel):
    name: str
    description: str | None = None
    format: Json = Field(default_factory=dict)


class _NamedTool(ApiModel):
    type: Literal["function", "custom"] = "function"
    function: _FunctionDefinition | None = None
    custom: _CustomDefinition | None = None

    @model_validator(mode="after")
    def _has_field_for_its_type(self) -> Self:
        if hasattr(self, self.type) and not getattr(self, self.type):  # A tool_choice of "auto" needs no field.
            raise ValueError(f"one of type {self.type} needs {self.type}")
        return self

    @property
    def tool_name(self) -> str:
        return getattr(self, self.type).name


def _without_defer_loading(definition: Json) -> Json:
    return {key: value for key, value in definition.items() if key != "defer_loading"}


class _Tool(_NamedTool):
    defer_loading: bool = False
    _as_sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, values: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """The template prints it, so even the order of its keys is part of the prompt."""
        tool = validate(values)
        tool._as_sent = values
        return tool

    def to_tool(self) -> Tool:
        if self.type == "custom" and self.custom:
            grammar = self.custom.format.get("grammar")
            tool = custom_tool(self.custom.name, self.custom.description, grammar if isinstance(grammar, dict) else {})
            return replace(tool, is_deferred=self.defer_loading)
        assert self.function
        definition = _without_defer_loading(self._as_sent) | {
            "function": _without_defer_loading(self._as_sent["function"])
        }
        is_deferred = self.defer_loading or self.function.defer_loading
        return Tool(
            self.function.name, definition, self.function.parameters, self.function.strict, is_deferred=is_deferred
        )


class _AllowedTools(ApiModel):
    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[_NamedTool] = Field(max_length=MAX_TOOLS)


class _ToolChoice(_NamedTool):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: _AllowedTools | None = None

    @property
    def allowed_names(self) -> list[str] | None:
        if self.type == "allowed_tools" and self.allowed_tools:
            return [tool.tool_name for tool in self.allowed_tools.tools]
        return [self.tool_name] if self.type in ("function", "custom") else None


class ChatRequest(ChoicesRequest, ChatLikeRequest):
    id_prefix = "chatcmpl-"
    prompt_field = "messages"
    unsupported = ChoicesRequest.unsupported | {
        "audio": Unsupported("replies are text only, so leave it out"),
        "modalities": Unsupported('replies are text only, so send ["text"]', ["text"]),
        "web_search_options": Unsupported("offer a search as one of tools, and run it yourself"),
        "function_call": Unsupported("use tool_choice", "none", "auto"),
        "include_reasoning": Unsupported("pass over reasoning_content, or send reasoning_effort: none", True),
        "separate_reasoning": Unsupported("read reasoning_content, or use /v1/completions for the raw text", True),
    }

    messages: FailFastList[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: FailFastList[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[_ToolChoice, STRING_OR_OBJECT] = _ToolChoice(type="auto")
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        last_message = self.messages[-1]
        if last_message.role == "user" and not isinstance(last_message.content, str | list):
            raise ValueError("the last of messages needs content, as a string or a list of parts")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt can't both be true")
        return self

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools) or self.response_format.type != "text" or self.has_constraints

    def logprob_counts(self) -> LogprobCounts:
        return LogprobCounts(output=self.top_logprobs, prompt=self.prompt_logprobs)

    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def conversation(self, model: ServedModel) -> Conversation:
        history = History("messages", model.why_no_images)
        registry = ToolRegistry([tool.to_tool() for tool in self.tools], self.tool_choice.allowed_names)
        for message in self.messages:
            message.add_to(history, registry)
        tool_use = self._tool_use(registry.available)
        return Conversation(
            messages=history.messages(),
            tool_use=tool_use,
            listed_tools=registry.listed,
            template_options=self.template_options(),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            asks_for_reasoning=self.asks_for_reasoning,
            attachments=history.attachments or [],
        )

    def reply(self, model: ServedModel, max_model_len: int) -> ChatReply:
        conversation = self.conversation(model)
        constraint = self.response_format.constraint("response_format")
        generation = self.chat_generation(conversation, constraint, model, max_model_len)
        custom_tool_names = {tool.tool_name for tool in self.tools if tool.type == "custom"}
        return ChatReply(self, generation, model, self.logprobs, custom_tool_names)

    def _tool_use(self, tools: list[Tool]) -> ToolUse:
        choice, is_parallel = self.tool_choice, self.parallel_tool_calls
        if choice.type == "function" or choice.type == "custom":
            return ToolUse(tools, "required", choice.allowed_names, is_parallel=False)
        if choice.type == "allowed_tools":
            assert choice.allowed_tools
            return ToolUse(tools, choice.allowed_tools.mode, choice.allowed_names, is_parallel)
        return ToolUse(tools, choice.type, is_parallel=is_parallel)
