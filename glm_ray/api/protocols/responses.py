"""OpenAI's /v1/responses, without state: the request."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from glm_ray.api.conversation import Conversation, call, without_billing_line
from glm_ray.api.limits import MOST_MESSAGES, MOST_TOOLS
from glm_ray.api.protocols.asked import Asked
from glm_ray.api.protocols.fields import Fields, Many
from glm_ray.api.protocols.options import Format, Reasoning
from glm_ray.api.protocols.parts import Arguments, ResultText, Text
from glm_ray.api.protocols.responses_reply import FREE_TEXT_KEY, Callee, ResponsesReply
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tools import Json, Tool, ToolUse

_STATELESS = "this server keeps no responses, so send the whole conversation as input"
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools"}


class _Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class _Call(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Arguments = {}
    input: str = ""


class _Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: ResultText


class _Part(Fields):
    text: str


class _Thought(Fields):
    type: Literal["reasoning"]
    content: Many[_Part] = []
    summary: Many[_Part] = []


class _Function(Fields):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}

    @field_validator("type")
    @classmethod
    def _can_be_offered_or_is_hosted(cls, kind: str) -> str:
        if kind not in ("function", "custom", "namespace") and not kind.startswith(_HOSTED_TOOLS):
            raise ValueError(f"GLM doesn't know the tool {kind[:64]}: describe it as a function instead")
        return kind

    def internal(self, name: str, preface: str | None) -> Tool:
        """GLM knows only functions, so a custom tool becomes one of a single string."""
        description = "\n\n".join(filter(None, [preface, self.description])) or None
        if self.type == "function":
            return Tool.of(name, description, self.parameters, self.strict)
        text = {"type": "string"}
        if syntax := self.format.get("definition"):
            text["description"] = f"Must follow this {self.format.get('syntax')} grammar:\n{syntax}"
        parameters = {"type": "object", "properties": {FREE_TEXT_KEY: text}, "required": [FREE_TEXT_KEY]}
        return Tool.of(name, description, parameters, is_strict=False)


class _Tool(_Function):
    tools: Many[_Function] = Field([], max_length=MOST_TOOLS)


class _Named(Fields):
    name: str = ""
    namespace: str | None = None


class _ToolChoice(_Named):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[_Named] = Field(default=[], max_length=MOST_TOOLS)


class _TextOptions(Fields):
    format: Format = Format(type="text")


class ResponsesRequest(Asked):
    id_prefix = "resp_"
    prompt_field = "input"
    neutral_values = Asked.neutral_values | {
        **{field: [] for field in ("previous_response_id", "conversation", "prompt", "messages")},
        "background": [False],
        "truncation": ["disabled"],
    }
    advice = {
        **dict.fromkeys(("previous_response_id", "conversation"), _STATELESS),
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "use max_output_tokens"),
        "messages": "use input",
        "response_format": "use text.format",
    }

    input: Many[Annotated[_Message | _Call | _Output | _Thought, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MOST_MESSAGES
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: _TextOptions = _TextOptions()
    include: Many[str] = []
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if not isinstance(items, list):
            return items
        if any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items):
            raise ValueError(f"item_reference is not supported: {_STATELESS}, with store: false")
        return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _word_or_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("log-probabilities are not supported here: use /v1/chat/completions")
        return include

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools) or self.text.format.type != "text"

    def output_limit(self, room: int) -> tuple[str, int]:
        return "max_output_tokens", self.max_output_tokens or room

    def reply(self, model: ServedModel, max_model_len: int) -> ResponsesReply:
        conversation = Conversation(
            self._messages(), self._tool_use(), self.reasoning.options() | self.chat_template_kwargs
        )
        generation = self.converse(conversation, self.text.format.shape("text"), model, max_model_len)
        callees = {
            self._name(space and space.name, tool.name): Callee(tool.name, space and space.name, tool.type == "custom")
            for space, tool in self._offered()
        }
        choice = self.tool_choice.model_dump(exclude_unset=True)
        echoed = self.model_dump(include=_ECHOED) | self.model_dump(include={"tools"}, exclude_unset=True)
        echoed["tool_choice"] = choice if len(choice) > 1 else self.tool_choice.type
        echoed["text"] = {"format": self.text.format.model_dump(exclude_unset=True)}
        echoed["reasoning"] = {"effort": self.reasoning.effort, "summary": None}
        return ResponsesReply(generation, model, callees, echoed)

    def _offered(self) -> Iterator[tuple[Any, _Function]]:
        """Each with its namespace, or None. Hosted tools are skipped: nothing here could run them."""
        for tool in self.tools:
            members = [(tool, each) for each in tool.tools] if tool.type == "namespace" else [(None, tool)]
            yield from ((space, each) for space, each in members if each.type in ("function", "custom"))

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(tool.name for _, tool in self._offered())

    def _name(self, namespace: str | None, name: str) -> str:
        """As the model knows it: with its namespace only if another tool has the same."""
        return f"{namespace}.{name}" if namespace and self._name_counts[name] > 1 else name

    def _tool_use(self) -> ToolUse:
        tools = [
            tool.internal(
                self._name(space and space.name, tool.name),
                space and f"Part of {space.name}. {space.description or ''}".strip(),
            )
            for space, tool in self._offered()
        ]
        choice = self.tool_choice
        if choice.type == "function" or choice.type == "custom":
            return ToolUse(tools, "required", [self._name(choice.namespace, choice.name)], is_parallel=False)
        if choice.type == "allowed_tools":
            allowed = [self._name(each.namespace, each.name) for each in choice.tools if each.name]
            return ToolUse(tools, choice.mode, allowed, self.parallel_tool_calls)
        return ToolUse(tools, choice.type, None, self.parallel_tool_calls)

    def _messages(self) -> list[Json]:
        """The reasoning, text and calls of one turn are items of their own, and become one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn(*not_yet: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, not_yet)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            match item:
                case _Thought():
                    text = "".join(part.text for part in item.content or item.summary)
                    own = turn("content", "tool_calls")
                    own["reasoning_content"] = own.get("reasoning_content", "") + text
                case _Call():
                    arguments = item.arguments if item.type == "function_call" else {FREE_TEXT_KEY: item.input}
                    made = call(item.call_id, self._name(item.namespace, item.name), arguments)
                    turn().setdefault("tool_calls", []).append(made)
                case _Output():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
                case _Message(role="assistant"):
                    turn()["content"] += item.content
                case _Message():
                    messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        for message in messages:
            if message["role"] == "system":
                message["content"] = without_billing_line(message["content"])
        return messages
