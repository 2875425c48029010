"""To and from Admission."""

import msgspec

from glm_ray.config.parallel import FastPaths
from glm_ray.config.settings import Role
from glm_ray.errors import Cause
from glm_ray.ipc.power import Power
from glm_ray.ipc.records import Record, Tagged

Prefixes = list[tuple[int, int]]  # of one prompt: each one's length and fingerprint, shortest first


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
    context_parallel_size: int = 1
    page_bytes: int = 0  # on each rank
    num_host_pages: int = 0
    host_pages_per_checkpoint: int = 0
    has_prefix_cache: bool = True
    has_draft_layer: bool = False

    @property
    def pool_tokens(self) -> int:
        return self.num_pages * self.page_size

    @property
    def host_tokens(self) -> int:
        return self.num_host_pages * self.page_size


class Load(Tagged):
    running: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens_received: int = 0  # pulled from prefill replicas, since the start
    preemptions: int = 0
    power: Power | None = None  # None on CPU, and on GPUs that NVML could never read
    state_blocks_in_use: int = 0
    host_tokens_in_use: int = 0  # a state checkpoint counts as the tokens that would fill its host pages
    host_tokens_pinned: int = 0
    # The rest count from the start.
    gpu_hit_tokens: int = 0
    host_hit_tokens: int = 0
    gpu_evicted_tokens: int = 0
    host_evicted_tokens: int = 0
    host_loads: int = 0
    host_load_seconds: float = 0.0


class Counts(Tagged):
    """What its sender has counted since its last such message. A rank's counts travel by way of its replica."""

    totals: dict[tuple[str, str], int] = msgspec.field(default_factory=dict)  # by name and label
    buckets: dict[str, list[float]] = msgspec.field(default_factory=dict)  # each bucket's count, and then the sum
    by_key: dict[tuple[str, str], list[float]] = msgspec.field(default_factory=dict)  # KeyUsage, by name and outcome


class OpenRequests(Tagged):
    """How many requests an ingress has open, from the first byte of a body to the last of its reply."""

    count: int
    draining: bool = False  # it refuses new requests, so the count can only fall


class LastWords(Tagged):
    """Why a replica exits."""

    reason: str


class Starting(Tagged):
    """From the actor of a replica that is not ready yet. It gets an Allowance as rank 0 will later."""

    role: Role
    power: Power


class Progress(Tagged):
    """What a replica that is not ready yet is doing, for `glm-ray serve` to show."""

    replica_id: str
    phases: list[str]  # of each rank, or one for the whole replica


class StageReport(Record):
    host: str  # its address
    first_layer: int
    last_layer: int


class ReplicaReport(Tagged):
    id: str
    role: Role
    address: str  # of its rank 0
    shard_pids: list[int]
    limits: Limits
    load: Load
    draining: bool = False  # it finishes what it has, and leaves
    fast_paths: FastPaths = FastPaths()
    stages: list[StageReport] = msgspec.field(default_factory=list)


class Scheduling(Tagged):
    """The live settings that a replica's scheduler follows. They reach rank 0 by way of its replica."""

    target_step_s: float | None  # None: chunks are always whole
    priority_between_keys: bool


class FullQueue(Record):
    reason: str
    # By key, for those with the longest lines. A request with a lower value would head its line, and might fit at once.
    priorities_to_beat: dict[bytes, int]


class Capacity(Tagged):
    """What Admission tells every ingress, so that it can answer /ready and refuse early."""

    max_model_len: int | None  # None until a replica has taken prompts
    decodes: bool = True  # False if the deployment is meant to be of Prefill alone
    lacks_a_pool: bool = False  # one that it is meant to have; new requests then wait
    obstacle: str | None = None  # why no new request is taken all the same
    # For an ingress to apply while there is no Admission:
    max_queued_requests: int = 4096
    max_queue_seconds: float = 60.0
    full_queue: FullQueue | None = None  # so that an ingress can refuse a request before it works on it
    draining: bool = False  # the deployment is shutting down: open requests finish, and new ones are refused


class Seat(Record):
    """A request's place among those that its key may have in flight. All of its choices and replays share one."""

    id: str
    key_name: str
    max_requests: int


class Vacate(Tagged):
    """The request that had this seat has ended."""

    seat_id: str


class Reserve(Tagged):
    """An ingress asks for room for one attempt at a request."""

    request_id: str
    prompt_tokens: int
    max_tokens: int
    priority: int = 0  # lower goes first
    is_replay: bool = False
    prefixes: Prefixes = msgspec.field(default_factory=list)
    # Set if it is suspected of killing replicas: how many suspects may share its replica, itself included.
    max_suspects: int | None = None
    key: bytes = b""  # as in its Request
    seat: Seat | None = None  # if its key has a limit


class Cleared(Tagged):
    """A replayed request has run for long enough that it can't be what killed its earlier replicas."""

    request_id: str


class Drained(Tagged):
    """No grant names this leaving replica any more."""


class Restore(Tagged):
    """A grant of an earlier Admission that is still in force."""

    request: Reserve
    addresses: dict[Role, str]


class Grant(Tagged):
    request_id: str
    addresses: dict[Role, str]
    max_tokens: int | None = None  # if its replicas have room for fewer than it asks
    replica_ids: dict[Role, str] = msgspec.field(default_factory=dict)


class Refusal(Tagged):
    """Also from a replica, when another attempt would end the same way."""

    request_id: str
    status: int
    reason: str
    cause: Cause | None = None


class Unreserve(Tagged):
    request_id: str
    only_prefill: bool = False
