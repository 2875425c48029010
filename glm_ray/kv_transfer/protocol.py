"""The two sides of moving a request from a prefill replica to a decode replica. No torch.

    prefill                         decode
    Offer         ───────────────▶  takes pages, and looks in its own prefix cache
    PagesReady    ───────────────▶  pulls what it lacks, on every rank       (after each chunk)
    PagesReady + first token ────▶  pulls the rest and any recurrent state, and starts decoding
                  ◀───────────────  Release

Prefill keeps offered pages until the Release, even after an abort, since decode may be reading them. That lease also
ends when the link between the two does, and prefill may be the first to see it break, while reads still succeed. So
its rank 0 keeps each lease's number in a word of memory, which it clears before it frees the pages, and decode reads
that word after each read of pages (mover.py). If the number is still there, nothing had been overwritten. Asking by
message would make the stream wait for the end of prefill's step.

Transfers run beside steps, and only rank 0 says when a step is complete. That is enough because no rank touches a page
or state after its part of a step's last all-reduce: by then, on all ranks, what the step computed can be read, and
what it frees can be overwritten.

Pages that are the same on all ranks leave the prefill host once: each decode rank pulls a share of them, and then
reads the other shares from the ranks beside it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glm_ray.ipc.counters import Counters
from glm_ray.ipc.kv_transfer import Forget, Lease, Offer, PageSource, PagesReady, Pull, Pulled, Release
from glm_ray.ipc.requests import Abort, Token
from glm_ray.ipc.transport import Send
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Sequence


@dataclass
class _Outbound:
    sequence: Sequence
    client: str
    decode: str
    offer: Offer | None = None  # once it has been sent
    announced_pages: int = 0
    first_token: Token | None = None
    settled: bool = False  # decode has been told all it will be told


class Sender:
    """Prefill's side."""

    def __init__(self, scheduler: Scheduler, sources: list[PageSource], leases: np.ndarray, send: Send) -> None:
        """`leases` is the memory at `sources[0].leases_address`."""
        self._scheduler, self._sources, self._leases, self._send = scheduler, sources, leases, send
        self._lease_numbers = itertools.count(1)
        self._outbound: dict[str, _Outbound] = {}

    def add(self, sequence: Sequence, client: str, decode: str) -> None:
        sequence.holds += 1
        self._outbound[sequence.request.id] = _Outbound(sequence, client, decode)

    def sampled(self, token: Token) -> None:
        if token.request_id in self._outbound and not token.finish_reason:
            self._outbound[token.request_id].first_token = token

    def release(self, request_id: str) -> None:
        """Decode has all that it wants, or wants nothing more."""
        if outbound := self._outbound.pop(request_id, None):
            if outbound.offer:
                self._leases[outbound.offer.slot] = 0
            self._scheduler.end(outbound.sequence)
            self._scheduler.let_go(outbound.sequence)

    def lose(self, decode: str) -> list[str]:
        """Ends the leases of that replica, and returns their requests."""
        request_ids = [request_id for request_id, outbound in self._outbound.items() if outbound.decode == decode]
        for request_id in request_ids:
            if self._outbound[request_id].offer:  # if it lives, the offer may reach it after it has started afresh
                self._send(decode, Abort(request_id))
            self.release(request_id)
        return request_ids

    def advance(self) -> None:
        """Tell decode what has changed."""
        for request_id, outbound in list(self._outbound.items()):
            sequence = outbound.sequence
            if sequence.ended and not outbound.first_token:
                if not outbound.offer:
                    self.release(request_id)
                elif not outbound.settled:
                    outbound.settled = True
                    self._send(outbound.decode, Abort(request_id))
            elif sequence.pages and not outbound.settled:
                self._announce(outbound)

    def _announce(self, outbound: _Outbound) -> None:
        sequence = outbound.sequence
        if not outbound.offer and sequence.slot is not None:
            number = self._leases[sequence.slot] = next(self._lease_numbers)
            outbound.offer = Offer(
                sequence.request, outbound.client, self._sources, sequence.pages, sequence.slot, number
            )
            self._send(outbound.decode, outbound.offer)
        outbound.settled = outbound.first_token is not None
        ready = len(sequence.pages) if outbound.settled else sequence.computed // self._scheduler.limits.page_size
        if outbound.settled or ready > outbound.announced_pages:
            outbound.announced_pages = ready
            self._send(outbound.decode, PagesReady(sequence.request.id, ready, outbound.first_token))


@dataclass
class _Inbound:
    sequence: Sequence
    prefill: str
    offer: Offer
    ready_pages: int = 0
    requested_pages: int = 0
    moving_tokens: int = 0
    awaited_answers: int = 0  # one per pull
    first_token: Token | None = None
    ready_at_s: float = 0.0  # when the latest pages were announced
    requested_all: bool = False
    shares: dict[int, list[int]] = field(default_factory=dict)  # by rank: pages that only it has been told to pull


class RankContact(NamedTuple):
    address: str
    source: PageSource | None  # if other ranks read its pages
    connector: str | None  # its transfer thread, on a decode rank that gets its prompts from prefill


class Receiver:
    """Decode's side."""

    def __init__(
        self, scheduler: Scheduler, ranks: list[RankContact], send: Send, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self.received_tokens = 0
        self._scheduler, self._send, self._counters, self._clock = scheduler, send, counters, clock
        self._connectors = [rank.connector for rank in ranks if rank.connector]
        self._own_sources = [rank.source for rank in ranks if rank.source]
        self._inbound: dict[str, _Inbound] = {}
        self._sources: dict[str, list[PageSource]] = {}  # by prefill address

    def add(self, sequence: Sequence, prefill: str, offer: Offer) -> None:
        sequence.holds += 1
        self._sources[prefill] = offer.sources
        self._inbound[sequence.request.id] = _Inbound(sequence, prefill, offer)

    def awaits(self, request_id: str) -> bool:
        return request_id in self._inbound

    def pages_ready(self, message: PagesReady) -> None:
        if inbound := self._inbound.get(message.request_id):
            inbound.ready_pages, inbound.first_token = message.num_pages, message.first_token
            inbound.ready_at_s = self._clock()

    def pulled(self, message: Pulled) -> None:
        if inbound := self._inbound.get(message.request_id):
            inbound.awaited_answers -= 1
            if message.error is not None:  # it may have written anything
                sequence = inbound.sequence
                self._scheduler.pool.taint(sequence.pages[sequence.computed // self._scheduler.limits.page_size :])

    def lose(self, prefill: str) -> list[str]:
        """Returns the requests that can't complete without that replica."""
        if sources := self._sources.pop(prefill, None):
            for connector, source in zip(self._connectors, sources, strict=True):
                for agent_name in dict.fromkeys([source.agent_name, sources[0].agent_name]):  # rank 0 has the leases
                    self._send(connector, Forget(agent_name))
        return [request_id for request_id, inbound in self._inbound.items() if inbound.prefill == prefill]

    def advance(self) -> list[Token]:
        """Pull what is ready. Returns the first token of each request that now has all its KV."""
        first_tokens = []
        for request_id, inbound in list(self._inbound.items()):
            sequence = inbound.sequence
            if sequence.slot is not None and not sequence.ended:
                if not inbound.awaited_answers:
                    self._spread(inbound)
                self._pull(inbound, sequence.slot)
            if inbound.awaited_answers:
                continue
            if not sequence.ended:
                self.received_tokens += inbound.moving_tokens
                inbound.moving_tokens = 0
                if not (sequence.pages and inbound.first_token):
                    continue
                sequence.cached_tokens = inbound.first_token.cached_tokens  # received KV is no cache hit
                sequence.joules = inbound.first_token.joules
                self._scheduler.receive(sequence, inbound.first_token.token_id)
                first_tokens.append(inbound.first_token)
                self._counters.observe("transfer", self._clock() - inbound.ready_at_s)
            del self._inbound[request_id]
            self._send(inbound.prefill, Release(request_id))
            self._scheduler.let_go(sequence)
        return first_tokens

    def _pull(self, inbound: _Inbound, slot: int) -> None:
        sequence, offer, page_size = inbound.sequence, inbound.offer, self._scheduler.limits.page_size
        if inbound.requested_all:
            return
        inbound.requested_all = inbound.first_token is not None
        first, stop = max(inbound.requested_pages, sequence.computed // page_size), inbound.ready_pages
        inbound.requested_pages, count = stop, max(0, stop - first)
        if count:
            inbound.moving_tokens += min(stop * page_size, len(sequence.tokens)) - first * page_size
        lease = Lease(offer.sources[0], offer.slot, offer.lease_number)
        for rank, source in enumerate(offer.sources):
            part = slice(first, stop)
            if source.same_on_all_ranks:
                part = slice(*(first + count * edge // len(offer.sources) for edge in (rank, rank + 1)))
                inbound.shares.setdefault(rank, []).extend(sequence.pages[part])
            slots = (offer.slot, slot) if inbound.requested_all and source.state_address is not None else None
            pull = Pull(sequence.request.id, source, offer.pages[part], sequence.pages[part], slots, lease)
            self._ask(inbound, rank, pull)

    def _spread(self, inbound: _Inbound) -> None:
        for holder, pages in inbound.shares.items():
            for rank in range(len(self._connectors)):
                if rank != holder:
                    self._ask(inbound, rank, Pull(inbound.sequence.request.id, self._own_sources[holder], pages, pages))
        inbound.shares = {}

    def _ask(self, inbound: _Inbound, rank: int, pull: Pull) -> None:
        if pull.local_pages or pull.slots:
            inbound.awaited_answers += 1
            self._send(self._connectors[rank], pull)
