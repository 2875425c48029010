"""The real ingress client, admission, schedulers and hand-over, joined by a network that a test controls.

The model is a hash. A page holds token ids, and a sample is a hash of all that the sequence's pages hold, so any
page that is missing, stale or shared by mistake changes the output.
"""

import asyncio
import random
from collections import defaultdict, deque
from types import SimpleNamespace

from glm_ray.admission.controller import Controller
from glm_ray.api.client import EngineClient
from glm_ray.engine.leader import Leader, RankContact
from glm_ray.engine.scheduler import Samples, Scheduler
from glm_ray.errors import RequestError
from glm_ray.messages import Limits, Load, PageSource, PeerLost, Pull, Pulled, ReplicaReport

PAGE = 4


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
        self.steps = []
        self._tables, self._last = defaultdict(list), {}

    def launch(self, step):
        self.steps.append(step)
        return SimpleNamespace(done=lambda: False, wait=lambda: self._run(step))

    def _run(self, step):
        for slot, index, pages in step.new_pages:
            self._tables[slot][index:] = pages
        inputs = iter([self._last[slot] for slot in step.slots[: step.num_fed_back]] + step.token_ids)
        for slot, rows, length in zip(step.slots, step.row_counts, step.lengths, strict=True):
            pages = [self.memory[page] for page in self._tables[slot]]
            for position in range(length - rows, length):
                pages[position // PAGE][position % PAGE] = next(inputs)
            self._last[slot] = next_token([token for page in pages for token in page][:length])
        return Samples([self._last[slot] for slot in step.slots], [0.0] * len(step.slots), None)


class Cluster:
    """Each link keeps its order; which link delivers next, and who runs next, is random."""

    def __init__(self, seed, prefills=1, decodes=1, num_pages=24, max_num_seqs=4):
        self.random = random.Random(seed)
        self.failure_rate = 0.0
        self.dead = set()
        self._links = defaultdict(deque)
        self._inboxes = defaultdict(list)
        self.limits = Limits(PAGE, num_pages, num_pages * PAGE, 10, max_num_seqs)
        roles = ("prefill", "decode") if prefills else ("decode",)
        self.admission = Controller(roles, self._sender("admission"), lambda: 0.0)
        self.client = EngineClient(self._sender("ingress"))
        self.client.connect("admission")
        self.leaders, self.schedulers, self.devices = {}, {}, {}
        for role, count in (("prefill", prefills), ("decode", decodes)):
            for index in range(count):
                self._add_replica(role, f"{role}{index}")

    def _add_replica(self, role, name):
        self.schedulers[name], self.devices[name] = Scheduler(self.limits), Device(self.limits)
        source = PageSource("", name, b"", 0, 0) if role == "prefill" else None
        contact = RankContact(name, source, None if source else f"{name}/mover")
        endpoint = SimpleNamespace(send=self._sender(name), flush=lambda: None)
        self.leaders[name] = Leader(endpoint, self.schedulers[name], self.devices[name].launch, [contact], "nobody")
        self.admission.handle(name, ReplicaReport(name, role, name, [], self.limits, Load()))

    def _sender(self, name):
        def send(peer, message):
            if peer in self.dead:
                self._links[peer, name].append(PeerLost())
            else:
                self._links[name, peer].append(message)

        return send

    def kill(self, name):
        """What it had sent may be lost in part. Only those who had a link with it are told."""
        self.dead.add(name)
        peers = {end for link in self._links if name in link for end in link} - {name, f"{name}/mover"}
        for peer in sorted(peers | {"admission"}):
            link = self._links[name, peer]
            for _ in range(self.random.randint(0, len(link))):
                link.pop()
            link.append(PeerLost())

    async def tick(self):
        for (sender, peer), link in list(self._links.items()):
            for _ in range(min(len(link), self.random.choice([0, 0, 0, 1, 1, 5]))):
                self._deliver(sender, peer, link.popleft())
        for name, leader in self.leaders.items():
            if name not in self.dead and self.random.random() < 0.6:
                leader.turn(self._inboxes.pop(name, []))
        await asyncio.sleep(0)

    def _deliver(self, sender, peer, message):
        if peer == "admission":
            self.admission.handle(sender, message)
        elif peer == "ingress":
            if peer not in self.dead:
                self.client.handle(sender, message)
        elif isinstance(message, Pull):
            fails = message.source.agent_name in self.dead or self.random.random() < self.failure_rate
            remote, local = self.devices[message.source.agent_name].memory, self.devices[sender].memory
            for remote_page, local_page in zip(message.remote_pages, message.local_pages, strict=True):
                local[local_page][:] = [None] * PAGE if fails else remote[remote_page]
            self._sender(peer)(sender, Pulled(message.request_id, "a planted fault" if fails else None))
        elif peer in self.leaders:
            self._inboxes[peer].append((sender, message))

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
            or any(inbox for name, inbox in self._inboxes.items() if name not in self.dead)
            or any(scheduler.live or scheduler.pool.available < self.limits.num_pages for scheduler in alive)
            or status["queued"]
            or any(replica["kv_tokens_reserved"] for replica in status["replicas"])
        )
