"""Anthropic's /v1/messages: the request."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from glm_ray.api.conversation import Conversation, call, effort_options, without_billing_line
from glm_ray.api.limits import MOST_MESSAGES, MOST_TOOLS
from glm_ray.api.protocols.asked import Asked, Stops
from glm_ray.api.protocols.fields import Fields, Many
from glm_ray.api.protocols.messages_reply import MessagesReply
from glm_ray.api.protocols.options import Effort, Format
from glm_ray.api.protocols.parts import Arguments, ResultText, document_text
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tools import Json, Tool, ToolUse
from glm_ray.errors import RequestError

_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


def _as_blocks(content: Any) -> Any:
    if isinstance(content, list):
        return [
            block if (text := document_text(block)) is None else {"type": "text", "text": text} for block in content
        ]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Use(Fields):
    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: Arguments = {}


class _Result(Fields):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: ResultText = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        """Templates have no mark for a failure."""
        return f"[The tool failed.]\n{self.content}".rstrip("\n") if self.is_error else self.content


_Block = Annotated[_Text | _Thought | _Use | _Result, Field(discriminator="type")]


def _system(blocks: list[_Text]) -> list[Json]:
    text = "".join(without_billing_line(block.text) for block in blocks)
    return [{"role": "system", "content": text}] if text else []


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_Block], BeforeValidator(_as_blocks)]

    def in_chat_form(self) -> list[Json]:
        """A system message stays where it is: moving it to the front would change the cached prefix."""
        own = {"user": (_Text, _Result), "assistant": (_Text, _Thought, _Use), "system": (_Text,)}[self.role]
        if stray := next((block for block in self.content if not isinstance(block, own)), None):
            raise RequestError(f"In messages, one of role {self.role} can't hold a {stray.type}.", param="messages")
        texts = [block for block in self.content if isinstance(block, _Text)]
        if self.role == "system":
            return _system(texts)
        message: Json = {"role": self.role, "content": "".join(block.text for block in texts)}
        if thoughts := [block.thinking for block in self.content if isinstance(block, _Thought)]:
            message["reasoning_content"] = "".join(thoughts)
        if uses := [block for block in self.content if isinstance(block, _Use)]:
            message["tool_calls"] = [call(use.id, use.name, use.input) for use in uses]
        results = [block for block in self.content if isinstance(block, _Result)]
        answers = [{"role": "tool", "tool_call_id": each.tool_use_id, "content": each.text} for each in results]
        return answers if answers and not message["content"] else [*answers, message]


class _Tool(Fields):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False

    @field_validator("type")
    @classmethod
    def _has_a_schema_or_is_hosted(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith(_HOSTED_TOOLS):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it with an input_schema instead")
        return kind


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class MessagesRequest(Asked):
    id_prefix = "msg_"
    prompt_field = "messages"
    neutral_values = Asked.neutral_values | {"mcp_servers": [[]], "container": [], "thread": []}
    advice = {"thread": "this server keeps no history, so send the whole conversation as messages"}

    messages: Many[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[Many[_Text], BeforeValidator(_as_blocks)] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    tools: Many[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format = Format(type="text")
    chat_template_kwargs: Json = {}

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools) or (self.output_config.format or self.output_format).type != "text"

    def output_limit(self, room: int) -> tuple[str, int]:
        """Clients of this protocol always name a limit, and expect a reply even if the context ends before it."""
        return "max_tokens", min(self.max_tokens or room, room)

    def conversation(self) -> Conversation:
        messages = _system(self.system) + [each for message in self.messages for each in message.in_chat_form()]
        if not messages:
            raise RequestError("The messages are empty.", param="messages")
        options = {"enable_thinking": self.thinking.type != "disabled"} | effort_options(self.output_config.effort)
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Conversation(messages, self._tool_use(), options | self.chat_template_kwargs, True, is_begun)

    def reply(self, model: ServedModel, max_model_len: int) -> MessagesReply:
        field = "output_config" if self.output_config.format else "output_format"
        shape = (self.output_config.format or self.output_format).shape(field, is_strict=True)
        generation = self.converse(self.conversation(), shape, model, max_model_len)
        is_clamped = generation.choices[0].max_tokens < (self.max_tokens or 0)
        return MessagesReply(replace(generation, stop=self.stop_sequences or self.stop), model, is_clamped)

    def _tool_use(self) -> ToolUse:
        own = (tool for tool in self.tools if tool.type == "custom")
        tools = [Tool.of(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own]
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolUse(tools, "required", [choice.name], is_parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if choice.type == "any" else choice.type
        return ToolUse(tools, mode, None, not choice.disable_parallel_tool_use)
