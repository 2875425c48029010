"""Decode's side of a KV transfer: it tells each rank's connector what to pull. protocol.py explains. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from glm_ray.ipc.counters import Counters
from glm_ray.ipc.kv_transfer import Forget, Lease, Offer, PageSource, PagesReady, Pull, Pulled, Release, StateSlots
from glm_ray.ipc.requests import Token
from glm_ray.ipc.transport import Send
from glm_ray.kv_transfer.protocol import RankContact, Read, plan_reads
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Holder, Sequence


class _Stage(Enum):
    PULLING = auto()  # more pages will be announced
    FINISHING = auto()  # the last pages and the recurrent state have been requested from prefill


@dataclass
class _Inbound:
    sequence: Sequence
    prefill: str
    offer: Offer
    stage: _Stage = _Stage.PULLING
    announced_pages: int = 0
    announced_at_s: float = 0.0
    first_token: Token | None = None
    requested_pages: int = 0
    pulls_in_flight: int = 0
    tokens_in_flight: int = 0
    to_pass_on: list[Read] = field(default_factory=list)  # what only one of its holders has been told to pull


class Receiver:
    def __init__(
        self, scheduler: Scheduler, ranks: list[RankContact], send: Send, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self.received_tokens = 0
        self._scheduler, self._send, self._counters, self._clock = scheduler, send, counters, clock
        self._connectors = [rank.connector for rank in ranks if rank.connector]
        self._local_sources = [rank.source for rank in ranks if rank.source]
        self._prefill_sources: dict[str, list[PageSource]] = {}  # by the address of the prefill replica
        self._inbound: dict[str, _Inbound] = {}

    def add(self, sequence: Sequence, prefill: str, offer: Offer) -> None:
        self._scheduler.hold(sequence, Holder.RECEIVER)
        self._prefill_sources[prefill] = offer.sources
        self._inbound[sequence.request.id] = _Inbound(sequence, prefill, offer)

    def awaits(self, request_id: str) -> bool:
        return request_id in self._inbound

    def pages_ready(self, message: PagesReady) -> None:
        if inbound := self._inbound.get(message.request_id):
            inbound.announced_pages, inbound.first_token = message.num_pages, message.first_token
            inbound.announced_at_s = self._clock()

    def pulled(self, message: Pulled) -> None:
        if inbound := self._inbound.get(message.request_id):
            inbound.pulls_in_flight -= 1
            if message.error is not None:  # a failed read may have written anything
                self._scheduler.kv_cache.taint_from(inbound.sequence.cache, inbound.sequence.computed)

    def lose(self, prefill: str) -> list[str]:
        """Has the connectors forget a prefill replica that was lost. Returns the requests that needed it."""
        if sources := self._prefill_sources.pop(prefill, None):
            for connector, source in zip(self._connectors, sources, strict=True):
                # Every connector also knows prefill's rank 0, where it reads the leases.
                for agent_name in dict.fromkeys([source.agent_name, sources[0].agent_name]):
                    self._send(connector, Forget(agent_name))
        return [request_id for request_id, inbound in self._inbound.items() if inbound.prefill == prefill]

    def advance(self) -> list[Token]:
        """Pulls what is ready. Returns the first token of each request that now has all its KV."""
        first_tokens = []
        for request_id, inbound in list(self._inbound.items()):
            sequence = inbound.sequence
            if sequence.cache.slot is not None and not sequence.has_ended:
                if not inbound.pulls_in_flight:
                    self._share_between_ranks(inbound)
                if inbound.stage is _Stage.PULLING:
                    self._pull_from_prefill(inbound, sequence.cache.slot)
            if inbound.pulls_in_flight or sequence.cache.is_loading:
                continue
            if not sequence.has_ended:
                self.received_tokens += inbound.tokens_in_flight
                inbound.tokens_in_flight = 0
                if inbound.stage is _Stage.PULLING:
                    continue
                first_tokens.append(self._start_decoding(inbound))
            del self._inbound[request_id]
            self._send(inbound.prefill, Release(request_id))
            self._scheduler.let_go(sequence, Holder.RECEIVER)
        return first_tokens

    def _start_decoding(self, inbound: _Inbound) -> Token:
        sequence, first_token = inbound.sequence, inbound.first_token
        assert first_token is not None
        # The client is told what prefill had cached, since only that saved any computing.
        sequence.cached_tokens, sequence.joules = first_token.cached_tokens, first_token.joules
        self._scheduler.receive(sequence, first_token.token_id)
        self._counters.observe("transfer", self._clock() - inbound.announced_at_s)
        return first_token

    def _pull_from_prefill(self, inbound: _Inbound, slot: int) -> None:
        """Requests the announced pages that are neither in this replica's prefix cache nor requested already."""
        sequence, offer, page_size = inbound.sequence, inbound.offer, self._scheduler.limits.page_size
        if inbound.first_token:
            inbound.stage = _Stage.FINISHING
        missing = range(max(inbound.requested_pages, sequence.computed // page_size), inbound.announced_pages)
        inbound.requested_pages = inbound.announced_pages
        if missing:
            inbound.tokens_in_flight += min(missing.stop * page_size, len(sequence.tokens)) - missing.start * page_size
        elif inbound.stage is _Stage.PULLING:
            return
        lease = Lease(offer.sources[0], offer.slot, offer.lease_number)
        for read in plan_reads(offer.sources, missing):
            source, indices = offer.sources[read.rank], slice(read.page_indices.start, read.page_indices.stop)
            pages = offer.pages[indices], sequence.cache.pages[indices]
            # Recurrent state is final only when the whole prompt has been computed.
            has_state = inbound.stage is _Stage.FINISHING and source.state_address is not None and read.region == 0
            slots = StateSlots(remote=offer.slot, local=slot) if has_state else None
            self._request(inbound, read.rank, Pull(sequence.request.id, source, *pages, slots, lease, read.region))
            if read.passed_on_to:
                inbound.to_pass_on.append(read)

    def _share_between_ranks(self, inbound: _Inbound) -> None:
        """Has each rank read, from the ranks beside it, the pages that they have pulled from prefill."""
        sequence = inbound.sequence
        for read in inbound.to_pass_on:
            pages = sequence.cache.pages[read.page_indices.start : read.page_indices.stop]
            pull = Pull(sequence.request.id, self._local_sources[read.rank], pages, pages, region=read.region)
            for rank in read.passed_on_to:
                self._request(inbound, rank, pull)
        inbound.to_pass_on = []

    def _request(self, inbound: _Inbound, rank: int, pull: Pull) -> None:
        if pull.local_pages or pull.slots:
            inbound.pulls_in_flight += 1
            self._send(self._connectors[rank], pull)
