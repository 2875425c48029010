"""Between an ingress and a replica's rank 0."""

from typing import Literal, NamedTuple

import msgspec

from glm_ray.ipc.images import PromptImage
from glm_ray.ipc.records import Record, Tagged

MAX_TOP_LOGPROBS = 20
SHORT_TURN_TOKENS = 4096  # a prompt with no more left to compute is a short turn


class Sampling(Record):
    temperature: float = 0.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: all
    min_p: float = 0.0
    seed: int = 0
    top_logprobs: int = 0


class ThinkTags(NamedTuple):
    opening: str
    closing: str


class CallTags(NamedTuple):
    opening: str
    argument: str  # opens an argument's name
    closing: str


class ThinkingBudget(Record):
    tokens: int  # of reasoning, without its tags
    closing_token_ids: list[int]
    has_begun: bool  # the prompt has opened the reasoning; if not, the output may
    think_tags: ThinkTags
    call_tags: CallTags
    may_call: bool  # whether the output may hold tool calls


class LogitsProcessing(Record):
    """Changes to the logits, before temperature and filters."""

    presence_penalty: float = 0.0  # this and the next count only the output
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this counts the prompt too
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    min_tokens: int = 0
    grammar: str | None = None  # llguidance's, for the whole output
    thinking_budget: ThinkingBudget | None = None


class Request(Record):
    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    stop_token_ids: list[int] = msgspec.field(default_factory=list)
    logits_processing: LogitsProcessing | None = None
    prompt_logprobs: int | None = None  # alternatives for each prompt token; None: the prompt is not scored
    replayed_tokens: int = 0  # at the prompt's end, which are the output of earlier attempts
    cache_salt: bytes = b""  # it shares cached prefixes only with requests that have the same
    key: bytes = b""  # stands for its API key. Keys get equal shares of a replica
    priority: int = 0  # lower goes first
    images: list[PromptImage] = msgspec.field(default_factory=list)  # in the prompt's order


class Submit(Tagged):
    request: Request
    decode_address: str | None = None  # the replica that gets its KV, and goes on after the first token


class Abort(Tagged):
    request_id: str
    payer: str = ""  # the key name for which to count the work on its prompt, if the ingress has seen none of it


class Token(Tagged):
    request_id: str
    index: int  # in the output
    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]  # pairs of token id and log-probability
    finish_reason: Literal["stop", "length"] | None
    cached_tokens: int
    joules: float = 0.0  # estimated, for the request so far; 0 without telemetry
    # With the first token: float32 [prompt tokens - 1, 1 + alternatives, 2]. A row is the prompt token's rank and
    # log-probability, and then each alternative's id and log-probability.
    prompt_scores: bytes = b""
    host_cached_tokens: int = 0  # among the cached ones. Only the first token is sure to have it


class Failed(Tagged):
    """This attempt has ended early, and a replay may succeed."""

    request_id: str
    reason: str
    by_death: bool = False  # its other replica, prefill or decode, has died
    is_preempted: bool = False  # nothing has gone wrong, but only a prefill replica can compute its images again
