"""Every record that crosses a process boundary. Both ends run the same release, so none is versioned."""

from typing import Literal

import msgspec

from glm_ray.errors import Cause
from glm_ray.settings import Role

MOST_TOP_LOGPROBS = 20


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Tagged(Record, tag=True):
    pass


class PeerLost(Tagged):
    """Made up by the transport, in the name of a peer that died, fell silent or gave up on this process."""


class Hello(Tagged):
    """Opens a link, so that each end hears of the other's death. Admission answers with each change of Capacity."""


# Between an ingress and a replica's rank 0.


class Sampling(Record):
    temperature: float = 0.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: all
    min_p: float = 0.0
    seed: int = 0
    top_logprobs: int = 0


class ThinkingBudget(Record):
    tokens: int  # of reasoning, without its tags
    closing_token_ids: list[int]
    has_begun: bool  # the prompt has opened the reasoning; if not, the output may
    think_tags: tuple[str, str]  # opening and closing
    call_tags: tuple[str, str, str]  # of its opening, of an argument's, and of its end
    may_call: bool


class Steering(Record):
    """Changes to the logits, before temperature and filters."""

    presence_penalty: float = 0.0  # these two count the output
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one the prompt too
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
    steering: Steering | None = None
    prompt_logprobs: int | None = None  # alternatives for each prompt token; None: the prompt is not scored
    replayed_tokens: int = 0  # at the prompt's end, which are the output of earlier attempts
    cache_salt: bytes = b""  # it shares cached prefixes only with requests that have the same


class Submit(Tagged):
    request: Request
    decode_address: str | None = None  # hand over to this replica after the first token


class Abort(Tagged):
    request_id: str


class Token(Tagged):
    request_id: str
    index: int  # in the output
    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    finish_reason: Literal["stop", "length"] | None
    cached_tokens: int
    joules: float = 0.0  # estimated, for the request so far; 0 without telemetry
    # With the first token: float32 [prompt tokens - 1, 1 + alternatives, 2]. A row is the prompt token's rank and
    # log-probability, and then each alternative's id and log-probability.
    prompt_scores: bytes = b""


class Failed(Tagged):
    request_id: str
    reason: str
    by_death: bool = False  # of its other replica


# From rank 0 to the other ranks.


class Step(Tagged):
    """What one forward pass computes. Sequences come in order of their row counts."""

    starts: list[tuple[int, Sampling]]  # slots that have a new owner
    new_pages: list[tuple[int, int, list[int]]]  # slot, index in its page table, pages from there on
    slots: list[int]
    row_counts: list[int]
    lengths: list[int]  # tokens in the cache after this step
    num_fed_back: int  # the leading sequences whose token is their slot's last sample, still on the device
    token_ids: list[int]  # of all other rows
    top_logprobs: int  # the most that any sequence wants
    # Only for a model with recurrent state:
    restores: list[tuple[int, int | None]] = msgspec.field(default_factory=list)  # slot, checkpoint or None for zeros
    saves: list[tuple[int, int, int]] = msgspec.field(default_factory=list)  # slot, its length by then, checkpoint
    is_steered: bool = False  # rank 0 draws some tokens again, from changed logits
    scored_rows: list[int] = msgspec.field(default_factory=list)  # whose next prompt token gets a log-probability
    scored_token_ids: list[int] = msgspec.field(default_factory=list)
    # Only with a draft layer:
    next_token_ids: list[int | None] = msgspec.field(default_factory=list)  # after each chunk; None: it is sampled
    # Sequences have one row and then their drafts, in any order of counts. Of one that feeds back, the length is a
    # bound: it counts the drafts of the step before as accepted.
    is_speculative: bool = False
    scrubbed_pages: list[int] = msgspec.field(default_factory=list)  # to fill with zeros, before anything else


# Between prefill's rank 0 and decode's, and from there to the page movers.


class PageSource(Record):
    """Where one rank's pages and recurrent state can be read."""

    layout: str  # a hash of all that must be equal on both sides
    agent_name: str
    agent_metadata: bytes
    base_address: int
    device_index: int
    state_address: int | None = None  # None: the model has no recurrent state
    same_on_all_ranks: bool = False  # the pages, never the state
    host: str = ""
    ipc_handles: list[bytes] = msgspec.field(default_factory=list)  # of its pools on a GPU
    leases_address: int = 0  # in host memory: a 64-bit word for each slot
    leases_metadata: bytes = b""


class Lease(Record):
    """Offered pages and state are intact for as long as the word of `slot` at `holder` is `number`."""

    holder: PageSource  # prefill's rank 0
    slot: int
    number: int


class Offer(Tagged):
    """Prefill has begun this request, and holds `pages` and `slot` until decode answers with Release."""

    request: Request
    client_address: str
    sources: list[PageSource]  # by rank
    pages: list[int]
    slot: int
    lease_number: int


class PagesReady(Tagged):
    request_id: str
    num_pages: int
    first_token: Token | None  # comes with the last pages


class Release(Tagged):
    request_id: str


class Pull(Tagged):
    request_id: str
    source: PageSource
    remote_pages: list[int]
    local_pages: list[int]
    slots: tuple[int, int] | None = None  # remote and local, to move the recurrent state too
    lease: Lease | None = None  # to check after the read; None: it reads from a rank of its own replica


class Pulled(Tagged):
    request_id: str
    error: str | None


class Forget(Tagged):
    agent_name: str


# Power: from a replica's actor to its rank 0, from there to Admission, and back.


class Card(Record):
    id: str
    joules: float  # its energy counter
    at_s: float  # when that last moved, by its host's monotonic clock
    watts: float  # the mean over a budget's window
    idle_watts: float
    limit_watts: float
    temperature_c: float


class Readings(Tagged):
    cards: list[Card]  # empty while telemetry is lost


class Power(Record):
    cards: list[Card]
    is_metered: bool = True  # False: `cards` is the last that was read
    predicted_watts: float = 0.0  # above idle, of the latest steps
    wanted_watts: float = 0.0  # above idle
    tokens_per_s: float = 0.0  # rows computed, over a budget's window
    prompt_room_tokens: int | None = None  # how many more it can soon compute; None: power doesn't limit it


class CardAllowance(Record):
    watts: float  # above idle; infinite if there is no bound
    share: float  # of the card's draw that is put down to this replica
    idle_watts: float
    others_watts: float = 0.0  # above idle: what other replicas on the card expect to draw


class Allowance(Tagged):
    watts: float  # above idle, on all its cards together
    cards: dict[str, CardAllowance]


# To and from Admission.


class Limits(Record):
    """A replica's sizes, with every `auto` resolved."""

    page_size: int
    num_pages: int
    max_model_len: int
    max_prefill_tokens: int
    max_num_seqs: int
    has_state: bool = False  # recurrent state, one block per slot and checkpoint
    num_checkpoints: int = 0
    speculative_tokens: int = 0


class Load(Tagged):
    running: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens_received: int = 0  # pulled from prefill replicas, since the start
    preemptions: int = 0
    power: Power | None = None  # None on CPU, and on cards that NVML could never read
    state_blocks_in_use: int = 0


class Counts(Tagged):
    """Since its sender's last. A replica's go by way of its actor."""

    totals: dict[tuple[str, str], int] = msgspec.field(default_factory=dict)  # by name and label
    buckets: dict[str, list[float]] = msgspec.field(default_factory=dict)  # each bucket's count, and then the sum


class OpenRequests(Tagged):
    """How many an ingress has, from the first byte of a body to the last of its reply."""

    count: int


class LastWords(Tagged):
    """Why a replica exits."""

    reason: str


class Starting(Tagged):
    """From the actor of a replica that is not ready yet. It gets an Allowance as rank 0 will later."""

    role: Role
    power: Power


class ReplicaReport(Tagged):
    id: str
    role: Role
    address: str  # of its rank 0
    shard_pids: list[int]
    limits: Limits
    load: Load
    draining: bool = False  # it finishes what it has, and leaves


class FullQueue(Record):
    reason: str
    first_priority: int  # a request with a lower value would be first in line, and might be admitted at once


class Capacity(Tagged):
    max_model_len: int | None  # None until a replica has taken prompts
    decodes: bool = True  # False if the deployment is meant to be of Prefill alone
    lacks_a_pool: bool = False  # one that it is meant to have; new requests then wait
    obstacle: str | None = None  # why no new request is taken all the same
    # For an ingress to apply while there is no Admission:
    max_queued_requests: int = 4096
    max_queue_seconds: float = 60.0
    full_queue: FullQueue | None = None  # so that an ingress can refuse a request before it works on it


class Reserve(Tagged):
    request_id: str
    prompt_tokens: int
    max_tokens: int
    priority: int = 0  # lower goes first
    is_replay: bool = False
    prefixes: list[tuple[int, int]] = msgspec.field(default_factory=list)  # length and fingerprint, shortest first
    most_suspects: int | None = None  # if it may have killed replicas: how many such may share one, itself included


class Cleared(Tagged):
    """It has run for long enough not to be a suspect."""

    request_id: str


class Drained(Tagged):
    """No grant names this leaving replica any more."""


class Restore(Tagged):
    """A grant of an earlier Admission that is still in force."""

    wish: Reserve
    addresses: dict[Role, str]


class Grant(Tagged):
    request_id: str
    addresses: dict[Role, str]
    max_tokens: int | None = None  # if its replicas have room for fewer than it asks


class Refusal(Tagged):
    """Also from a replica, when another attempt would end the same way."""

    request_id: str
    status: int
    reason: str
    cause: Cause | None = None


class Unreserve(Tagged):
    request_id: str
    only_prefill: bool = False


Message = (
    PeerLost
    | Submit
    | Abort
    | Token
    | Failed
    | Step
    | Offer
    | PagesReady
    | Release
    | Pull
    | Pulled
    | Forget
    | Readings
    | Allowance
    | Load
    | Counts
    | OpenRequests
    | LastWords
    | Starting
    | ReplicaReport
    | Hello
    | Capacity
    | Reserve
    | Cleared
    | Drained
    | Restore
    | Grant
    | Refusal
    | Unreserve
)
