"""What `LLM` returns, in the shape of vLLM's results."""

from dataclasses import dataclass, field
from typing import NamedTuple

from glm_ray.api.generation import Generation, Piece, prompt_scores
from glm_ray.api.tokenization.tokenizer import Tokenizer
from glm_ray.ipc.requests import Request, Token


class Logprob(NamedTuple):
    logprob: float
    rank: int | None  # 1 is the likeliest. None: a sampled token that is not among the alternatives
    decoded_token: str


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass
class CompletionOutput:
    index: int
    text: str  # from `chat`, the answer without its reasoning and tool calls
    token_ids: list[int]
    finish_reason: str  # stop, length or tool_calls
    stop_reason: str | int | None  # the stop string, or the one of `stop_token_ids`, that ended it
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None  # for each token, by token id
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestOutput:
    prompt: str | None  # None if it was given as token ids or as messages
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # `n` of them
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    num_cached_tokens: int


class Prepared(NamedTuple):
    """A prompt that has passed every check."""

    text: str | None
    generation: Generation
    reports_logprobs: bool
    stop_token_ids: list[int]  # those that the caller gave


def request_output(prompt: Prepared, choices: list[list[Piece]], tokenizer: Tokenizer) -> RequestOutput:
    request, first_token = prompt.generation.choices[0], choices[0][0].tokens[0]
    outputs = [_completion_output(index, pieces, prompt, tokenizer) for index, pieces in enumerate(choices)]
    scores = _prompt_logprobs(request, first_token, tokenizer)
    return RequestOutput(prompt.text, request.prompt, outputs, scores, first_token.cached_tokens)


def _completion_output(index: int, pieces: list[Piece], prompt: Prepared, tokenizer: Tokenizer) -> CompletionOutput:
    tokens, last = [token for piece in pieces for token in piece.tokens], pieces[-1]
    assert last.finish_reason
    output = CompletionOutput(
        index=index,
        text="",
        token_ids=[token.token_id for token in tokens],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_string,
        cumulative_logprob=sum(token.logprob for token in tokens),
        logprobs=None,
    )
    if not last.stop_string and tokens[-1].finish_reason == "stop" and tokens[-1].token_id in prompt.stop_token_ids:
        output.stop_reason = tokens[-1].token_id
    if prompt.reports_logprobs:
        output.logprobs = [
            _by_token_id(token.token_id, token.logprob, None, token.top_logprobs, tokenizer) for token in tokens
        ]
    for kind, text in (delta for piece in pieces for delta in piece.deltas):
        match kind:
            case "text":
                output.text += text
            case "reasoning":
                output.reasoning += text
            case "call":
                output.tool_calls.append(ToolCall(text, ""))
            case "arguments":
                name, arguments = output.tool_calls[-1]
                output.tool_calls[-1] = ToolCall(name, arguments + text)
    return output


def _prompt_logprobs(
    request: Request, first_token: Token, tokenizer: Tokenizer
) -> list[dict[int, Logprob] | None] | None:
    if request.prompt_logprobs is None:
        return None
    scores = prompt_scores(request, first_token, request.prompt_logprobs)
    return [None, *(_by_token_id(token_id, logprob, rank, top, tokenizer) for token_id, logprob, rank, top in scores)]


def _by_token_id(
    token_id: int, logprob: float, rank: int | None, alternatives: list[tuple[int, float]], tokenizer: Tokenizer
) -> dict[int, Logprob]:
    def spell(token_id: int) -> str:
        return tokenizer.token_bytes(token_id).decode(errors="replace")

    entries = {token_id: Logprob(logprob, rank, spell(token_id))}
    for other_rank, (other_id, other_logprob) in enumerate(alternatives, 1):
        entries[other_id] = Logprob(other_logprob, other_rank, spell(other_id))
    return entries
