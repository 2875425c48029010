"""Decode's side of a KV transfer: it tells each rank's connector what to pull. protocol.py explains. No torch."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product

from glm_ray.ipc.counters import Counters
from glm_ray.ipc.kv_transfer import Forget, Lease, Offer, PagesReady, Pulled, Release
from glm_ray.ipc.requests import Token
from glm_ray.ipc.transport import Send
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.kv_transfer.routes import Routes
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
    routes: Routes
    stage: _Stage = _Stage.PULLING
    announced_pages: int = 0
    announced_at_s: float = 0.0
    first_token: Token | None = None
    requested_pages: int = 0
    pulls_in_flight: int = 0
    tokens_in_flight: int = 0


class Receiver:
    def __init__(
        self, scheduler: Scheduler, ranks: list[RankContact], send: Send, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self.received_tokens = 0
        self._scheduler, self._send, self._counters, self._clock = scheduler, send, counters, clock
        self._connectors = [rank.connector for rank in ranks if rank.connector]
        self._sources = [rank.source for rank in ranks if rank.source]
        self._routes: dict[str, Routes] = {}  # by the address of the prefill replica
        self._inbound: dict[str, _Inbound] = {}

    def add(self, sequence: Sequence, prefill: str, offer: Offer) -> None:
        self._scheduler.hold(sequence, Holder.RECEIVER)
        if prefill not in self._routes or self._routes[prefill].prefill != offer.sources:
            self._routes[prefill] = Routes(offer.sources, self._sources, self._connectors)
        self._inbound[sequence.request.id] = _Inbound(sequence, prefill, offer, self._routes[prefill])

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
        if routes := self._routes.pop(prefill, None):
            for connector, source in product(self._connectors, routes.prefill):
                self._send(connector, Forget(source.agent_name))
        return [request_id for request_id, inbound in self._inbound.items() if inbound.prefill == prefill]

    def advance(self) -> list[Token]:
        """Pulls what is ready. Returns the first token of each request that now has all its KV."""
        first_tokens = []
        for request_id, inbound in list(self._inbound.items()):
            sequence = inbound.sequence
            if sequence.cache.slot is not None and not sequence.has_ended and inbound.stage is _Stage.PULLING:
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
        request_id, lease = sequence.request.id, Lease(offer.sources[0], offer.slot, offer.lease_number)
        indices = slice(missing.start, missing.stop)
        orders = inbound.routes.of_pages(request_id, offer.pages[indices], sequence.cache.pages[indices], lease)
        if inbound.stage is _Stage.FINISHING:  # recurrent state is final only when the whole prompt has been computed
            orders += inbound.routes.of_state(request_id, offer.slot, slot, lease)
        inbound.pulls_in_flight += len(orders)
        for connector, order in orders:
            self._send(connector, order)
