"""One request's progress on one replica, as rank 0 sees it."""

import sys
from dataclasses import dataclass, field
from typing import Literal

from glm_ray.ipc.requests import Request, Token

NEVER = sys.maxsize  # as a position


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    max_tokens: int  # to sample on this replica: 1 if it then hands over
    receiving: bool = False  # its prompt's KV comes from another replica, and has not all come yet

    tokens: list[int] = field(init=False)  # the prompt, then the output
    most_rows: int = field(init=False)  # the last token that it samples is never fed back, and has none
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as they were needed
    unsaved_edges: list[int] = field(default_factory=list)  # page counts after which to checkpoint its state
    scheduled: int = 0  # tokens whose KV is there, or that a launched step computes
    unsettled: int = 0  # the drafts among those, which may yet be rejected
    computed: int = 0  # tokens whose KV is there on every rank
    feeds_back: bool = False  # caught up: its next token is the one that its slot sampled last
    paused: bool = False  # until its grammar's next mask is made
    may_draft: bool = True  # not while its grammar's masks are slow
    processed_from: int = field(init=False)  # the first position whose logits may have to be changed
    unscored: range = field(init=False)  # prompt positions whose rows have yet to score the token after them
    scores: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None
    joules: float = 0.0  # estimated, on this replica and the one that handed it over
    holds: int = 0  # steps, transfers and leases that still need its pages or slot
    ended: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.most_rows = len(self.tokens) + self.max_tokens - 1
        self.processed_from = 0 if self.request.logits_processing else NEVER
        scores_here = self.request.prompt_logprobs is not None and not self.receiving
        self.unscored = range(len(self.tokens) - 1 if scores_here else 0)

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def wants_step(self) -> bool:
        return self.scheduled < self.most_rows and not (self.receiving or self.paused)

    @property
    def processes_logits(self) -> bool:
        """In its latest planned step, whose last sample is for position `scheduled`."""
        return self.scheduled >= self.processed_from and self.feeds_back

    def append(self, token_id: int, logprob: float, top_logprobs: list[tuple[int, float]] | None) -> Token:
        request = self.request
        index = len(self.tokens) - len(request.prompt)
        self.tokens.append(token_id)
        reason: Literal["stop", "length"] | None
        reason = "stop" if token_id in request.stop_token_ids else "length" if index + 1 == request.max_tokens else None
        top = top_logprobs[: request.sampling.top_logprobs] if top_logprobs else []
        scores = b"" if index else b"".join(self.scores)
        return Token(request.id, index, token_id, logprob, top, reason, self.cached_tokens or 0, self.joules, scores)
