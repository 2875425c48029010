"""Whose turn it is, and who is refused when the queue is full."""

import pytest

from glm_ray.config.settings import AdmissionSettings
from glm_ray.ipc.admission import Capacity, Limits, Reserve, Unreserve
from glm_ray.ipc.records import Hello
from tests.admission.helpers import Admission, granted, reserve_for

ONE_SLOT = Limits(64, 4000, 200_000, 16384, 1)


def in_turn(admission, first="running"):
    """Every request fills a pool, so each release admits one."""
    order = [first]
    while next_up := granted(admission.tell(Unreserve(order[-1]))):
        order += next_up
    return order[1:]


def test_replays_go_first_and_then_the_lowest_priority_value():
    admission = Admission(max_queued_requests=4)
    for name, priority in (("running", 0), ("late", 5), ("a", 0), ("urgent", -1), ("b", 0)):
        admission.tell(Reserve(name, 80, 10, priority))
    assert admission.tell(Reserve("replay", 80, 10, 9, is_replay=True)) == []  # although the queue is full
    assert in_turn(admission) == ["replay", "urgent", "a", "b", "late"]


def test_urgent_requests_do_not_starve_one_that_has_waited_half_its_time():
    admission = Admission(max_queue_seconds=10)
    admission.tell(Reserve("running", 80, 10)), admission.tell(Reserve("patient", 80, 10, priority=9))
    admission.wait_until(5.1)
    admission.tell(Reserve("urgent", 80, 10))
    assert in_turn(admission) == ["patient", "urgent"]


def test_priority_still_counts_when_many_are_overdue():
    admission = Admission(max_queue_seconds=10)
    for name in ("running", "a", "b", "c"):
        admission.tell(Reserve(name, 80, 10, priority=9))
    admission.wait_until(5.1)
    admission.tell(Reserve("X", 80, 10)), admission.tell(Reserve("Y", 80, 10))
    assert "".join(in_turn(admission)) in ("aXbYc", "XaYbc")


def busy(limits=ONE_SLOT, **settings):
    admission = Admission(limits=limits, **settings)
    admission.tell(Reserve("running", 1, 1))
    return admission


def join(admission, names, prompt_tokens=1000, priority=0):
    """A request for each word, whose first letter is its key. Returns what Admission sent."""
    requests = [Reserve(name, prompt_tokens, 1, priority, key=name[:1].encode()) for name in names.split()]
    return [sent for request in requests for sent in admission.tell(request)]


def test_short_requests_pass_one_that_does_not_fit_only_until_it_has_earned_its_place():
    admission = Admission(limits=Limits(1000, 200, 200_000, 16384, 8))
    admission.tell(Reserve("running", 150_000, 1)), admission.tell(Reserve("long", 101_000, 1))
    admission.wait_until(9.9)
    assert granted(admission.tell(Reserve("early", 1000, 1))) == ["early"]
    admission.wait_until(10.1)
    assert admission.tell(Reserve("late", 1000, 1)) == []
    assert granted(admission.tell(Unreserve("running"))) == ["long", "late"]


@pytest.mark.parametrize(
    ("has_prefix_cache", "fields", "first"),
    [
        (True, {}, "turn"),
        (False, {}, "cold"),
        (True, {"cache_salt": b"other"}, "cold"),
        (True, {"prompt_logprobs": 0}, "cold"),
    ],
)
def test_work_is_what_the_cache_will_leave(has_prefix_cache, fields, first):
    admission = Admission(limits=Limits(64, 4000, 200_000, 16384, 1, has_prefix_cache=has_prefix_cache))
    admission.tell(reserve_for("running", [1] * 100_000))
    admission.tell(reserve_for("cold", [2] * 5000))
    admission.tell(reserve_for("turn", [1] * 100_000 + [3] * 1000, **fields))
    assert in_turn(admission)[0] == first


def test_priority_comes_before_work_within_a_key():
    admission = busy()
    join(admission, "a-short"), join(admission, "a-long", 100_000, priority=-1)
    assert in_turn(admission) == ["a-long", "a-short"]


def test_keys_get_equal_numbers_of_tokens():
    admission = busy()
    join(admission, "a1 a2 a3 a4 a5 a6"), join(admission, "b1 b2", 2500)
    assert in_turn(admission) == ["a1", "a2", "b1", "a3", "a4", "b2", "a5", "a6"]


def test_a_key_pays_for_its_replies_too():
    admission = busy()
    for name in ("a1", "a2"):
        admission.tell(Reserve(name, 1, 5000, key=b"a"))
    join(admission, "b1 b2", 600)
    assert in_turn(admission) == ["b1", "a1", "b2", "a2"]


def test_a_key_pays_once_for_a_prompt_that_its_waiting_requests_share():
    admission = busy()
    for name in ("a1", "a2", "a3"):
        admission.tell(reserve_for(name, [1] * 10_240, key=b"a"))
    join(admission, "b1 b2", 11_000)
    assert in_turn(admission) == ["a1", "b1", "a2", "a3", "b2"]


def test_an_idle_key_saves_nothing_up():
    admission = busy()
    join(admission, "a1 a2 a3 a4 a5")
    for name in ("running", "a1", "a2"):
        admission.tell(Unreserve(name))
    join(admission, "b1 b2 b3")
    assert in_turn(admission, "a3") == ["a4", "b1", "a5", "b2", "b3"]


@pytest.mark.parametrize(("counts", "order"), [(False, "a1 b1 a2 b2"), (True, "b1 b2 a1 a2")])
def test_priority_counts_between_keys_only_if_the_operator_says_so(counts, order):
    admission = busy(priority_between_keys=not counts)
    join(admission, "a1 a2"), join(admission, "b1 b2", priority=-1)
    admission.controller.settings = AdmissionSettings(priority_between_keys=counts)
    assert in_turn(admission) == order.split()


def test_a_key_that_priority_held_back_does_not_then_hold_back_a_newcomer():
    admission = busy(priority_between_keys=True)
    join(admission, "a1 a2 a3 a4 a5 a6"), join(admission, "b1 b2 b3 b4 b5 b6", priority=-1)
    for name in ("running", "b1", "b2", "b3", "b4", "b5"):
        admission.tell(Unreserve(name))
    join(admission, "c1")
    assert in_turn(admission, "b6").index("c1") <= 3


def test_overdue_requests_earn_their_key_no_more_than_its_share():
    admission = busy(max_queue_seconds=10)
    join(admission, "a1 a2", 100_000)
    admission.wait_until(5.1)
    join(admission, "b1 b2 b3")
    assert in_turn(admission) == ["a1", "b1", "b2", "b3", "a2"]


def test_the_overdue_turns_go_round_the_kinds_of_request():
    admission = busy(max_queue_seconds=10)
    join(admission, "a1 a2 a3 a4 a5 a6 a7"), join(admission, "a-long", 2000), join(admission, "a-patient", priority=1)
    admission.wait_until(5.1)
    assert in_turn(admission) == ["a1", "a2", "a-long", "a3", "a4", "a-patient", "a5", "a6", "a7"]


@pytest.mark.parametrize("key", "ab")
def test_many_short_overdue_requests_go_between_two_long_urgent_ones(key):
    admission = busy(max_queue_seconds=10, priority_between_keys=True)
    join(admission, "a1 a2 a3 a4 a5 a6")
    admission.wait_until(5.1)
    join(admission, f"{key}-long {key}-next", 100_000, priority=-1)
    assert in_turn(admission) == ["a1", f"{key}-long", "a2", "a3", "a4", "a5", "a6", f"{key}-next"]


def test_a_full_queue_refuses_the_newest_of_the_longest_line():
    admission = busy(max_queued_requests=5)
    assert join(admission, "a1 a2 a3 a4 a5") == []
    refusals = join(admission, "a6 b1 b2 b3 c1 c2")
    assert [refusal.request_id for refusal in refusals] == ["a6", "a5", "a4", "b3", "a3", "c2"]
    assert {(refusal.status, refusal.cause) for refusal in refusals} == {(429, "queue_full")}
    assert sorted(in_turn(admission)) == ["a1", "a2", "b1", "b2", "c1"]


def test_ingresses_hear_at_once_which_requests_a_full_queue_would_refuse():
    admission = Admission(max_queued_requests=4)

    def news(message):
        return [sent.full_queue for sent in admission.tell(message) if isinstance(sent, Capacity)]

    assert news(Hello()) == [None]
    assert news(Reserve("running", 50, 10)) == join(admission, "a1 a2 b1", 60, priority=5) == []
    (full,) = news(Reserve("a3", 60, 10, priority=3, key=b"a"))
    assert full.priorities_to_beat == {b"a": 3}
    assert "max_queued_requests: 4" in full.reason and "short of" in full.reason
    assert granted(join(admission, "a-better", 5, priority=2)) == ["a-better"]
    (full,) = news(Reserve("b2", 60, 10, priority=5, key=b"b"))
    assert full.priorities_to_beat == {b"a": 5, b"b": 5}
    assert news(Unreserve("a1")) == [None]
