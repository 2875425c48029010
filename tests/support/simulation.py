"""The real ingress client, admission, schedulers and KV transfers, joined by a network that a test controls."""

import asyncio
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from msgspec.structs import replace

from glm_ray.admission.controller import Controller
from glm_ray.api.client import EngineClient
from glm_ray.config.settings import AdmissionSettings
from glm_ray.errors import RequestError
from glm_ray.ipc.admission import Grant, Limits, Load, ReplicaReport, Reserve
from glm_ray.ipc.host_cache import HostLoad, HostStore
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.scheduler_output import SchedulerOutput
from glm_ray.kv_transfer.connector import KVConnector
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.models.step_time import Rates, StepTime
from glm_ray.replica.follower import Follower
from glm_ray.replica.leader import Leader
from glm_ray.scheduler.budget import StepTarget
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import (
    PAGE,
    Copier,
    Device,
    PoisonedError,
    Rank,
    Reader,
    always_drafting,
    image_scheduler,
    page_source,
    with_drafts,
)

TICK_S = 0.01


class Cluster:
    """Each link keeps its order. How fast each link, rank, copy and loop goes is random, and any of them may stall.

    A `hybrid` model has recurrent state, and pages that are the same on its three ranks. Any other has two ranks.
    """

    def __init__(
        self,
        seed,
        prefills=1,
        decodes=1,
        num_pages=24,
        max_num_seqs=4,
        hybrid=False,
        drafts=0,
        host_pages=0,
        only_copies=False,
        token_s=1e-4,
        priority_between_keys=False,
    ):
        self.random = random.Random(seed)
        self.failure_rate, self.replays = 0.0, 0
        self.messages_per_tick = [0, 0, 0, 1, 1, 5]  # on a link: one of these
        self.stall_rate = self.pause_rate = 0.0  # for each part, and each sequence, in each tick
        self.dead, self.stalled_until = set(), defaultdict(int)
        self.heard = defaultdict(list)  # the tokens of each request, a cancelled one's too
        self._links = defaultdict(deque)
        self._unread = defaultdict(list)
        self.limits = with_drafts(
            Limits(PAGE, num_pages, num_pages * PAGE, 10, max_num_seqs, hybrid, 5 * hybrid), drafts
        )
        self.limits = replace(self.limits, num_host_pages=host_pages, host_pages_per_checkpoint=3 * hybrid)
        self.limits = replace(self.limits, has_draft_layer=drafts > 0 and not only_copies)
        self._token_s, self._priority_between_keys = token_s, priority_between_keys
        self.copiers, self._followers = defaultdict(list), defaultdict(dict)
        self.pages_read = Counter()  # by the replica that they were read from
        roles = ("prefill", "decode") if prefills else ("decode",)
        self._roles, self._ticks, self._timers, self._reports = roles, 0, [], {}
        self.client = EngineClient(self._sender("ingress"), self._later)
        self._start_admission("admission")
        self.leaders, self.schedulers, self.devices, self.leases, self._connectors = {}, {}, {}, {}, defaultdict(dict)
        for role, count in (("prefill", prefills), ("decode", decodes)):
            for index in range(count):
                self.add_replica(role, f"{role}{index}")

    def now_s(self):
        return self._ticks * TICK_S

    def _later(self, delay_s, call):
        self._timers.append((self._ticks + delay_s / TICK_S, call))

    def _start_admission(self, name):
        self.admission, self.admission_name = Controller(self._roles, self._sender(name), self.now_s), name
        self.admission.settings = AdmissionSettings(
            max_queue_seconds=1000, priority_between_keys=self._priority_between_keys
        )
        for replica in sorted(self._reports.keys() - self.dead):
            self._links[replica, name].append(self._reports[replica])

    def replace(self, name):
        self.kill(name)
        self._later(3 * self.random.random(), lambda: self.add_replica(self._reports[name].role, f"{name}'"))

    def restart_admission(self):
        name = self.admission_name
        self.kill(name)
        self._later(0.5, lambda: self._start_admission(f"{name}'"))

    def add_replica(self, role, name):
        limits, hybrid = self.limits, self.limits.has_state
        drafter = always_drafting(limits.speculative_tokens * (role == "decode"), limits.has_draft_layer)
        images = image_scheduler(limits) if role == self._roles[0] else None
        scheduler = self.schedulers[name] = Scheduler(limits, drafter, target=self._new_target(), images=images)
        device = self.devices[name] = Device(limits, [Rank(limits) for _ in range(1 + hybrid)])
        contacts, self.leases[name] = [], [0] * limits.max_num_seqs
        host = defaultdict(dict)
        for index, rank in enumerate(device.ranks):
            if limits.num_host_pages:
                self._add_copier(name, index, Copier(device.ranks, index, host, limits))
            source = page_source(name, index, hybrid)
            connector = f"{name}/connector{index}" if role == "decode" and "prefill" in self._roles else None
            contacts.append(RankContact(f"{name}/{index}", source, connector))
            if connector:
                reader = Reader(rank, self)
                self._connectors[name][connector] = (
                    reader,
                    KVConnector(reader, self._endpoint(connector), 1000, self.now_s),
                )
        self.leaders[name] = Leader(
            *(self._endpoint(name), scheduler, device.launch, contacts, f"{name}/owner"),
            clock=self.now_s,
            leases=self.leases[name],
            copier=next(iter(self.copiers[name]), None),
        )
        self._reports[name] = ReplicaReport(name, role, name, [], self.limits, Load())
        self.admission.handle(name, self._reports[name])

    def _new_target(self):
        """Its clock stands still, so it learns nothing. With a high `token_s`, chunks are short and steps are long."""
        return StepTarget(StepTime(Rates(0.001, 0.001, self._token_s, 1e-5, 1e-5)), lambda: 0.0)

    def _add_copier(self, name, index, copier):
        copier.pinned_pages = self.random.choice([0, copier.pinned_pages])
        self.copiers[name].append(copier)
        if index:
            self._followers[name][f"{name}/{index}"] = Follower(self._endpoint(f"{name}/{index}"), name, None, copier)

    def _endpoint(self, name):
        return SimpleNamespace(send=self._sender(name), flush=lambda: None)

    def _sender(self, name):
        def send(peer, message):
            if isinstance(message, SchedulerOutput):  # its lag is that of the rank, which has it from `launch`
                return
            if isinstance(message, Grant):
                self._check_grant(message)
            if peer in self.dead:
                self._links[peer, name].append(PeerLost())
            else:
                self._links[name, peer].append(message)

        return send

    def kill(self, name):
        """What it had sent may be lost in part. Only those who had a link with it are told."""
        self.dead.add(name)
        peers = {end for link in self._links if name in link for end in link if end.split("/")[0] != name}
        for peer in sorted(peers | {self.admission_name} - {name}):
            self._cut(name, peer)

    def give_up(self, name, peer):
        """As after a silence: `name` takes a living peer for dead, whose own messages go on coming."""
        self._cut(name, peer)
        self._deliver(peer, name, PeerLost())
        if self.random.random() < 0.7:  # what made it silent lasts
            links = [(name, peer), (name, self.random.choice([peer, "ingress"]))]
            self.stalled_until.update(dict.fromkeys(links, self._ticks + 150))
            self.stalled_until.update(dict.fromkeys(self._connectors[peer], self._ticks + 100))

    def _cut(self, name, peer):
        link = self._links[name, peer]
        for _ in range(self.random.randint(0, len(link))):
            link.pop()
        link.append(PeerLost())

    async def tick(self):
        self._ticks += 1
        for timer in [timer for timer in self._timers if timer[0] <= self._ticks]:
            self._timers.remove(timer)
            timer[1]()
        if self.client.admission is None and self.admission_name not in self.dead and self._runs("reconnect"):
            self.client.connect(self.admission_name)
        for ends, link in [item for item in self._links.items() if item[1] and self._runs(item[0])]:
            for _ in range(min(len(link), self.random.choice(self.messages_per_tick))):
                self._deliver(*ends, link.popleft())
        for name in [name for name in self.leaders if name not in self.dead]:
            self._run_replica(name)
        if self._ticks % 10 == 0 and self.admission_name not in self.dead:
            self.admission.tick()
        await asyncio.sleep(0)

    def _runs(self, part):
        if self.stalled_until[part] > self._ticks:
            return False
        if self.random.random() < self.stall_rate:
            self.stalled_until[part] = self._ticks + self.random.choice([3, 10, 60])
        return True

    def _run_replica(self, name):
        choose, ranks = self.random, self.devices[name].ranks
        for rank in ranks:
            if (rank.steps or rank.reached > rank.passed) and self._runs(rank) and choose.random() < 0.3:
                rank.advance(ranks)
        for address, (reader, connector) in self._connectors[name].items():
            if (self._unread[address] or connector._transfers) and self._runs(address):
                reader.advance(choose.choice([1, 100, 100]))
                connector.turn(self._unread.pop(address))
        for copier in self.copiers[name]:
            if self._runs(copier):
                copier.pinned_pages = min(copier.pinned_pages + 1, self.limits.num_host_pages)
                copier.advance(choose.choice([0, 1, 1, 100]), [choose.choice([HostLoad, HostStore])])
        for address, follower in self._followers[name].items():
            follower.turn(self._unread.pop(address, []))
        if self.pause_rate:  # as for a grammar's mask
            for sequence in self.schedulers[name].live.values():
                sequence.paused ^= choose.random() < (0.1 if sequence.paused else self.pause_rate)
        if self._runs(name) and choose.random() < 0.6:
            try:
                self.leaders[name].turn(self._unread.pop(name, []))
            except PoisonedError:
                self.replace(name)

    def _check_grant(self, grant):
        for account in map(self.admission.ledger.accounts.get, grant.addresses.values()):
            assert account.reserved_pages <= self.limits.num_pages
            assert len(account.pages_by_request) <= self.limits.max_num_seqs

    def _deliver(self, sender, peer, message):
        if isinstance(message, Load):
            self._reports[sender] = replace(self._reports[sender], load=message)
            if sender not in self.dead:
                self._links[sender, self.admission_name].append(self._reports[sender])
        elif peer.endswith("/owner"):
            self.admission.handle(sender, message)
        elif peer.startswith("admission"):
            self.replays += isinstance(message, Reserve) and message.is_replay
            if peer not in self.dead:
                self.admission.handle(sender, message)
        elif isinstance(message, WantPixels):
            self._sender(peer)(sender, Pixels(message.request_id, message.digest, canvas=message.digest))
        elif peer == "ingress":
            if peer not in self.dead:
                self.client.handle(sender, message)
        else:
            self._unread[peer].append((sender, message))

    async def generate(self, request):
        """The tokens that came, and the error that ended them, if any."""
        tokens = self.heard[request.id] = []
        try:
            async with self.client.generate(request) as stream:
                while not (tokens and tokens[-1].finish_reason):
                    tokens += await stream.read()
        except RequestError as error:
            return tokens, error
        return tokens, None

    async def finish(self, tasks):
        for _ in range(20_000):
            await self.tick()
            if all(task.done() for task in tasks) and self._is_idle():
                return
        raise AssertionError(f"a client hangs, or memory is held: {self.admission.status()}")

    def _is_idle(self):
        alive = [scheduler for name, scheduler in self.schedulers.items() if name not in self.dead]
        status = self.admission.status()
        return not (
            any(self._links.values())
            or self.admission_name in self.dead
            or (self.admission._ingresses or self.admission.ledger._grants)
            or any(messages for name, messages in self._unread.items() if name.split("/")[0] not in self.dead)
            or any(scheduler.live or scheduler.kv_cache.pool.available < self.limits.num_pages for scheduler in alive)
            or status["queued"]
            or any(
                replica["kv_tokens_reserved"] or replica["kv_tokens_in_use"] or replica["running"]
                for replica in status["replicas"]
            )
            or any(scheduler.kv_cache.slots_in_use or not is_at_rest(scheduler.kv_cache) for scheduler in alive)
        )


def is_at_rest(cache):
    """No host page or checkpoint is held, or lost."""
    pool, checkpoints = cache.host.pool, cache._checkpoints
    entries = [*pool.pages.values(), *pool.states.values()]
    return (
        pool._idle.keys() | pool._idle_spares.keys() == set(entries)
        and not (pool._extra_users or pool._forgotten)
        and sorted([page for entry in entries for page in entry.host_pages] + pool._free) == list(range(pool.capacity))
        and len(checkpoints) + len(checkpoints._unused) == checkpoints._capacity
        and not (checkpoints._locks or checkpoints._replies)
    )
