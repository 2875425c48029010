import pytest

from glm_ray.admission.controller import Controller
from glm_ray.admission.service import settings_or_last_good
from glm_ray.config.settings import AdmissionSettings
from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import (
    Capacity,
    Drained,
    Grant,
    Limits,
    Load,
    ReplicaReport,
    Reserve,
    Restore,
    Scheduling,
    Unreserve,
)
from glm_ray.ipc.power import Power
from glm_ray.ipc.records import Hello, PeerLost
from tests.admission.helpers import Admission, granted, reserve_for


def test_prefill_reserves_the_prompt_and_decode_the_output_too():
    admission = Admission()
    both = {"prefill": "prefill", "decode": "decode"}
    assert admission.tell(Reserve("a", 21, 30)) == [Grant("a", both, replica_ids=both)]
    assert admission.reserved() == [30, 60]
    admission.tell(Unreserve("a", only_prefill=True))
    assert admission.reserved() == [0, 60]
    admission.tell(Unreserve("a"))
    assert admission.reserved() == [0, 0]


def test_one_token_needs_no_decode_replica():
    assert Admission().tell(Reserve("a", 5, 1)) == [Grant("a", {"prefill": "prefill"}, None, {"prefill": "prefill"})]


def test_slots_are_counted_as_well_as_pages():
    admission = Admission(max_num_seqs=2)
    assert [granted(admission.tell(Reserve(name, 1, 2))) for name in "abc"] == [["a"], ["b"], []]


def test_the_emptier_replica_is_chosen():
    admission = Admission("prefill", "decode1", "decode2")
    chosen = [
        admission.tell(Reserve(name, 1, size))[0].addresses["decode"] for name, size in (("a", 50), ("b", 5), ("c", 5))
    ]
    assert chosen == ["decode1", "decode2", "decode2"]


def test_the_queue_is_bounded_in_length_and_in_time():
    admission = Admission(max_queued_requests=1, max_queue_seconds=5)
    admission.tell(Reserve("running", 90, 10))
    admission.tell(Reserve("queued", 5, 5))
    [refusal] = admission.tell(Reserve("one too many", 5, 5))
    assert refusal.status == 429 and "max_queued_requests" in refusal.reason
    assert "prefill pool is short of KV memory" not in refusal.reason and "decode pool is short of KV" in refusal.reason
    for admission.now_s in (4.9, 5.1):
        assert admission.controller.status()["queued"] == 1
        admission.controller.tick()
    refusal = admission.sent[-1]
    assert (refusal.request_id, refusal.status) == ("queued", 503) and "max_queue_seconds" in refusal.reason


def test_what_could_never_fit_is_refused_at_once():
    [refusal] = Admission().tell(Reserve("a", 100, 1))
    assert refusal.status == 400


def test_a_reply_that_was_sized_for_a_larger_replica_ends_at_its_context():
    assert Admission().tell(Reserve("a", 97, 9))[0].max_tokens == 3


def test_a_refusal_names_slots_when_they_bind():
    admission = Admission(max_num_seqs=1, max_queued_requests=0)
    admission.tell(Reserve("running", 5, 5))
    assert "max_num_seqs" in admission.tell(Reserve("refused", 5, 5))[0].reason


def test_what_could_never_fit_does_not_wait_behind_the_queue():
    admission = Admission()
    admission.tell(Reserve("running", 90, 10)), admission.tell(Reserve("queued", 5, 5))
    assert [refusal.status for refusal in admission.tell(Reserve("a", 100, 1))] == [400]


def test_a_leaving_replica_is_let_go_only_when_no_grant_names_it():
    admission = Admission()
    admission.tell(Reserve("still in prefill", 5, 5)), admission.report("decode", draining=True)
    assert admission.wait_until(1) == []
    admission.tell(Unreserve("still in prefill"))
    assert admission.wait_until(2) == [Drained()]


def test_a_session_stays_on_its_replica_though_that_is_far_the_busier():
    admission, system = Admission("prefill1", "prefill2", limits=Limits(64, 32000, 200_000, 16384, 8)), [0] * 20_000
    sessions = {name: system + [index + 1] * 100_000 for index, name in enumerate(("prefill1", "prefill2"))}
    assert route(admission, sessions["prefill1"]) == "prefill1"
    assert route(admission, sessions["prefill2"], busy="prefill1", busy_tokens=1_800_000) == "prefill2"
    for home, session in sessions.items():
        for new_tokens in (10, 20, 30, 2000):
            assert route(admission, session + [9] * new_tokens, busy=home, busy_tokens=1_800_000) == home


@pytest.mark.parametrize("own_tokens", [300, 5000])
def test_a_prompt_that_running_requests_share_draws_no_crowd(own_tokens):
    admission = Admission("prefill1", "prefill2", limits=Limits(64, 32000, 200_000, 16384, 64))
    for index in range(1, 21):
        admission.tell(reserve_for(str(index), [0] * 20_000 + [index] * own_tokens))
    assert len(set(admission.reserved())) == 1
    for index in range(1, 21):
        admission.tell(Unreserve(str(index)))
    assert not any(account.shared_pages.users for account in admission.controller.ledger.accounts.values())


def test_parallel_calls_stay_with_their_session_though_its_replica_is_the_busier():
    admission, session = Admission("prefill1", "prefill2", limits=Limits(64, 32000, 200_000, 16384, 64)), [0] * 100_000
    assert route(admission, session) == "prefill1"
    admission.report("prefill1", kv_tokens_in_use=200_000)
    grants = [admission.tell(reserve_for(str(index), session + [index] * 500))[0] for index in range(16)]
    assert {grant.addresses["prefill"] for grant in grants} == {"prefill1"}


def test_shared_pages_count_once_until_their_last_request_has_left():
    admission = Admission()
    for name in "abc":  # of the 64 tokens that are known to be shared, 60 fill pages
        admission.tell(reserve_for(name, [0] * 70 + [ord(name)] * 5, 5))
    assert admission.reserved() == [100, 100] and admission.controller.status()["queued"] == 1
    assert granted(admission.tell(Unreserve("a"))) == ["c"]
    admission.tell(Unreserve("b", only_prefill=True))
    assert admission.reserved() == [80, 100]
    admission.tell(Unreserve("c")), admission.tell(Unreserve("b"))
    assert admission.reserved() == [0, 0]


@pytest.mark.parametrize(
    ("has_prefix_cache", "fields", "reserved_tokens"),
    [(True, {}, 80), (False, {}, 128), (True, {"cache_salt": b"other"}, 128), (True, {"prompt_logprobs": 0}, 128)],
)
def test_pages_are_shared_only_where_the_replica_would_share_them(has_prefix_cache, fields, reserved_tokens):
    admission = Admission(limits=Limits(16, 100, 1000, 50, 8, has_prefix_cache=has_prefix_cache))
    admission.tell(reserve_for("a", [0] * 64)), admission.tell(reserve_for("b", [0] * 64, **fields))
    assert admission.reserved() == [reserved_tokens, 0]


def test_fingerprints_that_collide_leak_no_pages():
    admission = Admission(limits=Limits(16, 100, 1000, 50, 8))
    for name, fingerprints in (("a", [1, 2, 3]), ("b", [4, 2, 5]), ("c", [4, 6, 3])):
        admission.tell(Reserve(name, 100, 1, prefixes=list(zip([32, 64, 96], fingerprints, strict=True))))
    for name in "abc":
        admission.tell(Unreserve(name))
    assert admission.reserved() == [0, 0]


def test_a_session_is_remembered_while_the_host_cache_could_hold_it():
    limits = Limits(64, 2000, 128_000, 16384, 8, num_host_pages=20_000)
    admission, sessions = Admission("prefill1", "prefill2", limits=limits), [[index] * 100_000 for index in range(12)]
    assert {route(admission, session) for session in [*sessions, [99] * 127_000]} == {"prefill1"}
    assert {route(admission, session, busy="prefill1") for session in sessions} == {"prefill1"}


def route(admission, prompt, busy=None, busy_tokens=1024):
    """The replica that gets this prompt while `busy`, if any, has so many tokens in use."""
    for name in ("prefill1", "prefill2"):
        admission.report(name, kv_tokens_in_use=busy_tokens if name == busy else 0)
    [grant] = admission.tell(reserve_for("turn", prompt))
    admission.tell(Unreserve("turn"))
    return grant.addresses["prefill"]


@pytest.mark.parametrize("shared_tokens", [4096, 20_000, 100_000])
def test_sessions_that_share_a_system_prompt_each_return_to_their_own_replica(shared_tokens):
    admission = Admission("prefill1", "prefill2", limits=Limits(64, 8000, 200_000, 16384, 8))
    sessions = {name: [0] * shared_tokens + [index + 1] * 1500 for index, name in enumerate(("prefill1", "prefill2"))}
    assert route(admission, sessions["prefill1"]) == "prefill1"
    admission.report("prefill1", kv_tokens_in_use=512_000)
    assert admission.tell(reserve_for("first", sessions["prefill2"]))[0].addresses == {"prefill": "prefill2"}
    admission.tell(Unreserve("first"))
    for name, prompt in sessions.items():
        assert route(admission, [*prompt, 9], busy=name) == name


def test_a_session_is_remembered_for_as_long_as_its_replica_could_hold_it():
    admission, session = Admission("prefill1", "prefill2", limits=Limits(64, 8000, 200_000, 16384, 8)), [0] * 50_000
    assert route(admission, session) == "prefill1"
    for index in range(1, 2500):  # 320,000 tokens, of the 512,000 that it holds
        assert route(admission, [index] * 128) == "prefill1"
    assert route(admission, session, busy="prefill1") == "prefill1"
    for index in range(3):
        assert route(admission, [5000 + index] * 190_000) == "prefill1"
    assert route(admission, session, busy="prefill1") == "prefill2"


def test_without_a_pool_requests_wait_for_its_replacement_up_to_their_deadlines():
    admission = Admission(max_queue_seconds=5, max_replay_wait_seconds=50)
    assert admission.tell(Hello()) == [Capacity(100, max_queue_seconds=5)]
    assert admission.tell(PeerLost(), "decode") == [Capacity(100, lacks_a_pool=True, max_queue_seconds=5)]
    admission.tell(Reserve("queued", 5, 5)), admission.tell(Reserve("old replay", 5, 5, is_replay=True))
    [refusal] = admission.wait_until(40)
    assert (refusal.request_id, refusal.status) == ("queued", 503) and "decode pool has no replica" in refusal.reason
    admission.tell(Reserve("replay", 5, 5, is_replay=True))
    assert "max_replay_wait_seconds" in admission.wait_until(51)[0].reason
    assert granted(admission.report("decode2")) == ["replay"]


def test_a_draining_replica_gets_nothing_new():
    admission = Admission("prefill", "decode1", "decode2")
    admission.report("decode1", draining=True)
    assert {admission.tell(Reserve(name, 5, 5))[0].addresses["decode"] for name in "ab"} == {"decode2"}


def test_a_new_admission_counts_what_replicas_hold_and_grants_that_it_hears_of_in_any_order():
    admission = Admission("prefill")
    admission.tell(Restore(Reserve("old", 30, 10), {"prefill": "prefill", "decode": "decode"}))
    admission.report("decode", kv_tokens_in_use=90)  # another ingress has not spoken yet
    assert admission.reserved() == [30, 40] and admission.tell(Reserve("new", 15, 5)) == []
    assert granted(admission.report("decode", kv_tokens_in_use=40)) == ["new"]
    admission.tell(PeerLost())
    assert admission.reserved() == [0, 0]


def test_the_queue_is_demand_only_for_the_pool_that_holds_it_up():
    admission = Admission(prompt_tokens_per_prefill_replica=20)
    for name in "abcd":
        admission.tell(Reserve(name, 10, 70))
    assert [admission.controller.demand(role) for role in ("prefill", "decode")] == pytest.approx([0.5, 4])
    for name in "abcd":
        admission.tell(Unreserve(name)), admission.tell(Reserve(name.upper(), 60, 1))
    assert [admission.controller.demand(role) for role in ("prefill", "decode")] == pytest.approx([12, 0])


def test_on_cpu_a_budget_is_said_not_to_be_enforced(monkeypatch):
    warnings, admission = [], Admission()
    monkeypatch.setattr("glm_ray.admission.controller.logger.warning", warnings.append)
    assert admission.controller.status()["power"]["notice"] is None
    admission.controller.settings = AdmissionSettings(power_budget_watts=1)
    assert admission.wait_until(1) == admission.wait_until(2) == []
    assert warnings == [admission.controller.status()["power"]["notice"]] and "not enforced on CPU" in warnings[0]
    assert granted(admission.tell(Reserve("a", 5, 5))) == ["a"]


def test_power_admits_by_work_and_a_long_prompt_leaves_room_for_short_turns():
    admission = Admission(limits=Limits(64, 32000, 200_000, 16384, 64), power_budget_watts=500)
    session = [0] * 102_400
    admission.tell(reserve_for("earlier turn", session))
    admission.report("prefill", power=Power([], prompt_room_tokens=2500 - 50_000, long_backlog_tokens=50_000))
    assert admission.tell(reserve_for("cold", [1] * 5000)) == []
    turns = [granted(admission.tell(reserve_for(name, session + [ord(name)] * 1000))) for name in "abcd"]
    assert turns == [["a"], ["b"], ["c"], []]
    assert granted(admission.report("prefill", power=Power([], prompt_room_tokens=2500))) == ["d", "cold"]


def test_a_replica_hears_the_live_settings_when_it_joins_and_when_they_change():
    sent = []
    controller = Controller(("decode",), lambda *message: sent.append(message), lambda: 0.0)
    controller.settings = AdmissionSettings(target_step_seconds=0.5)
    for name in ("one", "one", "two"):
        controller.handle(name, ReplicaReport(name, "decode", f"{name}/0", [1], Limits(10, 10, 100, 50, 8), Load()))
    assert sent == [("one", Scheduling(0.5, False)), ("two", Scheduling(0.5, False))]
    sent.clear(), controller.handle("one", PeerLost())
    controller.settings = AdmissionSettings(target_step_seconds=None, priority_between_keys=True)
    assert sent == [("two", Scheduling(None, True))]


def test_a_bad_user_config_leaves_the_last_good_one_and_with_none_is_refused():
    good, bad = AdmissionSettings(power_budget_watts=500), {"power_budget_watts": -1}
    assert settings_or_last_good(bad, good.model_dump_json().encode()) == good
    assert settings_or_last_good({}, good.model_dump_json().encode()) == AdmissionSettings()
    with pytest.raises(DeploymentError, match="power_budget_watts"):
        settings_or_last_good(bad, None)
