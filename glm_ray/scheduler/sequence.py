"""One request's progress on one replica, as rank 0 sees it.

    WAITING ──────────────────────────▶ CATCHING_UP ──▶ DECODING
       └─────────────────▶ LOADING ────────▲
    WAITING_TO_RECEIVE ──▶ RECEIVING ──────┘

Preemption takes a sequence that is catching up or decoding back to WAITING. Any status can turn into ENDED.
"""

import sys
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from glm_ray.ipc.requests import Request, Token
from glm_ray.kv_cache.sequence_cache import SequenceCache

NEVER = sys.maxsize  # as a position
# Shared, since a new list for each token of a large batch would set off a garbage collection of the whole process.
_NO_ALTERNATIVES: list[tuple[int, float]] = []


class Status(Enum):
    WAITING = auto()  # for a slot and pages
    WAITING_TO_RECEIVE = auto()  # the same, and its prompt's KV will come from a prefill replica
    RECEIVING = auto()  # a KV transfer is filling its pages
    LOADING = auto()  # its prefix is coming from the host cache
    CATCHING_UP = auto()  # some of its known tokens are in no step yet: it is computed in chunks
    DECODING = auto()  # its next input is the token that its slot sampled last, which is fed back on the device
    ENDED = auto()  # it gets no more tokens. Its memory is freed when its last holder lets go


class Holder(Enum):
    """What may still read or write a sequence's pages or slot, and so keeps them from a new owner."""

    STEP = auto()  # once for each step in flight
    SNAPSHOT = auto()  # the copy of its recurrent state that a later step makes
    LOADER = auto()  # the copies that fill them from the host cache
    SENDER = auto()  # the lease under which a decode replica reads them
    RECEIVER = auto()  # the reads that fill them from a prefill replica


class AwaitedPrefix(NamedTuple):
    """The start of a prompt, which another sequence is bringing into the cache."""

    leader: "Sequence"
    num_tokens: int


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    max_tokens: int  # to sample on this replica: 1 if it then sends its KV to another
    status: Status = Status.WAITING
    holders: list[Holder] = field(default_factory=list)
    number: int = 0  # in order of arrival
    last_turn: int = 0  # with several stages: when it was last chosen for a batch of streams
    awaited_prefix: AwaitedPrefix | None = None

    # The prompt, then the output. In an array they are hashed as they lie, and the garbage collector skips them.
    tokens: "array[int]" = field(init=False)
    cache: SequenceCache = field(init=False)

    # These four count tokens.
    computed: int = 0  # whose KV is there on every rank, or will be once it has stopped loading
    scheduled: int = 0  # whose KV is there, or is being computed by a step in flight
    drafts_in_flight: int = 0  # among the scheduled; they may yet be rejected
    max_scheduled: int = field(init=False)  # all but the last that it samples, which is never an input

    # The logits processors set these three.
    paused: bool = False  # until its grammar's next mask is made, in any status
    may_draft: bool = True  # False while its grammar's masks are slow
    processed_from: int = field(init=False)  # the first position whose logits may have to be changed

    unscored: range = field(init=False)  # prompt positions that have yet to give the next token's log-probability
    scores: list[bytes] = field(default_factory=list)  # those that have, a chunk at a time
    cached_tokens: int | None = None  # of the prompt, when it first started
    host_cached_tokens: int = 0  # among those
    joules: float = 0.0  # estimated, on this replica and the one that sent its KV

    def __post_init__(self) -> None:
        request = self.request
        self.tokens = array("I")  # of the types that would do, the quickest to fill
        self.tokens.fromlist(request.prompt)
        self.cache = SequenceCache(self.tokens, request.cache_salt, request.images)
        self.max_scheduled = len(self.tokens) + self.max_tokens - 1
        self.processed_from = 0 if request.logits_processing else NEVER
        is_scored_here = request.prompt_logprobs is not None and self.status is not Status.WAITING_TO_RECEIVE
        self.unscored = range(len(self.tokens) - 1 if is_scored_here else 0)

    @property
    def has_ended(self) -> bool:
        return self.status is Status.ENDED

    @property
    def is_settled(self) -> bool:
        """No step in flight computes any of its tokens."""
        return self.scheduled == self.computed

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_unscheduled(self) -> int:
        """Known tokens that no step has been planned for. It means nothing once the sequence is decoding."""
        return len(self.tokens) - self.scheduled

    @property
    def reusable_tokens(self) -> int:
        """How many of a waiting sequence's tokens may come from the prefix cache."""
        if self.status is Status.WAITING_TO_RECEIVE:
            return len(self.tokens)
        if self.unscored:
            return self.unscored.start  # the cache has no log-probabilities
        return len(self.tokens) - 1  # the last token must be computed for its logits

    @property
    def wants_step(self) -> bool:
        return self.scheduled < self.max_scheduled and not self.paused

    @property
    def processes_logits(self) -> bool:
        """Whether its latest planned step does. That step's last sample is for position `scheduled`."""
        return self.scheduled >= self.processed_from and self.status is Status.DECODING

    def append(self, token_id: int, logprob: float, top_logprobs: list[tuple[int, float]] | None) -> Token:
        """Keeps a sampled token, and returns it as the client gets it."""
        request = self.request
        index = len(self.tokens) - len(request.prompt)
        self.tokens.append(token_id)
        reason: Literal["stop", "length"] | None = None
        if token_id in request.stop_token_ids:
            reason = "stop"
        elif index + 1 == request.max_tokens:
            reason = "length"
        top = top_logprobs[: request.sampling.top_logprobs] if top_logprobs else _NO_ALTERNATIVES
        scores = b"" if index else b"".join(self.scores)
        cached, on_host = self.cached_tokens or 0, self.host_cached_tokens
        return Token(request.id, index, token_id, logprob, top, reason, cached, self.joules, scores, on_host)
