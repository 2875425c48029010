"""The real admission, leaders, governors and meters, on simulated GPUs and in simulated time.

A GPU's steps take time and watts by rules that the energy model doesn't know, and its counter moves ten times a
second, late. A `sampled` counter also sees only the last quarter of each period.
"""

import heapq
import itertools
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pynvml

from benchmarks.slices import write_config
from glm_ray.admission.controller import Controller
from glm_ray.config.model_files import read_config
from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.admission import Grant, Limits, Load, Refusal, ReplicaReport, Reserve, Starting, Unreserve
from glm_ray.ipc.kv_transfer import Pull, Pulled
from glm_ray.ipc.power import Power, Readings
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.requests import Request, Submit, Token
from glm_ray.kv_transfer.protocol import RankContact
from glm_ray.power.energy import EnergyModel
from glm_ray.power.governor import Governor
from glm_ray.power.start_governor import StartGovernor
from glm_ray.power.telemetry import READ_PERIOD_S, Meter, Sample
from glm_ray.replica.leader import Leader
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import page_source

IDLE_WATTS, TICKS_PER_S = 120.0, 1000
LIMITS = Limits(64, 40_000, 131072, 16384, 256, has_prefix_cache=False)
with tempfile.TemporaryDirectory() as folder:
    CONFIG = read_config(write_config("glm-4.6-rank", Path(folder)))


def true_cost(step, slowness):
    """Seconds, and watts above idle."""
    tokens = sum(step.query_lens)
    pairs = sum(count * (length - count / 2) for count, length in zip(step.query_lens, step.lengths, strict=True))
    streaming_s, computing_s = 0.0012 + 0.002 * min(1, tokens / 64), tokens * 3.3e-6 + pairs * 2.2e-10
    seconds = streaming_s + computing_s
    return seconds * slowness, (streaming_s * (150 + 280 * min(1, tokens / 64)) + computing_s * 560) / seconds


class Gpu:
    def __init__(self, plant, hunger, sampled):
        self.watts = np.full(200 * TICKS_PER_S, IDLE_WATTS)  # by tick
        self.free_at_s, self.temperature_c, self.is_broken = 0.0, 50, False
        self._plant, self._hunger, self._sampled = plant, hunger, sampled
        self._phase, self._counted, self._joules = plant.random.randrange(100), 0, 1e6

    def run(self, start_s, seconds, watts):
        self.free_at_s = start_s + seconds
        first, last = start_s * TICKS_PER_S, self.free_at_s * TICKS_PER_S
        ticks = np.arange(int(first), int(last) + 1)
        self.watts[ticks] += watts * self._hunger * (np.minimum(ticks + 1, last) - np.maximum(ticks, first))

    def sample(self):
        if self.is_broken:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        while self._counted + 100 + self._phase < self._plant.now_s * TICKS_PER_S:
            self._counted += 100
            self._joules += self.watts[self._counted - (25 if self._sampled else 100) : self._counted].mean() / 10
        return Sample(self._joules, self.temperature_c, 700.0)

    def counted_watts(self):
        if not self._sampled:
            return self.watts
        return self.watts.reshape(-1, 100)[:, -25:].mean(1).repeat(100)


class Replica:
    """While it waits for a step, its own clock runs ahead of the plant's."""

    def __init__(self, plant, name, role, gpu_ids):
        self._plant, self.name, self.role, self.now_s, self.unread = plant, name, role, 0.0, []
        self._gpus = [plant.gpus[gpu_id] for gpu_id in gpu_ids]
        self.meter = Meter(gpu_ids, lambda gpu_id: plant.gpus[gpu_id].sample(), lambda: plant.now_s)
        self.steps = []

    def start(self):
        gpus, clock = self.meter.read(), lambda: max(self.now_s, self._plant.now_s)
        self.scheduler = Scheduler(LIMITS)
        endpoint = SimpleNamespace(send=lambda *sent: self._plant.send(self.name, *sent, clock()), flush=lambda: None)
        ranks = [RankContact(self.name, page_source(self.name), "connector")]
        governor = Governor(EnergyModel(CONFIG, 1, 11 * 1024), gpus, clock)
        self.leader = Leader(endpoint, self.scheduler, self._launch, ranks, "owner", governor, clock, leases=[0] * 256)
        self.report(Load(power=Power(gpus)))

    def report(self, load):
        self._plant.admission.handle(self.name, ReplicaReport(self.name, self.role, self.name, [], LIMITS, load))

    def turn(self):
        self.now_s = max(self.now_s, self._plant.now_s)
        unread, self.unread = self.unread, []
        is_busy = self.leader.turn(unread)
        self.now_s += 0.0003 if is_busy else 0.001
        self._plant.at(self.now_s, self.turn)

    def _launch(self, step):
        start_s = max(self.now_s, *(gpu.free_at_s for gpu in self._gpus))
        seconds, watts = true_cost(step, self._plant.slowness)
        for gpu in self._gpus:
            gpu.run(start_s, seconds, watts)
        self.steps.append((start_s, sum(step.query_lens) - step.num_fed_back))

        def wait():
            self.now_s = max(self.now_s, start_s + seconds)
            return ModelRunnerOutput([0] * len(step.slots), [0.0] * len(step.slots), None)

        return SimpleNamespace(done=lambda: False, wait=wait)


class StartingReplica:
    """It has `work` to do: for each piece, seconds and watts above idle. It can pause only between pieces."""

    def __init__(self, plant, role, gpu_ids, work):
        self._plant, self._role, self._gpu_ids, self.work, self.unread = plant, role, gpu_ids, list(work), []
        self.meter = Meter(gpu_ids, lambda gpu_id: plant.gpus[gpu_id].sample(), lambda: plant.now_s)
        self.finished_at_s = self._governor = None

    def turn(self):
        plant, wait_s = self._plant, 0.005
        for _, message in self.unread:
            if not isinstance(message, Readings):
                self._governor.allow(message)
            elif self._governor or message.gpus:
                self._governor = self._governor or StartGovernor(message.gpus, lambda: plant.now_s)
                self._governor.read(message.gpus)
                plant.admission.handle("starting", Starting(self._role, self._governor.report()))
        self.unread = []
        if self._governor and self._governor.may_work and self.work:
            wait_s, watts = self.work.pop(0)
            for gpu_id in self._gpu_ids:
                plant.gpus[gpu_id].run(plant.now_s, wait_s, watts)
            self.finished_at_s = None if self.work else plant.now_s
        plant.at(plant.now_s + wait_s, self.turn)


class Plant:
    """`replicas` is (role, GPU ids) for each. With `slowness`, every step takes so many times the time and energy."""

    def __init__(self, replicas, slowness=1.0, sampled=False, seed=0):
        self.random, self.slowness, self.now_s = random.Random(seed), slowness, 0.0
        self._events, self._numbers = [], itertools.count()
        gpu_ids = dict.fromkeys(gpu_id for _, gpu_ids in replicas for gpu_id in gpu_ids)
        self.gpus = {gpu_id: Gpu(self, 1 - 0.06 * (index % 2), sampled) for index, gpu_id in enumerate(gpu_ids)}
        roles = tuple(dict.fromkeys(role for role, _ in replicas))
        self.admission = Controller(roles, lambda *sent: self.send("admission", *sent, self.now_s), lambda: self.now_s)
        self.replicas = {f"{role}{n}": Replica(self, f"{role}{n}", role, ids) for n, (role, ids) in enumerate(replicas)}
        self._requests = {}
        self.tokens, self.finished, self.refusals = [], [], []  # each with its time
        self._every(READ_PERIOD_S + 0.005, self._read_meters)
        self.run(2)
        for replica in self.replicas.values():
            replica.start()
            replica.turn()
        self._every(0.1, self.admission.tick)

    def set(self, **settings):
        self.admission.settings = AdmissionSettings(**settings)

    def start_replica(self, role, gpu_ids, work):
        for gpu_id in gpu_ids:
            self.gpus.setdefault(gpu_id, Gpu(self, 1, sampled=False))
        replica = self.replicas["starting"] = StartingReplica(self, role, gpu_ids, work)
        replica.turn()
        return replica

    def kill(self, name):
        """Its clients hang."""
        self.replicas[name].turn = self.replicas[name].report = lambda *_: None
        self.admission.handle(name, PeerLost())

    def add_clients(self, count, prompt_tokens, output_tokens, pause_s=0.0):
        """Each asks again when it has its answer."""

        def ask():
            request = Request(str(next(self._numbers)), [0] * prompt_tokens, output_tokens)
            self._requests[request.id] = request, lambda: self.at(self.now_s + pause_s, ask)
            self.admission.handle("ingress", Reserve(request.id, prompt_tokens, output_tokens))

        for _ in range(count):
            self.at(self.now_s + self.random.random() * (pause_s + 0.5), ask)

    def run(self, seconds):
        stop_s = self.now_s + seconds
        while self._events[0][0] <= stop_s:
            self.now_s, _, call = heapq.heappop(self._events)
            call()
        self.now_s = stop_s

    def means(self, seconds, gpu_ids=None):
        """Every 5 s mean that lies within the last so many seconds."""
        watts = sum(self.gpus[gpu_id].counted_watts() for gpu_id in gpu_ids or self.gpus)
        stop = int(self.now_s * TICKS_PER_S) - 100
        joules = watts[stop - int(seconds * TICKS_PER_S) + 100 : stop].cumsum() / TICKS_PER_S
        return (joules[5 * TICKS_PER_S :] - joules[: -5 * TICKS_PER_S]) / 5

    def at(self, when_s, call):
        heapq.heappush(self._events, (when_s, next(self._numbers), call))

    def send(self, sender, peer, message, now_s):
        self.at(now_s + 0.001, lambda: self._deliver(sender, peer, message))

    def _every(self, period_s, call):
        call()
        self.at(self.now_s + period_s, lambda: self._every(period_s, call))

    def _read_meters(self):
        for replica in self.replicas.values():
            replica.unread.append(("owner", Readings(replica.meter.read())))

    def _deliver(self, sender, peer, message):
        if peer in self.replicas:
            self.replicas[peer].unread.append((sender, message))
        elif isinstance(message, Load):
            self.replicas[sender].report(message)
        elif isinstance(message, Pull):
            self.send(peer, sender, Pulled(message.request_id, None), self.now_s)
        elif peer == "ingress" and message.request_id in self._requests:
            self._answer(message)

    def _answer(self, message):
        request, ask_again = self._requests[message.request_id]
        if isinstance(message, Grant):
            first, *decode = (message.addresses[role] for role in ("prefill", "decode") if role in message.addresses)
            self.send("ingress", first, Submit(request, *decode), self.now_s)
        elif isinstance(message, Refusal):
            self.refusals.append((self.now_s, message))
            del self._requests[request.id]
            self.at(self.now_s + 1, ask_again)
        elif isinstance(message, Token):
            self.tokens.append((self.now_s, request.id))
            if message.index == 1:
                self.admission.handle("ingress", Unreserve(request.id, only_prefill=True))
            if message.finish_reason:
                self.finished.append((self.now_s, request, message))
                del self._requests[request.id]
                self.admission.handle("ingress", Unreserve(request.id))
                ask_again()
