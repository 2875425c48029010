"""Between prefill's rank 0 and decode's, and from there to the connectors.

kv_transfer/protocol.py shows their order.
"""

from typing import NamedTuple

import msgspec

from glm_ray.ipc.records import Record, Tagged
from glm_ray.ipc.requests import Request, Token


class RegionSource(NamedTuple):
    """One rank's part of a region of the pages. Ranks with the same `shard` hold the same bytes."""

    address: int
    shard: int


class PageSource(Record):
    """Where one rank's pages and recurrent state can be read."""

    kv_format_id: str  # a hash of all that must be equal on both sides
    agent_name: str
    agent_metadata: bytes
    regions: list[RegionSource]
    device_index: int
    state_address: int | None = None  # None: the model has no recurrent state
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


class StateSlots(NamedTuple):
    remote: int
    local: int


class Pull(Tagged):
    """Tells a decode rank's connector to read one region of these pages from `source`."""

    request_id: str
    source: PageSource
    remote_pages: list[int]
    local_pages: list[int]
    slots: StateSlots | None = None  # to read the recurrent state too
    lease: Lease | None = None  # to check after the read; None: it reads from a rank of its own replica
    region: int = 0


class Pulled(Tagged):
    """The answer to one Pull. Nothing writes to its pages any more, even if it failed."""

    request_id: str
    error: str | None


class Forget(Tagged):
    """Tells a connector to drop its connection to a rank that was lost."""

    agent_name: str
