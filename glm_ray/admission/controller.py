"""Admission's policy: reserve memory for a request on each pool that it needs, or queue it, or refuse it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from glm_ray.admission.ledger import Account, Ledger
from glm_ray.messages import (
    Capacity,
    Grant,
    Hello,
    Message,
    PeerLost,
    Refusal,
    ReplicaReport,
    Reserve,
    Unreserve,
)
from glm_ray.settings import AdmissionSettings, Role
from glm_ray.transport import Send


class _Waiting(NamedTuple):
    wish: Reserve
    ingress: str
    since_s: float


class _Granted(NamedTuple):
    ingress: str
    accounts: list[Account]


class Controller:
    """The queue is first come, first served, so that short prompts can't starve a long one."""

    def __init__(self, roles: tuple[Role, ...], send: Send, clock: Callable[[], float]) -> None:
        self.settings = AdmissionSettings()
        self._roles, self._send, self._clock = roles, send, clock
        self._ledger = Ledger()
        self._queue: OrderedDict[str, _Waiting] = OrderedDict()
        self._granted: dict[str, _Granted] = {}
        self._subscribers: set[str] = set()
        self._capacity = Capacity(None)

    def handle(self, sender: str, message: Message) -> None:
        match message:
            case Reserve():
                self._enqueue(sender, message)
            case Unreserve(request_id, only_prefill):
                self._release(request_id, only_prefill)
            case ReplicaReport():
                self._ledger.update(sender, message)
                self._publish_capacity()
            case Hello():
                self._subscribers.add(sender)
                self._send(sender, self._capacity)
            case PeerLost():
                self._lose(sender)
        self._admit()

    def expire(self) -> None:
        """Refuse what has waited too long. Call it a few times a second."""
        limit_s = self.settings.max_queue_seconds
        while (oldest := self._oldest()) and self._clock() - oldest.since_s > limit_s:
            self._refuse(oldest, 503, f"No replica had room for this request in max_queue_seconds ({limit_s:g}).")
            self._admit()

    def status(self) -> dict[str, Any]:
        return {
            "ready": self._capacity.max_model_len is not None,
            "queued": len(self._queue),
            "replicas": [_describe(account) for role in self._roles for account in self._ledger.pool(role)],
        }

    def _enqueue(self, ingress: str, wish: Reserve) -> None:
        waiting = self._queue[wish.request_id] = _Waiting(wish, ingress, self._clock())
        self._admit()
        most = self.settings.max_queued_requests
        if wish.request_id in self._queue and len(self._queue) > most:
            self._refuse(waiting, 429, f"The replicas are full, and so is the queue (max_queued_requests: {most}).")

    def _admit(self) -> None:
        while waiting := self._oldest():
            wish, most = waiting.wish, self._capacity.max_model_len
            if most is None:
                self._refuse(waiting, 503, "The model is not ready: a pool has no replica. See /status.")
            elif wish.prompt_tokens + wish.max_tokens > most:
                self._refuse(waiting, 400, f"The prompt and max_tokens together exceed max_model_len ({most}).")
            elif not self._grant(waiting):
                return

    def _grant(self, waiting: _Waiting) -> bool:
        wish = waiting.wish
        roles = self._roles[:1] if wish.max_tokens == 1 else self._roles  # the first pool samples the first token
        accounts = [account for role in roles if (account := self._ledger.choose(role, wish))]
        if len(accounts) < len(roles):
            return False
        for account in accounts:
            account.reserve(wish)
        del self._queue[wish.request_id]
        self._granted[wish.request_id] = _Granted(waiting.ingress, accounts)
        addresses = {account.report.role: account.report.address for account in accounts}
        self._send(waiting.ingress, Grant(wish.request_id, addresses))
        return True

    def _refuse(self, waiting: _Waiting, status: int, reason: str) -> None:
        del self._queue[waiting.wish.request_id]
        self._send(waiting.ingress, Refusal(waiting.wish.request_id, status, reason))

    def _release(self, request_id: str, only_prefill: bool = False) -> None:
        self._queue.pop(request_id, None)
        if granted := self._granted.get(request_id):
            for account in granted.accounts:
                if account.report.role == "prefill" or not only_prefill:
                    account.release(request_id)
            if not only_prefill:
                del self._granted[request_id]

    def _lose(self, peer: str) -> None:
        self._subscribers.discard(peer)
        for entries in (self._queue, self._granted):
            for request_id in [request_id for request_id, entry in entries.items() if entry.ingress == peer]:
                self._release(request_id)
        self._ledger.accounts.pop(peer, None)
        self._publish_capacity()

    def _publish_capacity(self) -> None:
        complete = all(self._ledger.pool(role) for role in self._roles)
        lengths = [account.report.limits.max_model_len for account in self._ledger.accounts.values()]
        capacity = Capacity(min(lengths) if complete else None)
        if capacity != self._capacity:
            self._capacity = capacity
            for ingress in self._subscribers:
                self._send(ingress, capacity)

    def _oldest(self) -> _Waiting | None:
        return next(iter(self._queue.values()), None)


def _describe(account: Account) -> dict[str, Any]:
    report, limits = account.report, account.report.limits
    return {
        "id": report.id,
        "role": report.role,
        "shard_pids": report.shard_pids,
        **msgspec.structs.asdict(report.load),
        "kv_tokens_reserved": account.reserved_pages * limits.page_size,
        "kv_tokens_total": limits.num_pages * limits.page_size,
        "page_size": limits.page_size,
        "max_model_len": limits.max_model_len,
        "max_prefill_tokens": limits.max_prefill_tokens,
        "max_num_seqs": limits.max_num_seqs,
        "max_state_checkpoints": limits.num_checkpoints,
    }
