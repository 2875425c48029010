"""What OpenAI's completions and chat share: several choices, log-probabilities, and one stream of chunks."""

import msgspec
from pydantic import Field

from glm_ray.api.generation import Generation, Piece, PromptScore, prompt_scores
from glm_ray.api.json_text import Json
from glm_ray.api.limits import MAX_N
from glm_ray.api.protocols.fields import ApiModel
from glm_ray.api.protocols.reply import Reply, error_body, event
from glm_ray.api.protocols.request import ApiRequest
from glm_ray.api.protocols.structured_outputs import ResponseFormat
from glm_ray.api.served_model import ServedModel
from glm_ray.errors import RequestError
from glm_ray.ipc.requests import MAX_TOP_LOGPROBS

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_DONE = b"data: [DONE]\n\n"

TopLogprobs = list[tuple[int, float]]  # token ids and their log-probabilities


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def pre_encoded(entry: Json) -> msgspec.Raw:
    """One object for each token: writing or freeing millions of small ones in one call would hold up all streams."""
    return msgspec.Raw(msgspec.json.encode(entry))


class StreamOptions(ApiModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(ApiRequest):
    n: int = Field(1, ge=1, le=MAX_N)
    max_completion_tokens: int | None = Field(None, ge=1)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def choices_per_prompt(self) -> int:
        return self.n


class ChoicesReply(Reply):
    object_type: str
    chunk_object_type: str

    def __init__(self, api_request: ChoicesRequest, generation: Generation, model: ServedModel) -> None:
        super().__init__(generation, model)
        self.repeats_prompt = generation.choices[0].prompt_logprobs is not None
        self.reports_tokens = api_request.return_token_ids
        # The request itself is not kept, since it holds the whole parsed body.
        self._returns_token_ids = api_request.return_token_ids
        self._returns_tokens_as_ids = api_request.return_tokens_as_token_ids
        self._prompt_logprobs = api_request.prompt_logprobs
        self._includes_usage = api_request.stream_options.include_usage
        self._includes_continuous_usage = api_request.stream_options.continuous_usage_stats
        self._header = {"id": generation.id, "created": self.created, "model": model.name}

    def choice(self, index: int, piece: Piece, body: Json) -> Json:
        """An entry of a whole reply's `choices`. Chat puts its fields about the prompt into `body`."""
        raise NotImplementedError

    def chunk_choices(self, index: int, piece: Piece, body: Json) -> list[Json]:
        """The choice of each chunk that the piece is sent in."""
        raise NotImplementedError

    def whole(self, choices: list[Piece]) -> Json:
        body = self._header | {"object": self.object_type}
        for index, piece in enumerate(choices):
            self.record_usage(index, piece)
        entries = [self.choice(index, piece, body) for index, piece in enumerate(choices)]
        return body | {"choices": entries, "usage": self.usage_fields()}

    def events(self, index: int, piece: Piece) -> bytes:
        self.record_usage(index, piece)
        body = self._header | {"object": self.chunk_object_type}
        if self._includes_usage:
            body["usage"] = self.usage_fields() if self._includes_continuous_usage else None
        return b"".join([event(body | {"choices": [choice]}) for choice in self.chunk_choices(index, piece, body)])

    def keep_alive_event(self) -> bytes:
        return b": keep-alive\n\n"

    def final_events(self) -> bytes:
        if not self._includes_usage:
            return _DONE
        return (
            event(self._header | {"object": self.chunk_object_type, "choices": [], "usage": self.usage_fields()})
            + _DONE
        )

    def error_events(self, error: RequestError) -> bytes:
        return event(error_body(error)) + _DONE

    def usage_fields(self) -> Json:
        usage = self.usage()
        fields: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if usage.joules:
            fields["estimated_joules"] = round(usage.joules, 3)
        return fields

    def token_text(self, token_id: int) -> str:
        if self._returns_tokens_as_ids:
            return f"token_id:{token_id}"
        return self.model.tokenizer.token_bytes(token_id).decode(errors="replace")

    def add_vllm_fields(self, index: int, piece: Piece, choice: Json, holder_of_prompt: Json) -> None:
        """Token ids and the prompt's log-probabilities. What is about the prompt goes into `holder_of_prompt`."""
        request = self.generation.choices[index]
        if self._returns_token_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
            if piece.is_first:
                holder_of_prompt["prompt_token_ids"] = request.prompt
        if self._prompt_logprobs is not None and piece.is_first and "prompt_logprobs" not in holder_of_prompt:
            scores = prompt_scores(request, piece.tokens[0], self._prompt_logprobs)
            holder_of_prompt["prompt_logprobs"] = [None, *map(self._prompt_logprobs_entry, scores)]

    def _prompt_logprobs_entry(self, score: PromptScore) -> msgspec.Raw:
        by_token_id = {str(score.token_id): self._ranked_logprob(score.token_id, score.logprob, score.rank)}
        for rank, (token_id, logprob) in enumerate(score.top_logprobs, 1):
            by_token_id[str(token_id)] = self._ranked_logprob(token_id, logprob, rank)
        return pre_encoded(by_token_id)

    def _ranked_logprob(self, token_id: int, logprob: float, rank: int) -> Json:
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": self.token_text(token_id)}
