"""Between prefill's rank 0 and decode's, and from there to the connectors.

kv_transfer/protocol.py shows their order.
"""

from typing import NamedTuple

import msgspec

from glm_ray.ipc.records import Record, Tagged
from glm_ray.ipc.requests import Request, Token

STAGING = -1  # among a rank's pools. Its rows are single bytes


class Pool(NamedTuple):
    """Memory with a row for each page, or for each block of state."""

    address: int
    row_bytes: int


class Units(NamedTuple):
    """Which of a cache's heads, or of a page's entries, one rank holds. Zeros follow them, up to `capacity`."""

    start: int
    stop: int
    step: int
    capacity: int

    @property
    def held(self) -> range:
        return range(self.start, self.stop, self.step)


class Array(NamedTuple):
    """One declared cache in one layer of a section: [repeats, the units' capacity, unit_bytes]."""

    offset: int
    repeats: int
    unit_bytes: int


class Section(NamedTuple):
    """The part of each row of a pool that has the layers with one kind of cache, in the model's order."""

    kind: str  # the same in every layout
    is_state: bool
    pool: int
    offset: int
    num_layers: int
    layer_bytes: int
    arrays: tuple[Array, ...]
    units: Units

    @property
    def size_bytes(self) -> int:
        return self.num_layers * self.layer_bytes

    def cut(self, first: int, stop: int) -> "Section":
        """Some of its layers, as far as it has them."""
        num_layers = min(stop, self.num_layers) - first
        return self._replace(offset=self.offset + first * self.layer_bytes, num_layers=num_layers)


class PageSource(Record):
    """Where one rank's pages and recurrent state can be read."""

    kv_format_id: str  # a hash of all that must be equal on both sides
    agent_name: str
    agent_metadata: bytes
    pools: list[Pool]
    sections: list[Section]
    device_index: int
    stage: int = 0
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
    """The first `num_pages` of the offered pages are computed on every rank."""

    request_id: str
    num_pages: int
    first_token: Token | None  # comes with the last pages


class Release(Tagged):
    """Decode reads no more of this request, so prefill may free it."""

    request_id: str


class Strip(NamedTuple):
    """The bytes of each row that a Pull reads, and where in a row they land."""

    remote_pool: int
    remote_offset: int
    local_pool: int
    local_offset: int
    size_bytes: int


class PassOn(Record):
    """The connectors of the ranks that need the same bytes, and where they can read the rank that has pulled them."""

    source: PageSource
    connectors: list[str]


class Pull(Tagged):
    """Tells a decode rank's connector to read pages, or a slot's state, from `source` straight into their place."""

    request_id: str
    source: PageSource
    remote_rows: list[int]
    local_rows: list[int]
    strip: Strip | None = None  # None: whole rows of the first pool
    lease: Lease | None = None  # to check after the read; None: it reads from a rank of its own replica
    pass_on: PassOn | None = None
    ticket: int = 0  # comes back in the answer


class Input(Record):
    source: PageSource
    section: Section


class Output(Record):
    section: Section
    is_own: bool  # the rank that makes it holds it too
    pass_on: PassOn


class Reshard(Tagged):
    """Tells a connector to read `inputs` into its staging memory, and make `outputs` of the same layers."""

    request_id: str
    inputs: list[Input]
    outputs: list[Output]
    remote_rows: list[int]
    local_rows: list[int]
    lease: Lease


class Pulled(Tagged):
    """The answer to one Pull or Reshard. Nothing writes to its rows any more, on any rank, even if it failed."""

    request_id: str
    error: str | None
    ticket: int = 0


class Forget(Tagged):
    """Tells a connector to drop its connection to a rank that was lost."""

    agent_name: str
