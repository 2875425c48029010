"""What all generating requests share: sampling fields, and the way from prompts to a Generation."""

import hashlib
import math
import secrets
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from glm_ray.api import limits
from glm_ray.api.chat.conversation import Conversation
from glm_ray.api.chat.tags import CALL
from glm_ray.api.chat.thinking import thinking_budget
from glm_ray.api.generation import Generation
from glm_ray.api.grammars.grammar import Shape, constrain
from glm_ray.api.protocols.constraints import ConstraintFields
from glm_ray.api.protocols.fields import FailFastList, RequestBody
from glm_ray.api.protocols.reply import Reply
from glm_ray.api.protocols.unsupported import UNSUPPORTED, Unsupported
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.errors import PromptTooLongError, RequestError
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling, ThinkingBudget


def _one_or_many(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


def _not_too_many(bias: Any) -> Any:
    if isinstance(bias, dict) and len(bias) > limits.MAX_BIASED_TOKENS:
        raise ValueError(f"should have at most {limits.MAX_BIASED_TOKENS} tokens")
    return bias


_StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]
_Stops = Annotated[FailFastList[_StopString], Field(max_length=limits.MAX_STOPS), BeforeValidator(_one_or_many)]


def check_vocabulary(token_ids: list[int], model: ServedModel, param: str) -> None:
    vocab_size = model.config.vocab_size
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        outside = next(token for token in token_ids if not 0 <= token < vocab_size)
        message = f"In {param}, token id {outside} is outside the vocabulary (0 to {vocab_size - 1})."
        raise RequestError(message, param=param)


def salt_for(owner: bytes, cache_salt: str) -> bytes:
    """Not SHA-256, which makes the pages' keys: a chosen salt could then pass for the key of another's page."""
    return hashlib.blake2b(cache_salt.encode(), key=owner, digest_size=32).digest()


class ApiRequest(RequestBody, ConstraintFields):
    id_prefix: ClassVar[str]
    prompt_field: ClassVar[str]
    unsupported: ClassVar[dict[str, Unsupported]] = UNSUPPORTED  # any other unknown field is ignored

    temperature: float | None = Field(None, ge=0, le=100)
    do_sample: bool = True  # Z.ai's
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_not_too_many)] = {}
    min_tokens: int = Field(0, ge=0)
    stop: _Stops = []
    stop_sequences: _Stops = []  # Anthropic's name
    stop_token_ids: FailFastList[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=limits.MAX_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = False  # a chat template writes its own
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", min_length=1)
    stream: bool = False

    _salt: bytes = b""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: dict[str, Any]) -> dict[str, Any]:
        for field, rule in cls.unsupported.items():
            if values.get(field) not in rule.neutral_values and field not in cls.model_fields:
                raise RequestError(f"{field} is not supported: {rule.advice}.", 400, field, "unsupported_parameter")
        return values

    def keep_cache_for(self, owner: bytes) -> None:
        self._salt = salt_for(owner, self.cache_salt)

    @property
    def has_schemas(self) -> bool:
        """If so, even a small body may take long to prepare."""
        raise NotImplementedError

    @property
    def is_light(self) -> bool:
        """Whether it has one choice, and nothing to tokenise."""
        return False

    def reply(self, model: ServedModel, max_model_len: int) -> Reply:
        """Checks all that depends on the model. The reply holds the Generation that it is waiting for."""
        raise NotImplementedError

    def output_limit(self) -> int | None:
        """A cap, which the end of the context may come before."""
        raise NotImplementedError

    def reasoning_limit(self) -> int | None:
        return None

    def choices_per_prompt(self) -> int:
        return 1

    def alternatives(self) -> tuple[int, int | None]:
        """How many to find for each token of the output, and of the prompt if that is scored."""
        return 0, None

    def encode(self, prompt: str | list[int], model: ServedModel, max_tokens: int) -> list[int]:
        are_ids_known = isinstance(prompt, str) and model.tokenizer.highest_id < model.config.vocab_size
        if isinstance(prompt, str):
            try:  # past the context, since a client sizes its compaction by the exact excess
                prompt = model.tokenizer.encode(prompt, self.add_special_tokens, 2 * max_tokens, self._salt)
            except TooManyTokensError as error:
                raise PromptTooLongError(error.at_least, max_tokens, self.prompt_field) from None
        if not prompt:
            raise RequestError("The prompt is empty.", param=self.prompt_field)
        if not are_ids_known:
            check_vocabulary(prompt, model, self.prompt_field)
        return prompt

    def chat_generation(
        self, conversation: Conversation, shape: Shape | None, model: ServedModel, max_model_len: int
    ) -> Generation:
        model.check_name(self.model)
        (text, opening), use = conversation.render(model), conversation.use
        prompt, shape = self.encode(text, model, max_model_len), self.only_constraint(shape)
        if opening == "continuing" and (shape or use.mode == "required"):
            field = shape.field if shape else "tool_choice"
            raise RequestError(f"{field} can't hold for an answer that has begun: leave out one of them.", param=field)
        grammar, tools = constrain(model, opening, use, shape, self._salt)
        call_id = model.tokenizer.tag_ids.get(CALL) if use.tools and not tools else None
        budget = thinking_budget(model, opening, self.reasoning_limit(), may_call=bool(tools))
        generation = self.generation([prompt], model, max_model_len, grammar, call_id, budget)
        is_verbatim = bool(shape and shape.is_verbatim)
        return replace(generation, opening=opening, tools=tools, is_parallel=use.is_parallel, is_verbatim=is_verbatim)

    def generation(
        self,
        prompts: list[list[int]],
        model: ServedModel,
        max_model_len: int,
        grammar: str | None,
        banned_id: int | None = None,
        budget: ThinkingBudget | None = None,
    ) -> Generation:
        n, (top_logprobs, prompt_logprobs) = self.choices_per_prompt(), self.alternatives()
        if (prompt_tokens := n * sum(map(len, prompts))) > limits.MAX_PROMPT_TOKENS:
            message = f"The prompts times n make {prompt_tokens} tokens, and the most is {limits.MAX_PROMPT_TOKENS}."
            raise RequestError(message, param="n")
        if prompt_logprobs is not None:
            count, most = prompt_tokens * (1 + prompt_logprobs), limits.MAX_PROMPT_LOGPROBS
            if count > most:
                message = f"This asks for {count} prompt log-probabilities, and the most is {most}."
                raise RequestError(message, param="prompt_logprobs")
        end_ids = model.config.eos_token_ids if self.prompt_field == "prompt" and not grammar else model.chat_stop_ids
        stop_token_ids = self.stop_token_ids + ([] if self.ignore_eos else end_ids)
        check_vocabulary(list(self.logit_bias), model, "logit_bias")
        bias = self.logit_bias | ({} if banned_id is None else {banned_id: -math.inf})
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        logits_processing = LogitsProcessing(
            *penalties, bias, self.min_tokens if stop_token_ids else 0, grammar, budget
        )
        options = (
            stop_token_ids,
            None if logits_processing == LogitsProcessing() else logits_processing,
            prompt_logprobs,
        )

        reply_id, choices = self.id_prefix + secrets.token_hex(16), list[Request]()
        for prompt in prompts:
            max_tokens = self._max_tokens(len(prompt), max_model_len)
            for index in range(n):
                request_id = f"{reply_id}-{len(choices)}" if choices else reply_id
                sampling = self._sampling(model, index, top_logprobs)
                choices.append(Request(request_id, prompt, max_tokens, sampling, *options, cache_salt=self._salt))
        stop = self.stop_sequences or self.stop
        text_options = self.include_stop_str_in_output, self.skip_special_tokens
        return Generation(reply_id, choices, n, stop, self.min_tokens, *text_options, self.priority)

    def _max_tokens(self, prompt_tokens: int, max_model_len: int) -> int:
        if (room := max_model_len - prompt_tokens) < 1:
            raise PromptTooLongError(prompt_tokens, max_model_len, self.prompt_field)
        limit = self.output_limit()
        max_tokens = room if limit is None else max(1, min(limit, room))  # the engine always samples
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens}, but max_tokens and the context allow {max_tokens}."
            raise RequestError(message, param="min_tokens")
        return max_tokens

    def _sampling(self, model: ServedModel, choice: int, top_logprobs: int) -> Sampling:
        given = self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        values = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0} | model.config.sampling_defaults | given
        seed = secrets.randbits(64) if self.seed is None else (self.seed + choice) % 2**64
        top_k = max(0, min(int(values["top_k"]), model.config.vocab_size))
        temperature = values["temperature"] if values["top_p"] and self.do_sample else 0.0
        return Sampling(temperature, values["top_p"], top_k, values["min_p"], seed, top_logprobs)
