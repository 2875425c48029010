"""OpenAI's completion and chat requests, checked and mapped onto a Generation."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from glm_ray.api.generation import Generation
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError, describe
from glm_ray.messages import MOST_TOP_LOGPROBS, Request, Sampling

_StopString = Annotated[str, Field(min_length=1, max_length=1024)]

# Fields that would change the result and are not implemented, with the values that change nothing.
# Any other unknown field is ignored.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    **{field: [1] for field in ("n", "best_of", "repetition_penalty")},
    **{field: [0] for field in ("presence_penalty", "frequency_penalty", "min_tokens")},
    **{field: [False] for field in ("echo", "continue_final_message", "use_beam_search")},
    **{field: [[]] for field in ("tools", "functions", "bad_words")},
    **{field: [] for field in ("prompt_logprobs", "reasoning_effort", "structured_outputs", "chat_template")},
    **{field: [] for field in ("allowed_token_ids", "truncate_prompt_tokens")},
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
    "logit_bias": [{}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
}


def _too_long(max_model_len: int, excess: str, param: str) -> RequestError:
    message = f"This model's maximum context length (max_model_len) is {max_model_len} tokens, but {excess}."
    return RequestError(message, 400, param, "context_length_exceeded")


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class StreamOptions(_Fields):
    include_usage: bool = False


class OpenAiRequest(_Fields):
    id_prefix: ClassVar[str]
    prompt_field: ClassVar[str]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[_StopString] = Field([], max_length=64)
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=64)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = False  # a chat template writes its own
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) and stop else stop or []

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise RequestError(f"Invalid request. {describe(error)}.", param=str(place[0]) if place else None) from None
        for field, value in (request.model_extra or {}).items():
            if value not in _NEUTRAL_VALUES.get(field, [value]):
                raise RequestError(
                    f"{field} is not supported: leave it out.", param=field, code="unsupported_parameter"
                )
        return request

    @property
    def num_logprobs(self) -> int | None:
        """How many alternatives to report for each token; None for no log-probabilities at all."""
        raise NotImplementedError

    def text_or_ids(self, model: ServedModel) -> str | list[int]:
        raise NotImplementedError

    def output_limit(self, room: int) -> tuple[str, int]:
        """The field that sets it, and its value. `room` is what the prompt leaves of the context."""
        raise NotImplementedError

    def generation(self, model: ServedModel, max_model_len: int) -> Generation:
        model.check_name(self.model)
        prompt = self._prompt_ids(model, max_model_len)
        room = max_model_len - len(prompt)
        if room < 1:
            raise _too_long(max_model_len, f"the prompt has {len(prompt)}, and leaves none", self.prompt_field)
        field, max_tokens = self.output_limit(room)
        if max_tokens > room:
            raise _too_long(max_model_len, f"the prompt has {len(prompt)} and {field} is {max_tokens}", field)
        stop_token_ids = self.stop_token_ids + ([] if self.ignore_eos else model.config.eos_token_ids)
        request_id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        request = Request(request_id, prompt, max_tokens, self._sampling(model), stop_token_ids)
        return Generation(request, self.stop, self.include_stop_str_in_output, self.skip_special_tokens, self.priority)

    def _prompt_ids(self, model: ServedModel, max_model_len: int) -> list[int]:
        prompt, vocab_size = self.text_or_ids(model), model.config.vocab_size
        if isinstance(prompt, str):
            if model.tokenizer.far_exceeds(prompt, max_model_len):
                raise _too_long(max_model_len, "the prompt has far more", self.prompt_field)
            prompt = model.tokenizer.encode(prompt, self.add_special_tokens)
        if not prompt:
            raise RequestError("The prompt is empty.", param=self.prompt_field)
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            outside = next(token for token in prompt if not 0 <= token < vocab_size)
            message = f"Token id {outside} is outside the vocabulary (0 to {vocab_size - 1})."
            raise RequestError(message, param=self.prompt_field)
        return prompt

    def _sampling(self, model: ServedModel) -> Sampling:
        given = self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        values = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0} | model.config.sampling_defaults | given
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        top_k = max(0, min(int(values["top_k"]), model.config.vocab_size))
        return Sampling(values["temperature"], values["top_p"], top_k, values["min_p"], seed, self.num_logprobs or 0)


class CompletionRequest(OpenAiRequest):
    id_prefix = "cmpl"
    prompt_field = "prompt"

    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    add_special_tokens: bool = True

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> str | list[int]:
        if isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt):
            if len(prompt) > 1:
                raise ValueError("lists of several prompts are not supported; send one per request")
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt)):
            return prompt
        raise ValueError("should be a string or a list of token ids")

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    def text_or_ids(self, model: ServedModel) -> str | list[int]:
        return self.prompt

    def output_limit(self, room: int) -> tuple[str, int]:
        return "max_tokens", self.max_tokens or min(16, room)


class _Function(_Fields):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Clients send a JSON string, and templates take an object."""
        return from_json(arguments or "{}") if isinstance(arguments, str) else arguments


class _ToolCall(_Fields):
    function: _Function


class ChatMessage(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""  # GLM's templates would print a null as "None"
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role in ("system", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @field_validator("role")
    @classmethod
    def _known_to_templates(cls, role: str) -> str:
        """They would drop a developer message without a word."""
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise ValueError(
                    f'this server takes text only, in parts like {{"type": "text", "text": "..."}}, not this {kind}'
                )
        return "".join(part["text"] for part in content)


class ChatRequest(OpenAiRequest):
    id_prefix = "chatcmpl"
    prompt_field = "messages"

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _logprobs_are_on(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def text_or_ids(self, model: ServedModel) -> str:
        if model.template is None:
            raise RequestError("This checkpoint has no chat template: use /v1/completions.", param="messages")
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return model.template.render(messages, self.add_generation_prompt, self.chat_template_kwargs)

    def output_limit(self, room: int) -> tuple[str, int]:
        if self.max_completion_tokens:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens or room
