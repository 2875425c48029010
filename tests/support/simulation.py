"""The real ingress client, admission, schedulers and hand-over, joined by a network that a test controls.

The model is a hash. A page holds token ids, and a sample is a hash of all that the sequence's pages hold, so any
page that is missing, stale or shared by mistake changes the output. Its recurrent state, if it has any, is the tokens
that it has been through, which must be exactly those before the step's. With a draft layer a
page also holds the token after each, and three drafts in four are right.
"""

import asyncio
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from msgspec.structs import replace

from glm_ray.admission.controller import Controller
from glm_ray.api.client import EngineClient
from glm_ray.engine.handover import RankContact
from glm_ray.engine.leader import Leader
from glm_ray.engine.plans import Samples
from glm_ray.engine.scheduler import Scheduler
from glm_ray.errors import RequestError
from glm_ray.messages import Grant, Limits, Load, PageSource, PeerLost, Pull, Pulled, ReplicaReport, Reserve
from glm_ray.settings import AdmissionSettings

PAGE = 4
POISON = 666  # a token that kills the replica that computes it
TICK_S = 0.01


class PoisonedError(Exception):
    pass


def next_token(context):
    return hash(tuple(context)) % 50


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    """Like a card, it runs a step some time after its launch: here, when the result is asked for."""

    def __init__(self, limits):
        self.memory = [[None] * PAGE for _ in range(limits.num_pages)]
        self.states = {} if limits.has_state else None  # by slot
        self.steps, self.followers = [], []
        self._checkpoints = [None] * limits.num_checkpoints
        self._tables, self._last, self._lengths = defaultdict(list), {}, {}
        self._has_draft_layer = limits.speculative_tokens > 0

    def launch(self, step):
        self.steps.append(step)
        if POISON in step.token_ids:
            raise PoisonedError
        return SimpleNamespace(done=lambda: False, wait=lambda: self._run(step))

    def _run(self, step):
        for slot, index, pages in step.new_pages:
            self._tables[slot][index:] = pages
        for slot, checkpoint in step.restores:
            self.states[slot] = [] if checkpoint is None else self._checkpoints[checkpoint]
        inputs = iter([self._last[slot] for slot in step.slots[: step.num_fed_back]] + step.token_ids)
        known_next = [None] * step.num_fed_back + step.next_token_ids
        sampled, accepted = [], []
        for index, (slot, rows, length) in enumerate(zip(step.slots, step.row_counts, step.lengths, strict=True)):
            start = self._lengths[slot] if step.is_speculative and index < step.num_fed_back else length - rows
            assert start <= length - rows
            context = self._read(slot, start, first := next(inputs))
            tokens = [*context, first]
            for _ in range(rows - 1):
                tokens.append(
                    next_token(tokens) + (hash((*tokens, 0)) % 4 == 0) if step.is_speculative else next(inputs)
                )
            ends = range(start + 1, len(tokens) + 1) if step.is_speculative else [len(tokens)]
            drawn = [next_token(tokens[:end]) for end in ends]
            right = next(n for n, end in enumerate(ends) if tokens[end : end + 1] != [drawn[n]])
            following = tokens[1 : ends[0]] + (drawn if known_next[index] is None else [known_next[index]])
            for position in range(start, len(tokens)):
                cell = tokens[position], following[position] if self._has_draft_layer else None
                self.memory[self._tables[slot][position // PAGE]][position % PAGE] = cell
            self._last[slot], self._lengths[slot] = drawn[right], ends[right]
            sampled += drawn + [None] * (max(step.row_counts) - rows) * step.is_speculative
            accepted.append(right)
            if self.states is not None:
                assert self.states[slot] == context
                self.states[slot] = tokens[: ends[right]]
        assert len({checkpoint for *_, checkpoint in step.saves}) == len(step.saves)
        for slot, length, checkpoint in step.saves:
            index = step.slots.index(slot)
            assert 0 <= step.lengths[index] - length < step.row_counts[index]
            self._checkpoints[checkpoint] = self.states[slot][:length]
        samples = Samples(sampled, [0.0] * len(sampled), None, None, accepted if step.is_speculative else None)
        assert all(follower._run(step) == samples for follower in self.followers)
        return samples

    def _read(self, slot, length, next_token_id):
        cells = [cell for page in self._tables[slot] for cell in self.memory[page]][:length]
        context = [token for token, _ in cells]
        assert not self._has_draft_layer or [token for _, token in cells] == [*context, next_token_id][1:]
        return context


def always_drafting(drafts):
    return SimpleNamespace(choose=lambda _: drafts, learn=lambda _: None) if drafts else None


class Cluster:
    """Each link keeps its order; which link delivers next, and who runs next, is random.

    A `hybrid` model has recurrent state, and pages that are the same on three ranks. Decode's ranks each have their
    own memory and run every step, though only rank 0's samples are used.
    """

    def __init__(self, seed, prefills=1, decodes=1, num_pages=24, max_num_seqs=4, hybrid=False, drafts=0):
        self.random = random.Random(seed)
        self.failure_rate, self.replays = 0.0, 0
        self.messages_per_tick = [0, 0, 0, 1, 1, 5]  # on a link: one of these
        self.dead = set()
        self._links = defaultdict(deque)
        self._inboxes = defaultdict(list)
        self.limits = Limits(PAGE, num_pages, num_pages * PAGE, 10, max_num_seqs, hybrid, 5 * hybrid, drafts)
        self.pages_read = Counter()  # by the replica that they were read from
        roles = ("prefill", "decode") if prefills else ("decode",)
        self._roles, self._ticks, self._timers, self._reports = roles, 0, [], {}
        self.client = EngineClient(self._sender("ingress"), self._later)
        self._start_admission("admission")
        self.leaders, self.schedulers, self.devices, self._ranks = {}, {}, {}, {}
        for role, count in (("prefill", prefills), ("decode", decodes)):
            for index in range(count):
                self.add_replica(role, f"{role}{index}")

    def now_s(self):
        return self._ticks * TICK_S

    def _later(self, delay_s, call):
        self._timers.append((self._ticks + delay_s / TICK_S, call))

    def _start_admission(self, name):
        self.admission, self.admission_name = Controller(self._roles, self._sender(name), self.now_s), name
        self.admission.settings = AdmissionSettings(max_queue_seconds=1000)
        self.client.connect(name)
        for replica in self._reports.keys() - self.dead:
            self._links[replica, name].append(self._reports[replica])

    def replace(self, name):
        self.kill(name)
        self._later(3 * self.random.random(), lambda: self.add_replica(self._reports[name].role, f"{name}'"))

    def restart_admission(self):
        name = self.admission_name
        self.kill(name)
        self._later(0.5, lambda: self._start_admission(f"{name}'"))

    def add_replica(self, role, name):
        drafting = always_drafting(self.limits.speculative_tokens * (role == "decode"))
        self.schedulers[name], self.devices[name] = Scheduler(self.limits, drafting=drafting), Device(self.limits)
        hybrid, ranks = self.limits.has_state, []
        for rank in range(3 if hybrid else 1):
            source = PageSource("", name, b"", 0, rank, 0 if hybrid else None, same_on_all_ranks=hybrid)
            ranks.append(RankContact(f"{name}/{rank}", source, f"{name}/mover{rank}" if role == "decode" else None))
            self._ranks[name, rank] = Device(self.limits) if rank and role == "decode" else self.devices[name]
        followers = {self._ranks[name, rank] for rank in range(len(ranks))} - {self.devices[name]}
        self.devices[name].followers = followers
        endpoint = SimpleNamespace(send=self._sender(name), flush=lambda: None)
        launch = self.devices[name].launch
        self.leaders[name] = Leader(endpoint, self.schedulers[name], launch, ranks, f"{name}/owner", clock=self.now_s)
        self._reports[name] = ReplicaReport(name, role, name, [], self.limits, Load())
        self.admission.handle(name, self._reports[name])

    def _sender(self, name):
        def send(peer, message):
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
            link = self._links[name, peer]
            for _ in range(self.random.randint(0, len(link))):
                link.pop()
            link.append(PeerLost())

    async def tick(self):
        self._ticks += 1
        for timer in [timer for timer in self._timers if timer[0] <= self._ticks]:
            self._timers.remove(timer)
            timer[1]()
        for (sender, peer), link in list(self._links.items()):
            for _ in range(min(len(link), self.random.choice(self.messages_per_tick))):
                self._deliver(sender, peer, link.popleft())
        for name, leader in self.leaders.items():
            if name not in self.dead and self.random.random() < 0.6:
                try:
                    leader.turn(self._inboxes.pop(name, []))
                except PoisonedError:
                    self.replace(name)
        if self._ticks % 10 == 0 and self.admission_name not in self.dead:
            self.admission.tick()
        await asyncio.sleep(0)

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
        elif peer == "ingress":
            if peer not in self.dead:
                self.client.handle(sender, message)
        elif isinstance(message, Pull):
            self._sender(peer)(sender, self._read(message, self._ranks[sender, int(peer[-1])]))
        elif peer in self.leaders:
            self._inboxes[peer].append((sender, message))

    def _read(self, pull, local):
        fails = pull.source.agent_name in self.dead or self.random.random() < self.failure_rate
        remote = self._ranks[pull.source.agent_name, pull.source.device_index]
        for remote_page, local_page in zip(pull.remote_pages, pull.local_pages, strict=True):
            local.memory[local_page][:] = [None] * PAGE if fails else remote.memory[remote_page]
        if pull.slots:
            local.states[pull.slots[1]] = None if fails else remote.states[pull.slots[0]]
        self.pages_read[pull.source.agent_name] += len(pull.local_pages)
        return Pulled(pull.request_id, "a planted fault" if fails else None)

    async def generate(self, request):
        """The tokens that came, and the error that ended them, if any."""
        tokens = []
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
            or any(inbox for name, inbox in self._inboxes.items() if name not in self.dead)
            or any(scheduler.live or scheduler.pool.available < self.limits.num_pages for scheduler in alive)
            or status["queued"]
            or any(
                each["kv_tokens_reserved"] or each["kv_tokens_in_use"] or each["running"] for each in status["replicas"]
            )
            or any(len(scheduler._free_slots) != self.limits.max_num_seqs for scheduler in alive)
        )
