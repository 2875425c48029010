"""A key's limit on requests in flight."""

import pytest

from glm_ray.ipc.admission import Refusal, Reserve, Restore, Seat, Unreserve, Vacate
from glm_ray.ipc.records import Hello, PeerLost
from tests.admission.helpers import Admission, granted


def reserve(request_id, seat_id=None, name="ci", **fields):
    return Reserve(request_id, 1, 2, seat=Seat(seat_id or request_id, name, max_requests=2), **fields)


def is_refused(admission, request, sender="ingress"):
    messages = admission.tell(request, sender) + admission.wait_until(admission.now_s + 0.3)
    return [(sent.status, sent.cause) for sent in messages if isinstance(sent, Refusal)] == [(429, "key_limit")]


@pytest.fixture
def full():
    """The key name ci has a request at each of two ingresses."""
    admission = Admission()
    assert granted(admission.tell(reserve("a"), "one") + admission.tell(reserve("b"), "two")) == ["a", "b"]
    return admission


def test_the_limit_is_for_all_ingresses_and_for_one_name(full):
    assert is_refused(full, reserve("c"), "three")
    assert granted(full.tell(reserve("d", name="bob"), "three")) == ["d"]
    full.tell(Vacate("c"), "three")  # it never had one
    assert is_refused(full, reserve("e"), "one")
    full.tell(Vacate("b"), "two")
    assert granted(full.tell(reserve("f"), "one")) == ["f"]


def test_a_request_that_overtakes_the_end_of_its_clients_last_is_served(full):
    assert full.tell(reserve("c"), "two") + full.tell(reserve("c-1", "c"), "two") + full.tell(reserve("d"), "two") == []
    assert full.wait_until(0.2) == []
    assert granted(full.tell(Vacate("a"), "one")) == ["c", "c-1"]
    assert [refusal.request_id for refusal in full.wait_until(0.3)] == ["d"]


def test_a_request_that_is_cancelled_while_it_waits_takes_no_seat(full):
    for message in (reserve("c"), Unreserve("c"), Vacate("c")):
        full.tell(message, "two")
    assert full.tell(Vacate("a"), "one") + full.wait_until(1) == []
    assert granted(full.tell(reserve("d"), "two")) == ["d"]


def test_a_lost_ingress_leaves_its_seat_to_a_request_that_waits_at_another(full):
    full.tell(reserve("c"), "one"), full.tell(reserve("d"), "two")
    assert granted(answers := full.tell(PeerLost(), "one")) == ["d"] and len(answers) == 1
    assert is_refused(full, reserve("e"), "two")


def test_choices_and_replays_share_their_requests_seat(full):
    assert granted(full.tell(reserve("a-1", "a"), "one")) == ["a-1"]
    for attempt in ("a", "a-1"):
        full.tell(Unreserve(attempt), "one")
    assert is_refused(full, reserve("c"), "one")
    assert granted(full.tell(reserve("a/1", "a", is_replay=True), "one")) == ["a/1"]


@pytest.mark.parametrize("message", [PeerLost(), Hello()])
def test_an_ingress_that_is_lost_or_starts_afresh_gives_back_its_seats(full, message):
    full.tell(message, "one")
    assert granted(full.tell(reserve("c"), "two")) == ["c"]
    assert is_refused(full, reserve("d"), "two")


def test_a_new_admission_counts_what_runs_and_refuses_no_replay():
    admission = Admission()
    for name in "ab":
        admission.tell(Restore(reserve(name), {"decode": "decode"}))
    assert is_refused(admission, reserve("c"))
    assert granted(admission.tell(reserve("d/1", "d", is_replay=True))) == ["d/1"]


def test_a_queued_request_is_in_flight():
    admission = Admission(max_num_seqs=1)
    assert granted(admission.tell(reserve("a")) + admission.tell(reserve("b"))) == ["a"]
    assert is_refused(admission, reserve("c"))
