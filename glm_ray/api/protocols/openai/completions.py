"""OpenAI's /v1/completions."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from glm_ray.api.chat.tools import ToolUse
from glm_ray.api.generation import Generation, Piece, prompt_scores
from glm_ray.api.grammars.grammar import constrain
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_CHOICES, MAX_PROMPT_TOKENS
from glm_ray.api.protocols.openai.choices import ChoicesReply, ChoicesRequest, TopLogprobs, finite, pre_encoded
from glm_ray.api.protocols.reply import Usage
from glm_ray.api.protocols.request import LogprobCounts
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import Detokenizer
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS

_DEFAULT_MAX_TOKENS = 16


def _is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt))


class CompletionRequest(ChoicesRequest):
    id_prefix = "cmpl-"
    prompt_field = "prompt"

    prompt: Any  # a list of prompts, once it is validated
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt")
    @classmethod
    def _as_list(cls, prompt: Any) -> list[str | list[int]]:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("should be a string, a list of token ids, or a list of those")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens can be 0 only with echo: true")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"{len(self.prompt)} prompts times n is more than {MAX_CHOICES} choices")
        return self

    @property
    def has_schemas(self) -> bool:
        return self.response_format.type != "text" or self.has_constraints

    @property
    def is_light(self) -> bool:
        return len(self.prompt) * self.n == 1 and isinstance(self.prompt[0], list)

    def logprob_counts(self) -> LogprobCounts:
        prompt_count = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            prompt_count = max(self.logprobs, prompt_count or 0)
        return LogprobCounts(output=self.logprobs or 0, prompt=prompt_count)

    def end_token_ids(self, model: ServedModel, has_grammar: bool) -> list[int]:
        """A plain completion goes on past role markers. A grammar may end with any of them, so those stop it."""
        return model.chat_stop_ids if has_grammar else model.config.eos_token_ids

    def output_limit(self) -> int:
        if self.max_completion_tokens and self.max_tokens != 0:
            return self.max_completion_tokens
        return _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens

    def reply(self, model: ServedModel, max_model_len: int) -> "CompletionReply":
        model.check_name(self.model)
        prompts: list[list[int]] = []
        num_tokens = 0
        for prompt in self.prompt:
            prompts.append(self.prompt_token_ids(prompt, model, max_model_len))
            num_tokens += self.n * len(prompts[-1])
            if num_tokens > MAX_PROMPT_TOKENS:
                break  # `generation` will refuse these, so the others need not be tokenised.
        constraint = self.only_constraint(self.response_format.constraint("response_format"))
        grammar = constrain(model, "continuing", ToolUse(), constraint, self._salt).source
        return CompletionReply(self, self.generation(prompts, model, max_model_len, grammar), model)


class CompletionReply(ChoicesReply):
    object_type = chunk_object_type = "text_completion"

    def __init__(self, api_request: CompletionRequest, generation: Generation, model: ServedModel) -> None:
        super().__init__(api_request, generation, model)
        self.repeats_prompt = self.repeats_prompt or api_request.echo
        self.reports_tokens = self.reports_tokens or api_request.logprobs is not None
        self._num_top_logprobs = api_request.logprobs
        self._is_echo_only = api_request.max_tokens == 0  # The one token that the engine samples is left out.
        self._echoed_prompts: list[str | list[int]] = api_request.prompt if api_request.echo else []
        self._echoed_lengths: dict[int, int] = {}  # by choice, in characters

    def choice(self, index: int, piece: Piece, body: Json) -> Json:
        choice: Json = {"index": index, "text": "", "logprobs": None, "finish_reason": piece.finish_reason}
        if self._num_top_logprobs is not None:
            choice["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._echoed_prompts and piece.is_first:
            self._add_echo(index, piece, choice)
        self.add_vllm_fields(index, piece, choice, holder_of_prompt=choice)
        if self._is_echo_only:
            choice["finish_reason"] = "length"
            if self._returns_token_ids:
                choice["token_ids"] = []
            return choice
        choice["text"] += "".join([delta.text for delta in piece.deltas])
        if self._num_top_logprobs is not None:
            start = self._echoed_lengths.get(index, 0)
            for token, offset in zip(piece.tokens, piece.offsets, strict=True):
                self._add_logprob(choice["logprobs"], token.token_id, token.logprob, token.top_logprobs, start + offset)
        return choice

    def chunk_choices(self, index: int, piece: Piece, body: Json) -> list[Json]:
        has_news = piece.deltas or piece.finish_reason or self.reports_tokens or piece.is_first
        return [self.choice(index, piece, body)] if has_news else []

    def usage(self) -> Usage:
        usage = super().usage()
        return replace(usage, output_tokens=0) if self._is_echo_only else usage

    def _add_echo(self, index: int, piece: Piece, choice: Json) -> None:
        request = self.generation.choices[index]
        prompt_as_sent = self._echoed_prompts[index // self.generation.n]
        detokenizer = Detokenizer(self.model.tokenizer, skip_special_tokens=False)
        texts = list(map(detokenizer.push, request.prompt))
        choice["text"] = prompt_as_sent if isinstance(prompt_as_sent, str) else "".join(texts) + detokenizer.flush()
        self._echoed_lengths[index] = len(choice["text"])
        if self._num_top_logprobs is not None:
            self._add_logprob(choice["logprobs"], request.prompt[0], None, [], 0)  # Nothing predicts the first token.
            scores = prompt_scores(request, piece.tokens[0], self._num_top_logprobs)
            for score, offset in zip(scores, accumulate(map(len, texts)), strict=False):
                self._add_logprob(choice["logprobs"], score.token_id, score.logprob, score.top_logprobs, offset)

    def _add_logprob(
        self, logprobs: Json, token_id: int, logprob: float | None, top_logprobs: TopLogprobs, offset: int
    ) -> None:
        """Appends one token to each of the lists in `logprobs`."""
        logprobs["tokens"].append(self.token_text(token_id))
        logprobs["text_offset"].append(offset)
        if logprob is None:
            logprobs["token_logprobs"].append(None)
            logprobs["top_logprobs"].append(None)
            return
        by_text: dict[str, float] = {}  # Of tokens that have the same text, the likeliest stays.
        for top_id, top_logprob in (*top_logprobs, (token_id, logprob)):
            by_text.setdefault(self.token_text(top_id), finite(top_logprob))
        logprobs["token_logprobs"].append(finite(logprob))
        logprobs["top_logprobs"].append(pre_encoded(by_text))
