"""A real scheduler and engine on a GPU that only takes time: about as much as a rank of GLM-5.2 does."""

from collections import defaultdict
from itertools import count
from types import SimpleNamespace

from glm_ray.ipc.admission import Limits, Scheduling
from glm_ray.ipc.requests import Request
from glm_ray.models.step_time import Rates, StepTime
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.budget import StepTarget
from glm_ray.scheduler.scheduler import Scheduler

RATES = Rates(step=0.01, weights=0.02, token=3.5e-5, pair=2.5e-10, context=1e-8)
TARGET_S = 0.2


class TimedReplica:
    """Its first estimate of a step's time is `wrong_by` times the truth."""

    def __init__(self, target_s=TARGET_S, priority_between_keys=False, wrong_by=1.0, serves=True, num_pages=20_000):
        self.now_s, self._busy_until_s, self._truth = 0.0, 0.0, StepTime(RATES)
        self.steps, self.added_at_s, self.token_times = [], {}, defaultdict(list)
        self._arrivals, self._numbers = [], count(1)
        target = StepTarget(StepTime(Rates(*(rate * wrong_by for rate in RATES))), lambda: self.now_s)
        self.scheduler = Scheduler(Limits(64, num_pages, 200_000, 16384, 1024), target=target)
        if serves:
            self.scheduler.follow(Scheduling(target_s, priority_between_keys))
        self.engine = Engine(self.scheduler, self.launch)

    def add(self, new_tokens, after_s=0.0, max_tokens=1, prefix=(), **fields):
        """Returns a request that arrives so much later, and whose new tokens no other has."""
        number = next(self._numbers)
        request = Request(str(number), [*prefix, *[number] * new_tokens], max_tokens, **fields)
        self.added_at_s[request.id] = self.now_s + after_s
        self._arrivals.append(request)
        self._arrivals.sort(key=lambda other: self.added_at_s[other.id], reverse=True)
        return request

    def step(self):
        while self._arrivals and self.added_at_s[self._arrivals[-1].id] <= self.now_s:
            self.engine.add(self._arrivals.pop())
        tokens = self.engine.step()
        if tokens is None:
            self.now_s += 0.01
        for token in tokens or ():
            self.token_times[token.request_id].append(self.now_s)

    def run_until_started(self, *requests, limit_s=1000):
        """Returns the last one's time to its first token."""
        while not all(self.token_times[request.id] for request in requests):
            assert self.now_s < limit_s, "a request starves"
            self.step()
        return self.first_token_s(requests[-1])

    def first_token_s(self, request):
        return self.token_times[request.id][0] - self.added_at_s[request.id]

    def launch(self, step):
        self.steps.append(step)
        done_at_s = max(self.now_s, self._busy_until_s) + self._truth.step_s(step.query_lens, step.lengths)
        self._busy_until_s = done_at_s

        def wait():
            self.now_s = max(self.now_s, done_at_s)
            return ModelRunnerOutput([0] * len(step.slots), [0.0] * len(step.slots), None)

        return SimpleNamespace(done=lambda: self.now_s >= done_at_s, wait=wait)
