"""One sequence's part of the cache. Anyone may read it, and only this package changes it. No torch."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from glm_ray.ipc.images import PromptImage
from glm_ray.kv_cache.checkpoints import Edge
from glm_ray.kv_cache.host.pool import Entry


class PendingSave(NamedTuple):
    """A step in flight writes this checkpoint, which is locked until it has gone on to the host."""

    edge: Edge
    checkpoint: int


@dataclass(eq=False, slots=True)
class SequenceCache:
    tokens: "array[int]"  # the sequence's own, which grows as it samples
    salt: bytes  # starts the chain of its keys, so that it shares pages only with sequences of the same salt
    images: list[PromptImage] = field(default_factory=list)  # whose content is part of its keys
    slot: int | None = None  # on every rank, the index of its page table, sampling parameters and recurrent state
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as they have been needed
    # While it waits: how many of those were cached at the last look, and how many of them it could have started from.
    known_pages: int = 0
    usable_pages: int = 0

    unsaved_edges: list[Edge] = field(default_factory=list)  # at which its prompt is yet to save its state
    pending_saves: list[PendingSave] = field(default_factory=list)
    reply_key: bytes | None = None  # of the latest checkpoint within its reply

    # What it keeps in the host cache from eviction: its first pages, in order, and some checkpoints.
    host_pages: list[Entry] = field(default_factory=list)
    host_states: list[Entry] = field(default_factory=list)
    is_one_off: bool = False  # it is long and new, so what it stores is spare
    is_loading: bool = False
