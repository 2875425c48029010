"""Nothing starves under a flood, and keys get fair shares: Admission, with seeded arrivals and a simulated replica.

`pytest -rP` shows the figures.
"""

import itertools
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median

import pytest

from glm_ray.admission.controller import Controller
from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.admission import Grant, Limits, Load, Refusal, ReplicaReport, Reserve, Unreserve

LIMITS = Limits(page_size=64, num_pages=3125, max_model_len=131072, max_prefill_tokens=16384, max_num_seqs=256)
PROMPT_TOKENS_PER_S, REPLY_TOKENS, REPLY_S = 20_000, 200, 4.0
TICK_S, WARM_UP_S, END_S = 0.1, 70, 200
SHORT, MEDIUM, LONG = (500, 1500), (8000, 16_000), (100_000, 128_000)


@dataclass
class Source:
    """Requests that arrive at random, and what became of those that arrived after the warm-up."""

    key: bytes
    prompt_tokens: tuple[int, int]
    load: float  # as a share of what the replica can compute
    priority: int = 0
    waits_s: list[float] = field(default_factory=list)
    num_refused: int = 0

    def arrivals(self, choose):
        """With no bursts: the overdue share of 30 s has room for only two long prompts."""
        at_s, per_s = 0.0, self.load * PROMPT_TOKENS_PER_S / median(self.prompt_tokens)
        while (at_s := at_s + choose.uniform(0.5, 1.5) / per_s) < END_S:
            yield at_s, choose.randint(*self.prompt_tokens)

    def __str__(self):
        waits = f"median {median(self.waits_s):.1f} s, longest {max(self.waits_s):.1f} s" if self.waits_s else ""
        return f"{len(self.waits_s)} admitted, {self.num_refused} refused; {waits}"


def simulate(seed, *sources, **settings):
    """The replica computes prompts in the order of their grants. Returns each key's share of the admitted tokens."""
    choose, now_s, busy_until_s, answers = random.Random(seed), 0.0, 0.0, []
    controller = Controller(("decode",), lambda _, message: answers.append(message), lambda: now_s)
    controller.settings = AdmissionSettings(**settings)
    controller.handle("replica", ReplicaReport("replica", "decode", "replica", [], LIMITS, Load()))
    messages_by_tick, requests, tokens = defaultdict(list), {}, Counter()
    for source in sources:
        for at_s, prompt_tokens in source.arrivals(choose):
            request = Reserve(str(len(requests)), prompt_tokens, REPLY_TOKENS, source.priority, key=source.key)
            requests[request.request_id] = source, at_s, prompt_tokens
            messages_by_tick[math.ceil(at_s / TICK_S)].append(request)

    for tick in itertools.takewhile(lambda _: requests, itertools.count()):
        now_s = tick * TICK_S
        messages = messages_by_tick.pop(tick, [])
        for message in choose.sample(messages, len(messages)):
            controller.handle("ingress", message)
        controller.tick()
        for answer in [answer for answer in answers if isinstance(answer, Grant | Refusal)]:
            source, at_s, prompt_tokens = requests.pop(answer.request_id)
            if isinstance(answer, Refusal):
                source.num_refused += at_s > WARM_UP_S
                continue
            busy_until_s = max(busy_until_s, now_s) + prompt_tokens / PROMPT_TOKENS_PER_S
            messages_by_tick[math.ceil((busy_until_s + REPLY_S) / TICK_S)].append(Unreserve(answer.request_id))
            if at_s > WARM_UP_S:
                source.waits_s.append(now_s - at_s)
            if WARM_UP_S < now_s < END_S:
                tokens[source.key] += prompt_tokens + REPLY_TOKENS
        answers.clear()
    return {key: count / tokens.total() for key, count in tokens.items()}


@pytest.fixture(params=[1, pytest.param(10, marks=pytest.mark.full)], ids="{} seeds".format)
def seeds(request):
    return range(request.param)


@pytest.mark.parametrize("victim_key", [b"flood", b"other"])
@pytest.mark.parametrize(
    ("victim_tokens", "flood_tokens", "flood_priority"),
    [(LONG, SHORT, 0), (LONG, SHORT, -1), (SHORT, SHORT, -1), (SHORT, LONG, -1)],
    ids=["long under short", "long under urgent", "short under urgent", "short under urgent long"],
)
def test_nothing_starves_under_a_flood(seeds, victim_key, victim_tokens, flood_tokens, flood_priority):
    victim = Source(victim_key, victim_tokens, load=0.15)
    flood = Source(b"flood", flood_tokens, load=2, priority=flood_priority)
    for seed in seeds:
        simulate(seed, flood, victim, priority_between_keys=True)
    print(f"flood: {flood}\nvictim: {victim}")
    assert flood.num_refused > len(flood.waits_s) / 2
    assert victim.waits_s and not victim.num_refused


@pytest.mark.parametrize("max_queued_requests", [4096, 200])
def test_keys_that_all_want_more_get_equal_shares_whatever_they_send(seeds, max_queued_requests):
    for seed in seeds:
        sources = Source(b"a", SHORT, 3, priority=-1), Source(b"b", SHORT, 0.5), Source(b"c", MEDIUM, 1)
        shares = simulate(seed, *sources, Source(b"d", LONG, 2), max_queued_requests=max_queued_requests)
        print(" ".join(f"{share:.3f}" for _, share in sorted(shares.items())))
        assert list(shares.values()) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize("max_queued_requests", [4096, 200])
def test_a_key_that_wants_less_than_its_share_hardly_waits_for_a_flood(seeds, max_queued_requests):
    flood, modest = Source(b"flood", SHORT, 3, priority=-1), Source(b"modest", SHORT, 0.2)
    for seed in seeds:
        simulate(seed, flood, modest, max_queued_requests=max_queued_requests)
    print(f"flood: {flood}\nmodest: {modest}")
    assert not modest.num_refused and max(modest.waits_s) < 2 < median(flood.waits_s)


@pytest.mark.parametrize(("holder", "longest_wait_s"), [(b"a", 0), (b"c", 50)])
def test_prompts_that_never_fit_do_not_shut_another_key_out(holder, longest_wait_s):
    """One long reply holds 60% of the pool, and key a keeps asking for as much again."""
    now_s, answers, waits_s = 0, [], []
    controller = Controller(("decode",), lambda _, message: answers.append(message), lambda: now_s)
    controller.handle("replica", ReplicaReport("replica", "decode", "replica", [], LIMITS, Load()))
    controller.handle("ingress", Reserve("holder", 120_000, REPLY_TOKENS, key=holder))
    for now_s in range(400):
        if now_s % 20 == 0:
            controller.handle("ingress", Reserve(f"a {now_s}", 120_000, REPLY_TOKENS, key=b"a"))
        controller.handle("ingress", Reserve(f"b {now_s}", 1000, REPLY_TOKENS, key=b"b"))
        controller.tick()
        while answers:
            if isinstance(answer := answers.pop(), Grant | Refusal) and answer.request_id.startswith("b"):
                waits_s.append(now_s - int(answer.request_id[2:]) if isinstance(answer, Grant) else math.inf)
                controller.handle("ingress", Unreserve(answer.request_id))
    assert len(waits_s) > 340 and max(waits_s) <= longest_wait_s
