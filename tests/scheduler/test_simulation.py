"""Everything that can go wrong in a deployment, mixed at random. No token may be wrong, and nothing may leak."""

import asyncio
import random
from collections import defaultdict, deque

import pytest
from msgspec.structs import replace

from glm_ray.admission import ledger
from glm_ray.ipc.images import PromptImage
from glm_ray.ipc.requests import Request
from glm_ray.kv_cache.checkpoints import Checkpoints
from glm_ray.kv_cache.manager import KVCacheManager
from glm_ray.kv_transfer.receiver import Receiver, _Stage
from glm_ray.replica.host_copies import ReplicaCopier
from glm_ray.scheduler.scheduler import Scheduler
from glm_ray.scheduler.sequence import Holder, Status
from tests.support.simulated_ranks import NAN, PAGE, VISION, Rank, Reader, expected_output
from tests.support.simulation import TICK_S, Cluster

SEEDS, BATCH = 10_000, 125


def random_requests(choose):
    """Turns of a few conversations. Long prompts evict each other's pages, and long replies preempt each other."""
    conversations = [choose.choices(range(50), k=8 * PAGE) for _ in range(3)]
    lengths, replies = choose.choice([(range(3 * PAGE, 8 * PAGE), [1, 1, 2, 9]), (range(2 * PAGE), [1, 30, 30, 30])])
    nan_rate, requests = choose.choice([0, 0, 0.2]), []
    for index in range(10):
        prompt = [*choose.choice(conversations)[: choose.choice(lengths)], choose.randrange(2)]
        if requests and len((earlier := choose.choice(requests)).prompt) < 5 * PAGE and choose.random() < 0.3:
            prompt = [*earlier.prompt, *expected_output(earlier)[: 2 * PAGE], 0]
        if choose.random() < nan_rate:
            prompt[choose.randrange(len(prompt))] = NAN
        max_tokens, stops = min(choose.choice(replies), 11 * PAGE - len(prompt)), choose.choice([[], [], [1, 2, 3]])
        requests.append(Request(str(index), prompt, max_tokens, stop_token_ids=stops))
    return [replace(other, key=choose.choice([b"a", b"b"]), priority=choose.choice([-1, 0, 0])) for other in requests]


def with_images(choose, request):
    """At the same few places in every prompt, so that some prefixes differ only in an image's content."""
    images = [
        PromptImage(start, 1, num_tokens, bytes([num_tokens, choose.choice([0, 0, 0, 1])]))
        for start, num_tokens in ((1, 2), (4, 6), (11, 3), (15, 2), (19, 6), (26, 3))
        if start + num_tokens < len(request.prompt) and NAN not in request.prompt and choose.random() < 0.9
    ]
    return replace(request, images=images)


def disturb(cluster, tasks, rates):
    """Half of the trouble is aimed at the moments when it can do most harm."""
    choose, alive = cluster.random, sorted(cluster.leaders.keys() - cluster.dead)
    has_admission = cluster.admission_name not in cluster.dead
    if choose.random() < rates["cancel"]:
        choose.choice(tasks[-6:]).cancel()
    for name in alive:
        for sequence in cluster.schedulers[name].live.values():
            is_restarting = sequence.num_output > 1 and sequence.status is Status.CATCHING_UP
            if is_restarting and sequence.paused and choose.random() < 50 * rates["cancel"]:
                tasks[int(sequence.request.id.partition("/")[0])].cancel()
            if sequence.cache.is_loading and choose.random() < 5 * rates["cancel"]:
                cluster.stalled_until[choose.choice(cluster.copiers[name])] = cluster.now_s() / TICK_S + 200
                tasks[int(sequence.request.id.partition("/")[0])].cancel()
        for inbound in cluster.leaders[name]._receiver._inbound.values():
            is_heard = cluster.stalled_until[inbound.prefill, name] <= cluster.now_s() / TICK_S
            if inbound.stage is _Stage.FINISHING and is_heard and choose.random() < 8 * rates["silence"]:
                cluster.give_up(inbound.prefill, name)
    if choose.random() < rates["death"] and alive:
        cluster.replace(choose.choice(alive))
    if choose.random() < rates["restart"] and has_admission:
        cluster.restart_admission()
    elif choose.random() < rates["silence"]:
        pairs = [("ingress", name) for name in alive + [cluster.admission_name] * has_admission]
        pairs += [(one, other) for one in alive for other in alive if one[0] == "p" and other[0] == "d"]
        if pairs:
            cluster.give_up(*choose.sample(choose.choice(pairs), 2))


async def run_seed(seed, has_images=False):
    """Each seed leaves some kinds of trouble out, so that the others get further. Returns the tokens it checked."""
    choose = random.Random(seed)
    shape = {"hybrid": choose.random() < 0.6, "drafts": choose.choice([0, 2, 3])}
    shape |= {"num_pages": choose.choice([11, 11, 24]), "max_num_seqs": choose.choice([2, 4])}
    shape["host_pages"] = choose.choice([0, 14, 60])
    shape |= {"only_copies": choose.random() < 0.3, "priority_between_keys": choose.random() < 0.5}
    shape["token_s"] = choose.choice([0.001, 0.005, 0.02])
    cluster = Cluster(seed, choose.choice([0, 1, 1, 1, 2]), choose.choice([1, 1, 2]), **shape)
    cluster.stall_rate, cluster.pause_rate = choose.choice([0.005, 0.03]), choose.choice([0, 0.05, 0.1])
    cluster.failure_rate = choose.choice([0, 0, 0.02])
    rates = {"cancel": 0.008, "death": 0.001, "restart": 0.001, "silence": 0.01}
    rates = {kind: choose.choice([0, rate, rate]) for kind, rate in rates.items()}
    requests, tasks = random_requests(choose), []
    if has_images:
        requests = [with_images(choose, request) for request in requests]
    for request in requests:
        tasks.append(asyncio.create_task(cluster.generate(request)))
        for _ in range(choose.choice([0, 0, 3, 30, 150])):
            await cluster.tick()
            disturb(cluster, tasks, rates)
    await cluster.finish(tasks)  # fails if a client hangs, or a page, slot or reservation is still held

    if not (cluster.failure_rate or rates["death"] or rates["silence"]):
        assert cluster.replays == 0 or (has_images and "prefill" in cluster.admission._roles)
        assert not any(
            task.result()[1] for task, one in zip(tasks, requests, strict=True) if one.images and not task.cancelled()
        )
    for name in cluster.schedulers.keys() - cluster.dead:
        if images := cluster.schedulers[name].images:
            assert images._encodings == images._idle_images | images._idle_tails
            idle_ids = [token_id for encoding in images._encodings.values() for token_id in encoding.token_ids]
            assert sorted(idle_ids + images._free_ids) == list(range(-VISION.num_embedding_rows, 0))
    checked = 0
    for request, task in zip(requests, tasks, strict=True):
        tokens, error = cluster.heard[request.id], None if task.cancelled() else task.result()[1]
        expected = [] if NAN in request.prompt else expected_output(request)
        is_whole = not (error or task.cancelled())
        assert [token.token_id for token in tokens] == (expected if is_whole else expected[: len(tokens)])
        assert not error or error.cause in ("replays_exhausted", *["non_finite_logits"] * (NAN in request.prompt))
        checked += len(tokens)
    return checked


@pytest.fixture(autouse=True)
def overcommit(monkeypatch):
    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 2)


@pytest.fixture(autouse=True)
def small_minimums(monkeypatch):
    monkeypatch.setattr("glm_ray.scheduler.budget.MIN_STEP_TOKENS", 2)
    monkeypatch.setattr("glm_ray.scheduler.shared_prefixes.MIN_SHARED_PAGES", 2)


def run_seeds(seeds, has_images=False):
    checked = 0
    for seed in seeds:
        try:
            checked += asyncio.run(run_seed(seed, has_images))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    return checked


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(BATCH, SEEDS, BATCH))]
)
def test_no_token_is_wrong_and_nothing_leaks(first_seed):
    assert run_seeds(range(first_seed, first_seed + BATCH)) > 20 * BATCH


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(BATCH, SEEDS // 4, BATCH))]
)
def test_the_same_holds_with_images(first_seed):
    assert run_seeds(range(first_seed, first_seed + BATCH), has_images=True) > 20 * BATCH


def state_moves_after_the_last_all_reduce(monkeypatch):
    late = defaultdict(dict)

    def move_state(rank, step, slot, state):
        (late[rank] if step.drafts else rank.states)[slot] = state

    def after_the_all_reduce(rank):
        if rank in late:
            rank.states.update(late.pop(rank))

    monkeypatch.setattr(Rank, "move_state", move_state)
    monkeypatch.setattr(Rank, "after_the_all_reduce", after_the_all_reduce)


def an_ended_request_keeps_its_restore(monkeypatch):
    free, plan = KVCacheManager.free, Scheduler.plan

    def careless_free(manager, cache):
        restores = dict(manager._restores)
        free(manager, cache)
        manager._restores = restores

    def plan_without_holds(scheduler, *arguments):
        if planned := plan(scheduler, *arguments):
            while planned.restored:
                planned.restored.pop().holders.remove(Holder.STEP)
        return planned

    monkeypatch.setattr(KVCacheManager, "free", careless_free)
    monkeypatch.setattr(Scheduler, "plan", plan_without_holds)


def unconfirmed_pages_are_cached(monkeypatch):
    """Pages that were read in full under a broken lease. Their own request is still replayed."""
    pulled, unreadable = Receiver.pulled, []

    def trusting(receiver, message):
        inbound, is_unconfirmed = receiver._inbound[message.request_id], "pages back" in (message.error or "")
        if message.error and not is_unconfirmed:
            unreadable.append(inbound.sequence)
        pulled(receiver, replace(message, error=None) if is_unconfirmed else message)
        is_read = not (inbound.pulls_in_flight or inbound.to_pass_on or inbound.sequence in unreadable)
        if is_unconfirmed and is_read:
            receiver._scheduler.kv_cache.publish(inbound.sequence.cache, 0, inbound.requested_pages * PAGE)

    monkeypatch.setattr(Receiver, "pulled", trusting)


def the_lease_is_not_checked(monkeypatch):
    def agreeing(reader, lease, cell):
        return reader._start([(reader.lease_cells, cell, [lease.number], 0)], None, False)

    monkeypatch.setattr(Reader, "start_lease_read", agreeing)


def pages_with_a_nan_are_not_scrubbed(monkeypatch):
    run = Rank._run
    monkeypatch.setattr(Rank, "_run", lambda rank, step: run(rank, replace(step, scrubbed_pages=[])))


def rank_0_alone_says_when_a_copy_is_done(monkeypatch):
    def hasty_progress(copier):
        pinned_pages = min(rank.pinned_pages for rank in (copier._own.progress(), *copier._reported.values()))
        return replace(copier._own.progress(), pinned_pages=pinned_pages)

    monkeypatch.setattr(ReplicaCopier, "progress", hasty_progress)


def a_cancelled_request_is_freed_while_it_loads(monkeypatch):
    end = Scheduler.end

    def hasty_end(scheduler, sequence):
        if sequence.status is Status.LOADING:
            scheduler._loading.remove(sequence)
            sequence.holders.remove(Holder.LOADER)
            scheduler.kv_cache.host._loads = deque(
                load._replace(order=replace(load.order, pages=[])) if load.cache is sequence.cache else load
                for load in scheduler.kv_cache.host._loads
            )
        end(scheduler, sequence)

    monkeypatch.setattr(Scheduler, "end", hasty_end)


def a_checkpoint_is_evicted_while_it_is_stored(monkeypatch):
    monkeypatch.setattr(Checkpoints, "lock", lambda kept, key: kept._table_of(key)[key].number)
    monkeypatch.setattr(Checkpoints, "unlock", lambda kept, number: True)


@pytest.mark.parametrize(
    ("put_back", "first_seed"),  # which only saves time: some take hundreds of seeds
    [
        (state_moves_after_the_last_all_reduce, 29),
        (an_ended_request_keeps_its_restore, 534),
        pytest.param(unconfirmed_pages_are_cached, 0, marks=pytest.mark.full),
        (the_lease_is_not_checked, 99),
        (pages_with_a_nan_are_not_scrubbed, 7),
        (rank_0_alone_says_when_a_copy_is_done, 2),
        (a_cancelled_request_is_freed_while_it_loads, 456),
        (a_checkpoint_is_evicted_while_it_is_stored, 221),
    ],
)
def test_it_catches_a_fault_that_is_put_back(put_back, first_seed, monkeypatch):
    put_back(monkeypatch)
    with pytest.raises(AssertionError) as caught:
        run_seeds(range(first_seed, SEEDS))
    assert "hangs" not in str(caught.value)  # but a wrong token, or a rank that read what was not its own
