"""OpenAI's /v1/chat/completions: the request."""

from typing import Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from glm_ray.api.conversation import Conversation, effort_options, without_billing_line
from glm_ray.api.limits import MOST_MESSAGES, MOST_TOOLS
from glm_ray.api.protocols.chat_reply import ChatReply
from glm_ray.api.protocols.choices import ChoicesRequest
from glm_ray.api.protocols.fields import Fields, Many
from glm_ray.api.protocols.options import Effort, Reasoning
from glm_ray.api.protocols.parts import Arguments, Text, result_text
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tools import Json, Tool, ToolUse
from glm_ray.messages import MOST_TOP_LOGPROBS

_REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
)
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


def _reasoning_in(value: Any) -> str:
    """A string, or blocks that hold one, as Anthropic, OpenRouter, LiteLLM and others shape them."""
    if isinstance(value, dict):
        return next(filter(None, (_reasoning_in(value.get(key)) for key in ("thinking", "text", "content"))), "")
    return "".join(map(_reasoning_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


class _Called(Fields):
    name: str
    arguments: Arguments = {}


class _ToolCall(Fields):
    function: _Called


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""  # GLM's templates would print a null as "None"
    reasoning_content: str | None = None
    tool_calls: Many[_ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_parts(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("role") == "tool":
            return values | {"content": result_text(values.get("content"))}
        if not isinstance(values, dict) or values.get("role") != "assistant":
            return values
        if values.get("function_call"):
            raise ValueError("function_call is not supported: use tool_calls")
        places = [values.get(key) for key in _REASONING_KEYS]
        if isinstance(parts := values.get("content"), list):
            places.append(list(filter(_is_reasoning, parts)))
            values = values | {"content": [part for part in parts if not _is_reasoning(part)]}
        reasoning = next(filter(None, map(_reasoning_in, places)), None)
        return values | {"reasoning_content": reasoning} if reasoning else values

    @model_validator(mode="after")
    def _as_templates_know_it(self) -> Self:
        """They would drop a developer message without a word."""
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role in ("system", "developer"):
            self.role, self.content = "system", without_billing_line(self.content)
        return self


class _Function(Fields):
    name: str
    parameters: Json = {}
    strict: bool = False


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function
    _as_sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, values: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """The template prints it, so even the order of its keys is part of the prompt."""
        tool = validate(values)
        tool._as_sent = values
        return tool

    def internal(self) -> Tool:
        return Tool(self.function.name, self._as_sent, self.function.parameters, self.function.strict)


class _Named(Fields):
    function: _Function


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[_Named] = Field(max_length=MOST_TOOLS)


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None

    @model_validator(mode="after")
    def _says_which(self) -> Self:
        if not getattr(self, self.type, True):
            raise ValueError(f"one of type {self.type} needs {self.type}")
        return self


class _Thinking(Fields):
    """Z.ai's own field."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    clear_thinking: bool | None = None

    def options(self) -> Json:
        return self.model_dump(include={"clear_thinking"}, exclude_none=True) | (
            {"enable_thinking": self.type != "disabled"} if self.type else {}
        )


class ChatRequest(ChoicesRequest):
    id_prefix = "chatcmpl-"
    prompt_field = "messages"
    neutral_values = ChoicesRequest.neutral_values | {
        **{field: [] for field in ("audio", "web_search_options")},
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "include_reasoning": [True],
    }
    advice = {"functions": "use tools", "function_call": "use tool_choice"}

    messages: Many[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    tools: Many[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: _Thinking = _Thinking()
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _word_or_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt can't both be true")
        return self

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools) or self.response_format.type != "text"

    def alternatives(self) -> tuple[int, int | None]:
        return self.top_logprobs, self.prompt_logprobs

    def output_limit(self, room: int) -> tuple[str, int]:
        if self.max_completion_tokens:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens or room

    def conversation(self) -> Conversation:
        options = self.model_dump(include={"enable_thinking"}, exclude_none=True) | self.thinking.options()
        options |= self.reasoning.options() | effort_options(self.reasoning_effort) | self.chat_template_kwargs
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        prompts = self.add_generation_prompt is not False
        return Conversation(messages, self._tool_use(), options, prompts, self.continue_final_message)

    def reply(self, model: ServedModel, max_model_len: int) -> ChatReply:
        generation = self.converse(
            self.conversation(), self.response_format.shape("response_format"), model, max_model_len
        )
        return ChatReply(self, generation, model, self.logprobs)

    def _tool_use(self) -> ToolUse:
        tools, is_parallel = [tool.internal() for tool in self.tools], self.parallel_tool_calls
        match self.tool_choice:
            case _ToolChoice(type="function", function=_Function(name=name)):
                return ToolUse(tools, "required", [name], is_parallel=False)
            case _ToolChoice(type="allowed_tools", allowed_tools=_Allowed(mode=mode, tools=allowed)):
                return ToolUse(tools, mode, [tool.function.name for tool in allowed], is_parallel)
            case _ToolChoice(type="none" | "required" as fixed):
                return ToolUse(tools, fixed, None, is_parallel)
        return ToolUse(tools, "auto", None, is_parallel)
