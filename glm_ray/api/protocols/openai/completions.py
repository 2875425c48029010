"""OpenAI's /v1/completions."""

from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from glm_ray.api.chat.tools import Json, ToolUse
from glm_ray.api.generation import Generation, Piece, prompt_scores
from glm_ray.api.grammars.grammar import constrain
from glm_ray.api.limits import MAX_CHOICES, MAX_PROMPT_TOKENS
from glm_ray.api.protocols.openai.choices import ChoicesReply, ChoicesRequest, TopLogprobs, finite, packed
from glm_ray.api.protocols.reply import Usage
from glm_ray.api.served_model import ServedModel
from glm_ray.api.tokenization.tokenizer import Detokenizer
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS


def _is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt))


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
    def _is_possible(self) -> Self:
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

    def alternatives(self) -> tuple[int, int | None]:
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        return self.logprobs or 0, max(counts, default=None)

    def output_limit(self) -> int:
        if self.max_completion_tokens and self.max_tokens != 0:
            return self.max_completion_tokens
        return 16 if self.max_tokens is None else self.max_tokens

    def reply(self, model: ServedModel, max_model_len: int) -> "CompletionReply":
        model.check_name(self.model)
        prompts: list[list[int]] = []
        for prompt in self.prompt:
            prompts.append(self.encode(prompt, model, max_model_len))
            if self.n * sum(map(len, prompts)) > MAX_PROMPT_TOKENS:
                break  # `generation` refuses these already
        shape = self.only_constraint(self.response_format.constraint("response_format"))
        grammar, _ = constrain(model, "continuing", ToolUse(), shape, self._salt)
        return CompletionReply(self, self.generation(prompts, model, max_model_len, grammar), model)


class CompletionReply(ChoicesReply):
    object_type = chunk_object_type = "text_completion"

    def __init__(self, api_request: CompletionRequest, generation: Generation, model: ServedModel) -> None:
        super().__init__(api_request, generation, model)
        self._logprobs, self._is_empty = api_request.logprobs, api_request.max_tokens == 0
        self._echoed_prompts: list[str | list[int]] = api_request.prompt if api_request.echo else []
        self.repeats_prompt |= api_request.echo
        self.reports_tokens |= api_request.logprobs is not None
        self._echoed_lengths: dict[int, int] = {}

    def choice(self, index: int, piece: Piece, body: Json) -> Json:
        choice = dict[str, Any](index=index, text="", logprobs=None, finish_reason="length")
        if self._logprobs is not None:
            choice["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if self._echoed_prompts and piece.is_first:
            self._echo(index, piece, choice)
        self.add_extras(index, piece, choice, holder_of_prompt=choice)
        if self._is_empty:
            return choice | ({"token_ids": []} if self._returns_ids else {})
        choice["text"] += "".join([delta.text for delta in piece.deltas])
        for token, offset in zip(piece.tokens, piece.offsets, strict=True) if choice["logprobs"] else ():
            offset += self._echoed_lengths.get(index, 0)
            self._add_logprob(choice["logprobs"], token.token_id, token.logprob, token.top_logprobs, offset)
        choice["finish_reason"] = piece.finish_reason
        return choice

    def chunk_choices(self, index: int, piece: Piece, body: Json) -> list[Json]:
        has_news = piece.deltas or piece.finish_reason or self.reports_tokens or piece.is_first
        return [self.choice(index, piece, body)] if has_news else []

    def usage(self) -> Usage:
        return replace(super().usage(), output_tokens=0) if self._is_empty else super().usage()

    def _echo(self, index: int, piece: Piece, choice: Json) -> None:
        request, given = self.generation.choices[index], self._echoed_prompts[index // self.generation.n]
        detokenizer = Detokenizer(self.model.tokenizer, skip_special_tokens=False)
        texts = list(map(detokenizer.push, request.prompt))
        choice["text"] = given if isinstance(given, str) else "".join(texts) + detokenizer.flush()
        self._echoed_lengths[index] = len(choice["text"])
        if self._logprobs is not None:
            self._add_logprob(choice["logprobs"], request.prompt[0], None, [], 0)
            scores = prompt_scores(request, piece.tokens[0], self._logprobs)
            for (token_id, logprob, _, top), offset in zip(scores, accumulate(map(len, texts)), strict=False):
                self._add_logprob(choice["logprobs"], token_id, logprob, top, offset)

    def _add_logprob(self, lists: Json, token_id: int, logprob: float | None, top: TopLogprobs, offset: int) -> None:
        by_spelling: dict[str, float] = {}  # of tokens that are spelt alike, the likeliest
        for own_id, value in () if logprob is None else (*top, (token_id, logprob)):
            by_spelling.setdefault(self.token_text(own_id), finite(value))
        lists["tokens"].append(self.token_text(token_id))
        lists["token_logprobs"].append(None if logprob is None else finite(logprob))
        lists["top_logprobs"].append(packed(by_spelling) if by_spelling else None)
        lists["text_offset"].append(offset)
