"""Times Admission's policy on one core, with no network: python -m benchmarks.admission

Half of the replicas are prefill and half decode. The streams stay at the given number: in each cycle one ends and
a new request arrives. A request costs Admission its three messages, and the two reports that each of its replicas
sends. Apart from requests, every replica reports its four GPUs ten times a second, and the watts are divided as often.

The last table has a full queue, in which each request that ends lets one in and a new one takes its place.
"""

import random
import time
from collections import deque

from msgspec.structs import replace

from benchmarks import report
from glm_ray.admission.controller import Controller
from glm_ray.api.stream import TokenStream
from glm_ray.config.settings import AdmissionSettings, Role
from glm_ray.ipc.admission import Grant, Limits, Load, ReplicaReport, Reserve, Scheduling, Unreserve
from glm_ray.ipc.messages import Message
from glm_ray.ipc.power import GpuReading, Power
from glm_ray.ipc.requests import Request

_ROLES: tuple[Role, ...] = ("prefill", "decode")
_LIMITS = Limits(page_size=64, num_pages=65536, max_model_len=131072, max_prefill_tokens=16384, max_num_seqs=1024)
_CYCLES = 2000


def _reservations(count: int) -> list[Reserve]:
    """Prompts of up to 8,000 tokens, which start with one of 50 system prompts."""
    choose = random.Random(0)
    prompts = ([choose.randrange(50)] * 1000 + [index] * choose.randrange(7000) for index in range(count))
    return [TokenStream(Request(str(index), prompt, 1000)).reservation for index, prompt in enumerate(prompts)]


def microseconds_per_request(replicas: int, streams: int, repeats: int = 5) -> list[float]:
    running: deque[Grant] = deque()

    def send(_: str, message: Message) -> None:
        if isinstance(message, Grant):
            running.append(message)
        elif not isinstance(message, Scheduling):
            raise RuntimeError(f"Admission answered {message}")

    controller = Controller(_ROLES, send, time.monotonic)
    reports = {}
    for index in range(replicas):
        reports[str(index)] = ReplicaReport(str(index), _ROLES[index % 2], str(index), [], _LIMITS, Load())
        controller.handle(str(index), reports[str(index)])
    reservations = iter(_reservations(streams + repeats * _CYCLES))

    def cycle() -> None:
        controller.handle("ingress", next(reservations))
        for address in 2 * list(running[-1].addresses.values()):
            controller.handle(address, reports[address])
        controller.handle("ingress", Unreserve(running[-1].request_id, only_prefill=True))
        if len(running) > streams:
            controller.handle("ingress", Unreserve(running.popleft().request_id))

    times = []
    for cycles in [streams] + [_CYCLES] * repeats:  # the first only starts the streams
        started = time.perf_counter()
        for _ in range(cycles):
            cycle()
        times.append((time.perf_counter() - started) / cycles * 1e6)
    if len(running) != streams:
        raise RuntimeError("requests were queued")
    return times[1:]


def microseconds_per_queued_request(keys: int, repeats: int = 5) -> list[float]:
    """With one replica, which runs one request. Those that fill the queue at first are overdue."""
    granted: deque[Grant] = deque()

    def send(_: str, message: Message) -> None:
        if isinstance(message, Grant):
            granted.append(message)

    now_s = 0.0
    controller = Controller(("decode",), send, lambda: now_s)
    controller.handle("0", ReplicaReport("0", "decode", "0", [], replace(_LIMITS, max_num_seqs=1), Load()))
    queued = controller.settings.max_queued_requests
    requests = _reservations(1 + queued + repeats * _CYCLES)
    reservations = (replace(request, key=b"%d" % (index % keys)) for index, request in enumerate(requests))
    for _ in range(1 + queued):
        controller.handle("ingress", next(reservations))
    now_s = 0.75 * controller.settings.max_queue_seconds
    controller.tick()

    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        for _ in range(_CYCLES):
            controller.handle("ingress", Unreserve(granted.popleft().request_id))
            controller.handle("ingress", next(reservations))
        times.append((time.perf_counter() - started) / _CYCLES * 1e6)
    if controller.status()["queued"] != queued:
        raise RuntimeError("requests were refused")
    return times


def upkeep_percent(replicas: int, repeats: int = 5) -> list[float]:
    """The percentage of a core that the replicas' reports and the division of watts take, under a power budget."""
    controller = Controller(_ROLES, lambda *_: None, time.monotonic)
    reports, shares = [], []
    controller.settings = AdmissionSettings(power_budget_watts=1600 * replicas, gpu_power_budget_watts=500)
    for index in range(replicas):
        power = Power([GpuReading(f"{index}/{rank}", 0, 0, 400, 120, 700, 60) for rank in range(4)], wanted_watts=index)
        reports.append(ReplicaReport(str(index), _ROLES[index % 2], str(index), [], _LIMITS, Load(power=power)))
    for _ in range(1 + repeats):
        started = time.perf_counter()
        for _ in range(10):
            for replica in reports:
                controller.handle(replica.address, replica)
            controller.tick()
        shares.append(100 * (time.perf_counter() - started))
    return shares[1:]


if __name__ == "__main__":
    report.heading("replicas, streams", "µs per request")
    for replicas, streams in ((8, 1250), (64, 10_000), (256, 40_000)):
        report.row(f"{replicas}, {streams:,}", microseconds_per_request(replicas, streams))
    report.heading("replicas", "% of a core for power")
    for replicas in (8, 64, 256):
        report.row(str(replicas), upkeep_percent(replicas))
    report.heading("keys in a full queue", "µs per request")
    for keys in (1, 64, 4096):
        report.row(str(keys), microseconds_per_queued_request(keys))
