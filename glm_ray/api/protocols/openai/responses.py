"""OpenAI's /v1/responses, without state: the request."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, field_validator

from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.history import History
from glm_ray.api.chat.tool_registry import ToolRegistry
from glm_ray.api.chat.tools import Tool, ToolUse
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_ECHOED_BYTES, MAX_MESSAGES, MAX_TOOLS
from glm_ray.api.protocols.chat_request import ChatLikeRequest
from glm_ray.api.protocols.content_parts import system_text
from glm_ray.api.protocols.fields import STRING_OR_OBJECT, ApiModel, FailFastList
from glm_ray.api.protocols.openai.responses_input import InputReader
from glm_ray.api.protocols.openai.responses_reply import ResponsesReply
from glm_ray.api.protocols.openai.responses_tools import TOOL_SEARCH, ToolEntry, ToolNames
from glm_ray.api.protocols.structured_outputs import ResponseFormat
from glm_ray.api.protocols.unsupported import Unsupported
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError

_STATELESS = "this server keeps no responses, so send the whole conversation as input"
_ECHOED_FIELDS = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
_TOOL_CHOICE_TYPES = ("auto", "none", "required", "function", "custom", "allowed_tools")


class _NamedTool(ApiModel):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    def tool_names(self, names: ToolNames) -> list[str]:
        if self.type == "namespace":
            return names.in_namespace(self.name)
        if self.type == TOOL_SEARCH:
            return [TOOL_SEARCH] if TOOL_SEARCH in names.client_tools else []
        return [names.name_in_prompt(self.namespace, self.name)] if self.name else []


class _ToolChoice(_NamedTool):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[_NamedTool] = Field(default=[], max_length=MAX_TOOLS)

    @field_validator("type")
    @classmethod
    def _is_no_hosted_tool(cls, kind: str) -> str:
        if kind not in _TOOL_CHOICE_TYPES:
            raise ValueError(f"{kind[:64]} can't be chosen here: use one of {', '.join(_TOOL_CHOICE_TYPES)}")
        return kind

    def allowed_names(self, names: ToolNames) -> list[str] | None:
        if self.type == "allowed_tools":
            # Each counts once, since a namespace may stand for a thousand names.
            distinct = {(tool.type, tool.namespace, tool.name): tool for tool in self.tools}
            return [name for tool in distinct.values() for name in tool.tool_names(names)]
        return [names.name_in_prompt(self.namespace, self.name)] if self.type in ("function", "custom") else None


class _CacheOptions(ApiModel):
    prewarm: bool = False


class _TextOptions(ApiModel):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesRequest(ChatLikeRequest):
    id_prefix = "resp_"
    prompt_field = "input"
    unsupported = ChatLikeRequest.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation"), Unsupported(_STATELESS)),
        **dict.fromkeys(
            ("max_tokens", "max_completion_tokens", "max_new_tokens"), Unsupported("use max_output_tokens")
        ),
        "prompt": Unsupported("this server stores no prompts, so use instructions and input"),
        "messages": Unsupported("use input"),
        "continue_final_message": Unsupported("use /v1/chat/completions", False),
        "add_generation_prompt": Unsupported("use /v1/chat/completions", True),
        "background": Unsupported("use stream, which is kept alive for as long as it takes", False),
        "response_format": Unsupported("use text.format", {"type": "text"}),
    }

    input: FailFastList[Json] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: FailFastList[ToolEntry] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[_ToolChoice, STRING_OR_OBJECT] = _ToolChoice(type="auto")
    text: _TextOptions = _TextOptions()
    include: FailFastList[str] = []
    metadata: Json = {}
    prompt_cache_options: _CacheOptions = _CacheOptions()

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("input")
    @classmethod
    def _needs_no_state(cls, items: list[Json]) -> list[Json]:
        if any(item.get("type") == "item_reference" or item.keys() == {"id"} for item in items):
            raise ValueError(f"item_reference is not supported: {_STATELESS}, with store: false")
        if items and items[-1].get("type") == "compaction_trigger":
            raise ValueError("compaction_trigger is not supported: ask for a summary in a message")
        return items

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("log-probabilities are not supported here: use /v1/chat/completions")
        return include

    @property
    def has_schemas(self) -> bool:
        is_in_input = any("tools" in item or item.get("type") == "configuration_update" for item in self.input)
        return bool(self.tools) or self.text.format.type != "text" or is_in_input or self.has_constraints

    def output_limit(self) -> int | None:
        return 0 if self.prompt_cache_options.prewarm else self.max_output_tokens

    def reply(self, model: ServedModel, max_model_len: int) -> ResponsesReply:
        history, names = History("input", model.why_no_images), ToolNames(self.tools)
        registry = self._registry(names)
        reader = InputReader(history, registry, names)
        if self.instructions:
            history.add_system(system_text(self.instructions))
        for item in self.input:
            reader.read(item)
        tool_use = self._tool_use(registry.available, names)
        conversation = Conversation(
            messages=history.messages(),
            tool_use=tool_use,
            listed_tools=registry.listed,
            template_options=self.template_options(reader.effort),
            asks_for_reasoning=self.asks_for_reasoning,
            attachments=history.attachments or [],
        )
        constraint = (reader.format or self.text.format).constraint("text")
        generation = self.chat_generation(conversation, constraint, model, max_model_len)
        return ResponsesReply(
            generation, model, names.client_tools, self._echoed_fields(), self.prompt_cache_options.prewarm
        )

    def _echoed_fields(self) -> Json:
        """Those that the reply repeats. They are encoded once, since a stream has them in several events."""
        choice = self.tool_choice.model_dump(exclude_unset=True)
        echoed = self.model_dump(include=_ECHOED_FIELDS) | {
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
            "tool_choice": choice if len(choice) > 1 else self.tool_choice.type,
            "text": {"format": self.text.format.model_dump(exclude_unset=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }
        encoded = {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in echoed.items()}
        if sum(map(len, encoded.values())) > MAX_ECHOED_BYTES:
            fields = "instructions, tools, text and metadata, which a stream repeats in several events,"
            raise RequestError(f"The {fields} are larger than {MAX_ECHOED_BYTES // 2**20} MiB together.", 413)
        return encoded

    def _registry(self, names: ToolNames) -> ToolRegistry:
        offered = [tool for entry in self.tools for tool in names.register(entry)]
        has_hosted_search = any(entry.type == TOOL_SEARCH and not entry.is_offered for entry in self.tools)
        return ToolRegistry(offered, self.tool_choice.allowed_names(names), has_hosted_search)

    def _tool_use(self, tools: list[Tool], names: ToolNames) -> ToolUse:
        choice = self.tool_choice
        if choice.type in ("function", "custom"):
            return ToolUse(tools, "required", choice.allowed_names(names), is_parallel=False)
        if choice.type == "none":
            return ToolUse(tools, "none")
        mode = "required" if choice.type == "required" else choice.mode
        return ToolUse(tools, mode, choice.allowed_names(names), self.parallel_tool_calls)
