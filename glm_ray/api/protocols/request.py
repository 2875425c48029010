"""What all generating requests share: sampling fields, and the way from prompts to a Generation."""

import hashlib
import math
import secrets
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from glm_ray.api import limits
from glm_ray.api.generation import Generation
from glm_ray.api.images.files import RequestImages
from glm_ray.api.protocols.fields import FailFastList, RequestBody
from glm_ray.api.protocols.reply import Reply
from glm_ray.api.protocols.structured_outputs import ConstraintFields
from glm_ray.api.protocols.unsupported import UNSUPPORTED, Unsupported
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import TooManyTokensError
from glm_ray.config.api_settings import SamplingFields
from glm_ray.errors import PromptTooLongError, RequestError
from glm_ray.ipc.requests import LogitsProcessing, Request, Sampling, ThinkingBudget

_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_PENALTY_DEFAULTS = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
_NO_LOGITS_PROCESSING = LogitsProcessing()


def _as_list_without_empty(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _check_bias_length(bias: Any) -> Any:
    """It runs before the entries are validated, which would take long for a million bad ones."""
    if isinstance(bias, dict) and len(bias) > limits.MAX_BIASED_TOKENS:
        raise ValueError(f"should have at most {limits.MAX_BIASED_TOKENS} tokens")
    return bias


_StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    FailFastList[_StopString], Field(max_length=limits.MAX_STOPS), BeforeValidator(_as_list_without_empty)
]
_LogitBias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_check_bias_length)]


class LogprobCounts(NamedTuple):
    """How many top log-probabilities to find for each token."""

    output: int = 0
    prompt: int | None = None  # None if the prompt is not scored


def check_vocabulary(token_ids: list[int], model: ServedModel, param: str) -> None:
    vocab_size = model.config.vocab_size
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        outside = next(token for token in token_ids if not 0 <= token < vocab_size)
        message = f"In {param}, token id {outside} is outside the vocabulary (0 to {vocab_size - 1})."
        raise RequestError(message, param=param)


def salt_for(owner: bytes, cache_salt: str) -> bytes:
    """Combines the digest of an API key with a request's `cache_salt`.

    It is not SHA-256, which makes the pages' keys: a chosen salt could then pass for the key of another's page.
    """
    return hashlib.blake2b(cache_salt.encode(), key=owner, digest_size=32).digest()


class ApiRequest(RequestBody, ConstraintFields, SamplingFields):
    """The base of the four generating routes' requests."""

    id_prefix: ClassVar[str]
    prompt_field: ClassVar[str]  # the name that errors about the prompt give it
    unsupported: ClassVar[dict[str, Unsupported]] = UNSUPPORTED  # Any other unknown field is ignored.

    do_sample: bool = True  # Z.ai's
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: _LogitBias = {}
    min_tokens: int = Field(0, ge=0)
    stop: _Stops = []
    stop_sequences: _Stops = []  # Anthropic's name
    stop_token_ids: FailFastList[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=limits.MAX_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = False  # A chat template writes its own.
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", min_length=1)
    stream: bool = False

    _salt: bytes = b""
    _key: bytes = b""
    _request_id: str = ""
    _images: RequestImages | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: dict[str, Any]) -> dict[str, Any]:
        for field, rule in cls.unsupported.items():
            if values.get(field) not in rule.neutral_values and field not in cls.model_fields:
                raise RequestError(f"{field} is not supported: {rule.advice}.", 400, field, "unsupported_parameter")
        return values

    def keep_cache_for(self, owner: bytes) -> None:
        """It will share caches only with requests of the same `owner` and `cache_salt`. Call it before `reply`."""
        self._salt = salt_for(owner, self.cache_salt)

    def schedule_as(self, key: bytes) -> None:
        """It will count against this key's share of the deployment. Call it before `reply`."""
        self._key = key

    def identify_as(self, request_id: str) -> None:
        """Its reply's id will be the protocol's prefix and this. Call it before `reply`."""
        self._request_id = request_id

    def keep_images_in(self, images: RequestImages) -> None:
        """Call it before `reply`, which raises UnseenImagesError for files that have not been decoded."""
        self._images = images

    @property
    def has_schemas(self) -> bool:
        """If so, even a small body may take long to prepare."""
        raise NotImplementedError

    @property
    def is_light(self) -> bool:
        """Whether it has one choice, and nothing to tokenise."""
        return False

    def reply(self, model: ServedModel, max_model_len: int) -> Reply:
        """Tokenises, and checks all that depends on the model. The reply holds the Generation that it waits for."""
        raise NotImplementedError

    def output_limit(self) -> int | None:
        """The protocol's `max_tokens`. It is only a cap: the context may end sooner."""
        raise NotImplementedError

    def end_token_ids(self, model: ServedModel, has_grammar: bool) -> list[int]:
        """The tokens that end the output unless `ignore_eos` is set."""
        return model.chat_stop_ids

    def choices_per_prompt(self) -> int:
        return 1

    def logprob_counts(self) -> LogprobCounts:
        return LogprobCounts()

    def prompt_token_ids(self, prompt: str | list[int], model: ServedModel, max_model_len: int) -> list[int]:
        if isinstance(prompt, str):
            # It is tokenised well past the context, since a client sizes its compaction by the exact excess.
            try:
                token_ids = model.tokenizer.encode(prompt, self.add_special_tokens, 2 * max_model_len, self._salt)
            except TooManyTokensError as error:
                raise PromptTooLongError(error.at_least, max_model_len, self.prompt_field) from None
        else:
            token_ids = prompt
        if not token_ids:
            raise RequestError("The prompt is empty.", param=self.prompt_field)
        if not isinstance(prompt, str) or model.tokenizer.highest_id >= model.config.vocab_size:
            check_vocabulary(token_ids, model, self.prompt_field)
        return token_ids

    def generation(
        self,
        prompts: list[list[int]],
        model: ServedModel,
        max_model_len: int,
        grammar: str | None,
        banned_token_id: int | None = None,
        thinking_budget: ThinkingBudget | None = None,
    ) -> Generation:
        n, logprob_counts = self.choices_per_prompt(), self.logprob_counts()
        _check_prompt_totals(n * sum(map(len, prompts)), logprob_counts)
        stop_token_ids = list(self.stop_token_ids)
        if not self.ignore_eos:
            stop_token_ids += self.end_token_ids(model, has_grammar=bool(grammar))
        penalties = self._requested_or_default(_PENALTY_DEFAULTS, model)
        logits_processing = LogitsProcessing(
            presence_penalty=penalties["presence_penalty"],
            frequency_penalty=penalties["frequency_penalty"],
            repetition_penalty=penalties["repetition_penalty"],
            logit_bias=self._logit_bias(model, banned_token_id),
            min_tokens=self.min_tokens if stop_token_ids else 0,  # All that the engine does for it is to ban those.
            grammar=grammar,
            thinking_budget=thinking_budget,
        )

        unique_id = self.id_prefix + secrets.token_hex(16)
        choices: list[Request] = []
        for prompt in prompts:
            max_tokens = self._max_tokens(len(prompt), model, max_model_len)
            for index_in_prompt in range(n):
                request = Request(
                    id=f"{unique_id}-{len(choices)}" if choices else unique_id,
                    prompt=prompt,
                    max_tokens=max_tokens,
                    sampling=self._sampling(model, index_in_prompt, logprob_counts.output),
                    stop_token_ids=stop_token_ids,
                    logits_processing=None if logits_processing == _NO_LOGITS_PROCESSING else logits_processing,
                    prompt_logprobs=logprob_counts.prompt,
                    cache_salt=self._salt,
                    key=self._key,
                    priority=self.priority,
                )
                choices.append(request)
        return Generation(
            id=self.id_prefix + self._request_id if self._request_id else unique_id,
            choices=choices,
            n=n,
            stop=self.stop_sequences or self.stop,
            min_tokens=self.min_tokens,
            include_stop_in_text=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _logit_bias(self, model: ServedModel, banned_token_id: int | None) -> dict[int, float]:
        check_vocabulary(list(self.logit_bias), model, "logit_bias")
        if banned_token_id is None:
            return self.logit_bias
        return self.logit_bias | {banned_token_id: -math.inf}

    def _max_tokens(self, prompt_tokens: int, model: ServedModel, max_model_len: int) -> int:
        max_tokens = max_model_len - prompt_tokens
        if max_tokens < 1:
            raise PromptTooLongError(prompt_tokens, max_model_len, self.prompt_field)
        if (limit := self.output_limit()) is not None:
            max_tokens = min(max_tokens, max(1, limit))  # The engine always samples a token.
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens}, but max_tokens and the context allow {max_tokens}."
            raise RequestError(message, param="min_tokens")
        if self.min_tokens > (max_tokens := model.capped(max_tokens)):
            message = f"min_tokens is {self.min_tokens}, but this server ends replies at {max_tokens} (max_new_tokens)."
            raise RequestError(message, param="min_tokens")
        return max_tokens

    def _requested_or_default(self, defaults: dict[str, Any], model: ServedModel) -> dict[str, Any]:
        return defaults | model.sampling_defaults | self.model_dump(include=set(defaults), exclude_none=True)

    def _sampling(self, model: ServedModel, index_in_prompt: int, top_logprobs: int) -> Sampling:
        values = self._requested_or_default(_SAMPLING_DEFAULTS, model)
        is_greedy = values["top_p"] == 0 or not self.do_sample
        return Sampling(
            temperature=0.0 if is_greedy else values["temperature"],
            top_p=values["top_p"],
            top_k=max(0, min(int(values["top_k"]), model.config.vocab_size)),
            min_p=values["min_p"],
            seed=secrets.randbits(64) if self.seed is None else (self.seed + index_in_prompt) % 2**64,
            top_logprobs=top_logprobs,
        )


def _check_prompt_totals(num_tokens: int, logprob_counts: LogprobCounts) -> None:
    """`num_tokens` is over all choices."""
    if num_tokens > limits.MAX_PROMPT_TOKENS:
        message = f"The prompts times n make {num_tokens} tokens, and the most is {limits.MAX_PROMPT_TOKENS}."
        raise RequestError(message, param="n")
    if logprob_counts.prompt is not None:
        count = num_tokens * (1 + logprob_counts.prompt)
        if count > limits.MAX_PROMPT_LOGPROBS:
            message = f"This asks for {count} prompt log-probabilities, and the most is {limits.MAX_PROMPT_LOGPROBS}."
            raise RequestError(message, param="prompt_logprobs")
