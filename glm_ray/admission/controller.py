"""Admission's policy: reserve memory for a request on each pool that it needs, or queue it, or refuse it."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from glm_ray.admission.demand import replicas_wanted
from glm_ray.admission.ledger import Account, Ledger
from glm_ray.admission.power import Consumer, PowerView, Surplus, Vacancies
from glm_ray.admission.queue import Queue
from glm_ray.admission.seats import SEAT_WAIT_S, Seats, Unseated
from glm_ray.admission.waiting import Waiting
from glm_ray.config.settings import AdmissionSettings, Role
from glm_ray.errors import Cause
from glm_ray.ipc.admission import (
    Capacity,
    Cleared,
    Counts,
    Drained,
    FullQueue,
    Grant,
    LastWords,
    OpenRequests,
    Progress,
    Refusal,
    ReplicaReport,
    Reserve,
    Restore,
    Scheduling,
    Starting,
    Unreserve,
    Vacate,
)
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.messages import Message
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.transport import Send
from glm_ray.log import logger

_MAX_KEYS_REFUSED_EARLY = 32  # bounds the news of a full queue, which every ingress gets each time that it fills


class StartUp(NamedTuple):
    is_ready: bool
    num_ingresses: int  # that have connected
    phases: dict[str, list[str]]  # by replica


class Controller:
    def __init__(
        self, roles: tuple[Role, ...], send: Send, clock: Callable[[], float], expects_decode: bool = True
    ) -> None:
        self._settings = AdmissionSettings()
        self.ledger = Ledger()
        self.counters = Counters()  # of the whole deployment
        self._roles, self._send, self._clock = roles, send, clock
        self._queue, self._seats = Queue(), Seats()
        self._unseated: dict[str, Unseated] = {}  # by request, in order of arrival
        self._ingresses: dict[str, str] = {}  # the sender of each request, waiting or granted
        self._open_requests: dict[str, OpenRequests] = {}  # the last report of each connected ingress
        self._progress: dict[str, Progress] = {}  # by the address of the replica's actor
        self._is_draining = False
        self._expects_decode = expects_decode
        self._max_model_lens: dict[Role, int] = {}  # of each pool, when it last had a replica
        self._capacity = Capacity(None, expects_decode, lacks_a_pool=True)
        self._surpluses: dict[str | None, Surplus] = {}  # by GPU, and under None the deployment's
        self._starting: dict[str, Consumer] = {}  # by the address of the replica's actor
        self._vacancies = Vacancies(clock)
        self._is_power_short = False
        self._power_notice: str | None = None
        self._obstacle: str | None = None  # why no new request is taken, such as an impossible power budget
        self._last_failure: str | None = None
        self._granted_at_s = clock()

    @property
    def settings(self) -> AdmissionSettings:
        return self._settings

    @settings.setter
    def settings(self, settings: AdmissionSettings) -> None:
        self._settings = settings
        self._queue.set_priority_between_keys(settings.priority_between_keys)
        for reporter in self.ledger.reporters:
            self._send_scheduling(reporter)

    def handle(self, sender: str, message: Message) -> None:
        match message:
            case Reserve():
                self._reserve(message, sender)
            case Restore(request, addresses):
                self._ingresses[request.request_id] = sender
                self.ledger.enter(request, addresses)
                if request.seat:
                    self._seats.take(request.seat, sender)
            case Unreserve(request_id, only_prefill=True):
                self.ledger.release_prefill(request_id)
            case Unreserve(request_id):
                self._release(request_id)
            case Vacate(seat_id):
                self._seats.vacate(seat_id, sender)
                self._offer_seats()
            case Cleared(request_id):
                self.ledger.clear(request_id)
            case Starting(role, power):
                self._starting[sender] = Consumer(sender, role, power)
            case Progress():
                self._progress[sender] = message
            case ReplicaReport():
                self._progress.pop(sender, None)
                self._starting.pop(sender, None)
                if sender not in self.ledger.reporters:
                    self._send_scheduling(sender)
                if self.ledger.update(sender, message):
                    if not message.draining:
                        self._vacancies.fill(message.role)
                    self._divide_power()
                    self._publish_capacity()
            case Counts():
                self.counters.merge(message)
            case OpenRequests():
                self._open_requests[sender] = message
            case LastWords(reason):
                self._last_failure = reason
            case Hello():  # an ingress starts afresh, and will say again what it holds and wants
                self._release_all_of(sender)
                self._open_requests[sender] = OpenRequests(0)
                self._send(sender, self._capacity)
            case PeerLost():
                self._lose(sender)
        self._admit()
        self._publish_if_queue_changed()

    def tick(self) -> None:
        """Ten times a second: divide the watts anew, let drained replicas go, and refuse what has waited too long."""
        self._divide_power()
        self._publish_capacity()
        for reporter in self.ledger.drained():
            self._send(reporter, Drained())
        self._offer_seats()  # to a choice whose request has meanwhile been restored or replayed
        self._refuse_unseated()
        self._refuse_expired(self._queue.replays, "max_replay_wait_seconds")
        self._refuse_expired(self._queue.arrivals, "max_queue_seconds")
        self._queue.mark_overdue(arrived_before_s=self._clock() - self.settings.max_queue_seconds / 2)
        self._admit()
        self._publish_if_queue_changed()

    def demand(self, role: Role) -> float:
        """How many replicas the pool's work would fill. The queue counts only for a pool whose memory holds it up."""
        if not (pool := self.ledger.pool(role)):
            return 0.0
        first = self._queue.first()
        holds_up_queue = (
            first is not None
            and role in self._pools_needed(first.request)
            and all(account.memory_shortage(first.request) for account in pool)
        )
        queued = [waiting.request for waiting in self._queue] if holds_up_queue else []
        demand = replicas_wanted(pool, queued, self.settings)
        return min(demand, len(pool)) if self._is_power_short else demand  # another would only add its idle draw

    def status(self) -> dict[str, Any]:
        accounts = sorted(self.ledger.accounts.values(), key=lambda account: self._roles.index(account.report.role))
        return {
            "ready": self._is_ready(),
            "queued": len(self._queue),
            "in_progress": self._num_open_requests(),
            "replicas": [account.status() for account in accounts],
            "last_failure": self._last_failure,
            "power": self._power().status(),
        }

    def start_up(self) -> StartUp:
        phases = {account.report.id: ["ready"] for account in self.ledger.accounts.values()}
        phases |= {progress.replica_id: progress.phases for progress in self._progress.values()}
        return StartUp(self._is_ready(), len(self._open_requests), phases)

    def drain(self) -> int | None:
        """Has every ingress refuse new requests, for good. Those that are open are still queued and replayed.

        Returns how many are open, or None while some ingress has not confirmed that it refuses.
        """
        self._is_draining = True
        self._publish_capacity()
        is_confirmed = all(report.draining for report in self._open_requests.values())
        return self._num_open_requests() if is_confirmed and self._open_requests else None

    def _is_ready(self) -> bool:
        return not (self._capacity.lacks_a_pool or self._obstacle or self._is_draining)

    def _num_open_requests(self) -> int:
        return sum(report.count for report in self._open_requests.values())

    def _send_scheduling(self, reporter: str) -> None:
        self._send(reporter, Scheduling(self.settings.target_step_seconds, self.settings.priority_between_keys))

    def _power(self) -> PowerView:
        reports = (account.report for account in self.ledger.accounts.values())
        ready = [Consumer(report.address, report.role, report.load.power) for report in reports]
        vacant_watts = self._vacancies.idle_watts(self.settings.max_replay_wait_seconds)
        return PowerView([*ready, *self._starting.values()], self.settings, vacant_watts)

    def _divide_power(self) -> None:
        power = self._power()
        for address, allowance in power.allowances(self._surpluses).items():
            self._send(address, allowance)
        notice, obstacle = power.notice(), power.impossible()
        if notice and notice != self._power_notice:
            logger.warning(notice)
        self._power_notice, self._obstacle, self._is_power_short = notice, obstacle, power.is_short()

    def _reserve(self, request: Reserve, ingress: str) -> None:
        self._ingresses[request.request_id] = ingress
        if self._refuse_if_hopeless(request) or not self._seat(request, ingress):
            return
        if not self._queue and (accounts := self._find_room(request)):
            self._grant(request, accounts, waited_s=0.0)
        else:
            self._enqueue(request)

    def _seat(self, request: Reserve, ingress: str) -> bool:
        """False while its key is at its limit. A replay was within it, even if this Admission is new."""
        if not (seat := request.seat):
            return True
        if request.is_replay or self._seats.is_available(seat, ingress):
            self._seats.take(seat, ingress)
            return True
        self._unseated[request.request_id] = Unseated(request, seat, self._clock())
        return False

    def _offer_seats(self) -> None:
        for request, seat, _ in list(self._unseated.values()):
            if self._seats.is_available(seat, ingress := self._ingresses[request.request_id]):
                del self._unseated[request.request_id]
                self._reserve(request, ingress)

    def _refuse_unseated(self) -> None:
        for request, seat, since_s in list(self._unseated.values()):
            if self._clock() - since_s > SEAT_WAIT_S:
                limit = f"its limit of requests in flight (max_requests: {seat.max_requests})"
                self._refuse(request, 429, f"The key {seat.key_name} is at {limit}.", "key_limit")

    def _enqueue(self, request: Reserve) -> None:
        """A replay was admitted once, so the queue's length doesn't bound it."""
        works = (account.work_tokens(request) for account in self.ledger.pool(self._roles[0]))
        waiting = Waiting(request, self._clock(), min(works, default=request.prompt_tokens))
        self._queue.add(waiting)
        self._admit()
        if request.request_id in self._queue.arrivals and len(self._queue.arrivals) > self.settings.max_queued_requests:
            self._refuse(self._queue.one_too_many(waiting).request, 429, self._why_full(), "queue_full")

    def _why_full(self) -> str:
        return f"The queue is full (max_queued_requests: {self.settings.max_queued_requests}): {self._bottleneck()}."

    def _priorities_to_beat(self) -> dict[bytes, int]:
        if len(self._queue.arrivals) < self.settings.max_queued_requests:
            return {}
        return {line.key: line.best_priority for line in islice(self._queue.longest_lines(), _MAX_KEYS_REFUSED_EARLY)}

    def _publish_if_queue_changed(self) -> None:
        full = self._capacity.full_queue
        if self._priorities_to_beat() != (full.priorities_to_beat if full else {}):
            self._publish_capacity()

    def _pools_needed(self, request: Reserve) -> tuple[Role, ...]:
        return self._roles[:1] if request.max_tokens == 1 else self._roles  # the first pool samples the first token

    def _admit(self) -> None:
        while first := self._queue.first():
            if self._refuse_if_hopeless(first.request):
                continue
            if accounts := self._find_room(first.request):
                self._queue.serve(first, accounts[self._roles[0]].work_tokens(first.request))
                self._grant(first.request, accounts, waited_s=self._clock() - first.since_s)
            elif not first.request.is_replay and self._waits_for_its_own_key(first.request):
                self._queue.pass_over(first.request.key)
            else:
                break
        self._queue.end_passing()

    def _waits_for_its_own_key(self, request: Reserve) -> bool:
        """If so, holding other keys back would not get it in."""
        pools = filter(None, map(self.ledger.pool, self._pools_needed(request)))
        return any(all(account.is_filled_by_key(request) for account in pool) for pool in pools)

    def _find_room(self, request: Reserve) -> dict[Role, Account] | None:
        """A replica of each pool that it needs. None if some pool has no room for it now."""
        accounts = {}
        for role in reversed(self._pools_needed(request)):  # decode is the likelier to be full
            if not (account := self.ledger.choose(role, request, self.settings)):
                return None
            accounts[role] = account
        return accounts

    def _grant(self, request: Reserve, accounts: dict[Role, Account], waited_s: float) -> None:
        addresses = {role: account.report.address for role, account in accounts.items()}
        max_tokens = min(account.report.limits.max_model_len for account in accounts.values()) - request.prompt_tokens
        replica_ids = {role: accounts[role].report.id for role in self._roles if role in accounts}
        self.ledger.enter(request, addresses)
        self.counters.observe("queue", waited_s)
        self._granted_at_s = self._clock()
        self._send(
            self._ingresses[request.request_id],
            Grant(request.request_id, addresses, max_tokens if max_tokens < request.max_tokens else None, replica_ids),
        )

    def _bottleneck(self) -> str:
        """What keeps the first in line waiting."""
        if first := self._queue.first():
            for role in self._pools_needed(first.request):
                shortages = {account.shortage(first.request, self.settings) for account in self.ledger.pool(role)}
                if not shortages:
                    return f"the {role} pool has no replica"
                if None not in shortages:
                    return f"the {role} pool is short of {' and '.join(sorted(map(str, shortages)))}"
        return "requests ahead of it took the room"

    def _refuse_if_hopeless(self, request: Reserve) -> bool:
        """Refuses what no wait would admit.

        Only the prompt must fit. A replacement may have a slightly smaller pool, and then a long reply ends early.
        """
        max_model_len = self._capacity.max_model_len
        if max_model_len is not None and request.prompt_tokens >= max_model_len:
            self._refuse(request, 400, f"The prompt leaves no room in max_model_len ({max_model_len}).", "too_long")
        elif self._obstacle and not request.is_replay:
            self._refuse(request, 503, self._obstacle, "power_budget")
        else:
            return False
        return True

    def _refuse_expired(self, requests: dict[str, Waiting], setting: str) -> None:
        """`requests` is in order of arrival, and `setting` names its time limit."""
        limit_s = getattr(self.settings, setting)
        while (oldest := next(iter(requests.values()), None)) and self._clock() - oldest.since_s > limit_s:
            reason = f"This request waited longer than {setting} ({limit_s:g}): {self._bottleneck()}."
            self._refuse(oldest.request, 503, reason, "queue_timeout")

    def _refuse(self, request: Reserve, status: int, reason: str, cause: Cause) -> None:
        self._send(self._ingresses[request.request_id], Refusal(request.request_id, status, reason, cause))
        self._release(request.request_id)

    def _release(self, request_id: str) -> None:
        self._ingresses.pop(request_id, None)
        self._unseated.pop(request_id, None)
        if self._clock() - self._granted_at_s > self.settings.max_queue_seconds / 2:  # the queue stands still
            self._queue.forfeit(request_id)
        self._queue.remove(request_id)
        self.ledger.release(request_id)

    def _release_all_of(self, ingress: str) -> None:
        self._seats.vacate_all_of(ingress)
        for request_id in [request_id for request_id, sender in self._ingresses.items() if sender == ingress]:
            self._release(request_id)
        self._offer_seats()

    def _lose(self, peer: str) -> None:
        self._progress.pop(peer, None)
        self._starting.pop(peer, None)
        self._open_requests.pop(peer, None)
        self._release_all_of(peer)
        if (report := self.ledger.forget(peer)) and not report.draining:
            self._vacancies.add(report)
        self._publish_capacity()

    def _publish_capacity(self) -> None:
        """Tells the ingresses, if anything that they act on has changed."""
        for role in self._roles:
            if pool := self.ledger.pool(role):
                self._max_model_lens[role] = min(account.report.limits.max_model_len for account in pool)
        prompt_role = self._roles[0]
        has_decode = bool(self.ledger.pool("decode"))
        self._expects_decode = self._expects_decode or has_decode
        priorities_to_beat = self._priorities_to_beat()
        capacity = Capacity(
            max_model_len=min(self._max_model_lens.values()) if prompt_role in self._max_model_lens else None,
            decodes=self._expects_decode,
            lacks_a_pool=not self.ledger.pool(prompt_role) or (self._expects_decode and not has_decode),
            obstacle=self._obstacle,
            max_queued_requests=self.settings.max_queued_requests,
            max_queue_seconds=self.settings.max_queue_seconds,
            full_queue=FullQueue(self._why_full(), priorities_to_beat) if priorities_to_beat else None,
            draining=self._is_draining,
        )
        if capacity != self._capacity:
            self._capacity = capacity
            for ingress in self._open_requests:
                self._send(ingress, capacity)
