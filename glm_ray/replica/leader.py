"""Rank 0 of a replica: it alone hears from the outside, and decides what every rank does. No torch."""

import time
from collections.abc import Callable

import numpy as np

from glm_ray.ipc.admission import Load, Scheduling
from glm_ray.ipc.counters import Counters
from glm_ray.ipc.host_cache import HostProgress
from glm_ray.ipc.images import Pixels
from glm_ray.ipc.kv_transfer import Offer, PagesReady, Pulled, Release
from glm_ray.ipc.messages import Message
from glm_ray.ipc.pipeline import ActivationPiece
from glm_ray.ipc.power import Allowance, Readings
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.requests import Abort, Failed, Request, Submit, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.ipc.transport import Endpoint
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.kv_transfer.receiver import Receiver
from glm_ray.kv_transfer.sender import Sender
from glm_ray.power.governor import Governor
from glm_ray.replica.base_engine import PAUSE_S, BaseEngine, Launched
from glm_ray.replica.cancelled_work import CancelledWork
from glm_ray.replica.engine import Engine
from glm_ray.replica.host_copies import RankCopier, ReplicaCopier
from glm_ray.replica.pipeline.engine import PipelinedEngine
from glm_ray.replica.pipeline.stages import Stages
from glm_ray.sampling.logits_processors import LogitsProcessors
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Sequence

_REPORT_PERIOD_S = 0.1
_PREEMPTED = "it was preempted, and only a prefill replica can compute its images again"


class Leader:
    """Joins the engine to the network: requests and KV transfers come in, and steps, tokens and reports go out."""

    def __init__(
        self,
        endpoint: Endpoint,
        scheduler: Scheduler,
        launch: Callable[[SchedulerOutput], Launched],
        ranks: list[RankContact],
        owner: str,
        governor: Governor | None = None,
        clock: Callable[[], float] = time.monotonic,
        processors: LogitsProcessors | None = None,
        leases: np.ndarray | None = None,
        copier: RankCopier | None = None,
        stages: Stages | None = None,
    ) -> None:
        """`owner` is the address of the process that started the replica, which passes its load on to Admission.

        `ranks` begins with this one. `leases` is the memory that decode replicas read, on a replica that offers pages.
        With `stages`, steps go through those and not to `launch`.
        """
        self._endpoint, self._scheduler, self._launch_here, self._owner = endpoint, scheduler, launch, owner
        self._followers = [rank.address for rank in ranks[1:]]
        self._own_replica = {owner, *self._followers, *(rank.connector for rank in ranks)}
        self._governor, self._clock = governor, clock
        self._counters = Counters()
        self._cancelled_work = CancelledWork(self._counters)
        self._copier = ReplicaCopier(copier, self._followers, endpoint, self._counters, clock) if copier else None
        self._stages = stages
        self._engine: BaseEngine
        if stages:
            self._engine = PipelinedEngine(scheduler, stages, governor, processors, self._copier)
        else:
            self._engine = Engine(scheduler, self._launch, governor, processors, self._copier)
        leases = np.zeros(0, np.int64) if leases is None else leases
        self._sender = Sender(scheduler, [rank.source for rank in ranks if rank.source], leases, endpoint.send)
        self._receiver = Receiver(scheduler, ranks, endpoint.send, self._counters, clock)
        self._clients: dict[str, str] = {}  # each request's ingress, until the request finishes, moves on or is ended
        self._reported, self._reported_at_s = Load(), 0.0

    def run(self) -> None:
        is_busy = False
        while True:
            if is_busy:
                messages = self._endpoint.receive(timeout_s=0)
            elif self._engine.is_waiting:
                messages = self._endpoint.receive(PAUSE_S)
            else:
                messages = self._endpoint.receive()
            is_busy = self.turn(messages)

    def turn(self, messages: list[tuple[str, Message]]) -> bool:
        """Takes in messages, and makes one step. False if there is nothing to do, or no watts to do it with."""
        for sender, message in messages:
            self._handle(sender, message)
        self._advance_transfers()
        tokens = self._engine.step()
        for token in tokens or ():
            self._sender.sampled(token)
            self._deliver(token)
        while self._engine.refused:
            refusal = self._engine.refused.pop()
            self._endpoint.send(self._clients.pop(refusal.request_id), refusal)
        while self._scheduler.needing_tower:
            request_id = self._scheduler.needing_tower.pop().request.id
            self._endpoint.send(self._clients.pop(request_id), Failed(request_id, _PREEMPTED, is_preempted=True))
        has_changed = self._advance_transfers()
        self._ask_for_pixels()
        self._report()
        self._endpoint.flush()
        return tokens is not None or has_changed

    def _launch(self, step: SchedulerOutput) -> Launched:
        """On every rank."""
        for follower in self._followers:
            self._endpoint.send(follower, step.without_pixels())
        self._ask_for_pixels()  # so that they come while this step runs
        self._sender.advance()  # so that decode gets ready while the first chunk computes
        self._endpoint.flush()
        return self._launch_here(step)

    def _ask_for_pixels(self) -> None:
        for wanted in self._engine.wanted_pixels:
            if client := self._clients.get(wanted.request_id):
                self._endpoint.send(client, wanted)
        self._engine.wanted_pixels.clear()

    def _advance_transfers(self) -> bool:
        """True if a request was freed or can now run."""
        num_live = len(self._scheduler.live)
        self._sender.advance()
        # The ingress gets the first token from both replicas. This copy tells it that it no longer depends on prefill.
        first_tokens = self._receiver.advance()
        for token in first_tokens:
            self._deliver(token)
        return bool(first_tokens) or len(self._scheduler.live) != num_live

    def _handle(self, sender: str, message: Message) -> None:
        match message:
            case Submit(request, decode):
                sequence = self._add(request, sender, sends_kv=decode is not None)
                if sequence and decode:
                    self._sender.add(sequence, sender, decode)
            case Offer(request, client):
                if sequence := self._add(request, client, receiving=True):
                    self._receiver.add(sequence, sender, message)
                else:
                    self._endpoint.send(sender, Release(request.id))
            case Abort(request_id, payer):
                self._cancelled_work.note_abort(request_id, self._scheduler.live.get(request_id), sender, payer)
                # Prefill may abort a request too, but only until its KV has arrived.
                if sender == self._clients.get(request_id) or self._receiver.awaits(request_id):
                    self._end(request_id)
            case ActivationPiece() if self._stages:
                self._stages.inbox.add(message)
            case Pixels():
                self._engine.supply(message)
            case PagesReady():
                self._receiver.pages_ready(message)
            case Pulled(request_id, error):
                self._receiver.pulled(message)
                if error is not None:
                    self._end(request_id, f"its KV transfer failed: {error}")
            case Release(request_id):
                if (ingress := self._clients.get(request_id)) and (sequence := self._scheduler.live.get(request_id)):
                    self._cancelled_work.note_release(sequence, ingress)
                self._end(request_id)
                self._sender.release(request_id)
            case HostProgress() if self._copier:
                self._copier.note(sender, message)
            case Readings(gpus) if self._governor:
                self._governor.read(gpus)
            case Allowance() if self._governor:
                self._governor.allow(message)
            case Scheduling():
                self._scheduler.follow(message)
            case PeerLost():
                self._lose(sender)

    def _add(self, request: Request, client: str, sends_kv: bool = False, receiving: bool = False) -> Sequence | None:
        try:
            sequence = self._engine.add(request, sends_kv=sends_kv, receiving=receiving)
        except ValueError as error:
            self._endpoint.send(client, Failed(request.id, str(error)))
            return None
        self._clients[request.id] = client
        return sequence

    def _deliver(self, token: Token) -> None:
        self._endpoint.send(self._clients[token.request_id], token)
        if token.finish_reason:
            del self._clients[token.request_id]

    def _end(self, request_id: str, failure: str | None = None, by_death: bool = False) -> None:
        """With a `failure` the ingress is told, and replays the request."""
        client = self._clients.pop(request_id, None)
        if client and failure:
            self._endpoint.send(client, Failed(request_id, failure, by_death))
        self._engine.abort(request_id)

    def _lose(self, peer: str) -> None:
        if peer in self._own_replica:
            raise ConnectionError("rank 0 lost contact with the rest of its replica")
        self._cancelled_work.forget(peer)
        for request_id in [request_id for request_id, client in self._clients.items() if client == peer]:
            # If that ingress is alive after all, it may have sent this request after it started afresh, and be waiting.
            self._end(request_id, "its replica lost contact with the ingress")
        for request_id in self._sender.lose(peer):
            self._end(request_id, "its decode replica died", by_death=True)
        for request_id in self._receiver.lose(peer):
            self._end(request_id, "its prefill replica died", by_death=True)

    def _report(self) -> None:
        """Tells the owner of the load: at once when the number of requests changes, and otherwise every so often."""
        scheduler, reported = self._scheduler, self._reported
        is_due = len(scheduler.live) != reported.running or self._clock() >= self._reported_at_s + _REPORT_PERIOD_S
        if not is_due and not self._counters.counts.by_key:  # a late Abort may be the last message for a long time
            return
        cache, page_size = scheduler.kv_cache, scheduler.limits.page_size
        load = Load(
            running=len(scheduler.live),
            kv_tokens_in_use=cache.pages_in_use * page_size,
            kv_tokens_received=self._receiver.received_tokens,
            preemptions=scheduler.preemptions,
            power=self._governor.report(scheduler) if self._governor else None,
            state_blocks_in_use=cache.state_blocks_in_use,
            host_tokens_in_use=cache.host.pool.in_use * page_size,
            host_tokens_pinned=cache.host.pool.capacity * page_size,
            gpu_hit_tokens=cache.gpu_hit_pages * page_size,
            host_hit_tokens=cache.host_hit_pages * page_size,
            gpu_evicted_tokens=cache.pool.num_evicted * page_size,
            host_evicted_tokens=cache.host.pool.num_evicted * page_size,
            host_loads=self._copier.num_loads if self._copier else 0,
            host_load_seconds=self._copier.load_seconds if self._copier else 0.0,
        )
        self._counters.add("cache_hit_tokens", load.gpu_hit_tokens - reported.gpu_hit_tokens, "gpu")
        self._counters.add("cache_hit_tokens", load.host_hit_tokens - reported.host_hit_tokens, "host")
        self._counters.add("cache_evicted_tokens", load.gpu_evicted_tokens - reported.gpu_evicted_tokens, "gpu")
        self._counters.add("cache_evicted_tokens", load.host_evicted_tokens - reported.host_evicted_tokens, "host")
        self._counters.add("kv_transferred_tokens", load.kv_tokens_received - reported.kv_tokens_received)
        self._counters.add("preemptions", load.preemptions - reported.preemptions)
        self._counters.add("draft_tokens", scheduler.drafted_tokens)
        self._counters.add("accepted_draft_tokens", scheduler.accepted_tokens)
        scheduler.drafted_tokens = scheduler.accepted_tokens = 0
        if scheduler.images:
            self._counters.add("encoded_images", scheduler.images.num_encoded)
            scheduler.images.num_encoded = 0
        if self._counters:
            self._endpoint.send(self._owner, self._counters.take())
        if load != reported:
            self._endpoint.send(self._owner, load)
            self._reported, self._reported_at_s = load, self._clock()
