"""Prefill's side of a KV transfer: it offers pages, and keeps them under a lease. protocol.py explains. No torch."""

import itertools
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from glm_ray.ipc.kv_transfer import Offer, PageSource, PagesReady
from glm_ray.ipc.requests import Abort, Token
from glm_ray.ipc.transport import Send
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Holder, Sequence

_NO_LEASE = 0


class _Stage(Enum):
    # A request is offered only once it has started. Otherwise each pool could wait for the other's memory.
    NOT_OFFERED = auto()
    ANNOUNCING = auto()  # decode hears of its pages as they are computed
    AWAITING_RELEASE = auto()  # decode has been sent the first token, or an Abort


@dataclass
class _Outbound:
    sequence: Sequence
    client: str
    decode: str
    stage: _Stage = _Stage.NOT_OFFERED
    leased_slot: int | None = None
    announced_pages: int = 0
    first_token: Token | None = None


class Sender:
    def __init__(self, scheduler: Scheduler, sources: list[PageSource], leases: np.ndarray, send: Send) -> None:
        """`leases` has a word for each slot, and is the memory at `sources[0].leases_address`."""
        self._scheduler, self._sources, self._leases, self._send = scheduler, sources, leases, send
        self._lease_numbers = itertools.count(_NO_LEASE + 1)
        self._outbound: dict[str, _Outbound] = {}

    def add(self, sequence: Sequence, client: str, decode: str) -> None:
        self._scheduler.hold(sequence, Holder.SENDER)
        self._outbound[sequence.request.id] = _Outbound(sequence, client, decode)

    def sampled(self, token: Token) -> None:
        """A first token that finishes its request leaves decode nothing to do, so that transfer is aborted."""
        if token.request_id in self._outbound and not token.finish_reason:
            self._outbound[token.request_id].first_token = token

    def release(self, request_id: str) -> None:
        """Decode has all that it wants, or wants nothing more."""
        if outbound := self._outbound.pop(request_id, None):
            if outbound.leased_slot is not None:
                self._leases[outbound.leased_slot] = _NO_LEASE
            self._scheduler.end(outbound.sequence)
            self._scheduler.let_go(outbound.sequence, Holder.SENDER)

    def lose(self, decode: str) -> list[str]:
        """Ends the leases of a decode replica that was lost, and returns the ids of their requests."""
        request_ids = [request_id for request_id, outbound in self._outbound.items() if outbound.decode == decode]
        for request_id in request_ids:
            if self._outbound[request_id].stage is not _Stage.NOT_OFFERED:
                # If that replica is alive after all, the offer may reach it after it has started afresh.
                self._send(decode, Abort(request_id))
            self.release(request_id)
        return request_ids

    def advance(self) -> None:
        """Tells decode what has changed."""
        for request_id, outbound in list(self._outbound.items()):
            if outbound.stage is _Stage.AWAITING_RELEASE:
                continue
            sequence = outbound.sequence
            if sequence.has_ended and not outbound.first_token:
                self._abort(request_id, outbound)
            elif sequence.cache.slot is not None:
                if outbound.stage is _Stage.NOT_OFFERED:
                    self._offer(outbound, sequence.cache.slot)
                if not sequence.cache.is_loading:  # or its cached tokens are not in its pages yet
                    self._announce(outbound)

    def _abort(self, request_id: str, outbound: _Outbound) -> None:
        if outbound.stage is _Stage.NOT_OFFERED:
            self.release(request_id)
        else:
            outbound.stage = _Stage.AWAITING_RELEASE
            self._send(outbound.decode, Abort(request_id))

    def _offer(self, outbound: _Outbound, slot: int) -> None:
        sequence, lease_number = outbound.sequence, next(self._lease_numbers)
        self._leases[slot] = lease_number
        outbound.stage, outbound.leased_slot = _Stage.ANNOUNCING, slot
        offer = Offer(sequence.request, outbound.client, self._sources, sequence.cache.pages, slot, lease_number)
        self._send(outbound.decode, offer)

    def _announce(self, outbound: _Outbound) -> None:
        sequence = outbound.sequence
        if outbound.first_token:
            outbound.stage = _Stage.AWAITING_RELEASE
            self._send(
                outbound.decode, PagesReady(sequence.request.id, len(sequence.cache.pages), outbound.first_token)
            )
        elif (full_pages := sequence.computed // self._scheduler.limits.page_size) > outbound.announced_pages:
            outbound.announced_pages = full_pages
            self._send(outbound.decode, PagesReady(sequence.request.id, full_pages, first_token=None))
