"""Whatever stops a rollout, and whenever, what ran before is restored."""

import signal

import pytest

from tests.support.fake_cluster import Behaviour
from tests.support.neighbour import NEIGHBOUR
from tests.support.rollouts import NEW, OLD, application, budget, kill, send

CHANGED = application(max_num_seqs=7)
OPTIONS = {"side by side": [], "stop first": ["--stop-first"]}
ROUTES = {"/": "glm", "/neighbour": "neighbour"}
# What each method says as it begins a step, up to the last one that can be undone.
STEPS = {
    "side by side": ["Deploying", "Replicas that are up", "It is ready", "The smoke request got", "has the route"],
    "stop first": ["The gap begins", "Deleting glm.", "Deploying", "It is ready", "The smoke request got"],
}
EVERY_STEP = [(method, step) for method, steps in STEPS.items() for step in steps]


def assert_restored(cluster, result, pids_before):
    """The old commit serves with the old config, no request was cut, and nothing is left of the rollout."""
    assert (result.status, result.record["is_restored"]) == (1, True), result.output
    assert "what ran before is restored" in result.record["error"]
    cluster.wait(1)
    assert cluster.routes() == ROUTES and cluster.apps.keys() == {"glm", "neighbour"}
    assert cluster.commit_of("glm") == OLD and "max_num_seqs" not in cluster.configs()["glm"]["args"]
    assert cluster.cut_requests == 0 and cluster.pids()["neighbour"] == pids_before["neighbour"]
    assert cluster.statuses[-1] == 200 and 404 not in cluster.statuses
    if result.record["method"] != "stop first":
        assert cluster.statuses == [200] and cluster.pids() == pids_before


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize(
    ("behaviour", "options", "said"),
    [
        (Behaviour(load_failure="A shard died."), [], "glm-rollout failed: A shard died. The candidate"),
        (Behaviour(load_s=100), ["--load-timeout", 20], "was not ready within --load-timeout (20 s)"),
        (Behaviour(unready_reason="Warming up."), ["--load-timeout", 20], "was not ready within --load-timeout"),
        (Behaviour(unready_reason="power_budget_watts (9) is impossible"), [], "503: power_budget_watts (9) is"),
        (Behaviour(answer_s=100), ["--inference-timeout", 20], "did not answer within --inference-timeout (20 s)"),
        (Behaviour(answer_status=500), [], "The smoke request failed."),
        (Behaviour(logprob=None), [], "should have 16 finite log-probabilities"),
        (Behaviour(text=" Rome"), ["--smoke-expect", "Paris"], "got ' Rome', without 'Paris'"),
        (Behaviour(counts_twice=True), ["--bench-concurrency", 2], "did not reconcile: other traffic"),
        (Behaviour(token_s=0.02), ["--bench-min-rate", 60], "made 50.0 tokens/s, under --bench-min-rate (60)"),
    ],
)
def test_a_candidate_that_fails_to_load_or_fails_a_gate_never_gets_the_route(
    serving, roll, method, behaviour, options, said
):
    before, serving.upcoming = serving.pids(), [behaviour]
    result = roll(CHANGED, *OPTIONS[method], *options)
    assert result.record["outcome"] == "failed" and said in result.record["error"]
    assert "has the route" not in result.output
    assert_restored(serving, result, before)


@pytest.mark.parametrize("method", OPTIONS)
def test_a_replica_that_dies_fails_the_rollout_within_a_second_with_its_own_error(serving, roll, method):
    def kill_a_replica():
        serving.apps["glm-rollout"].kill_replica("Decode", "Rank 1 ran out of memory.")

    before, serving.upcoming = serving.pids(), [Behaviour(answer_s=100)]
    result = roll(CHANGED, *OPTIONS[method], when={"It is ready": kill_a_replica})
    ready, cause = next(
        result.record["steps"][index : index + 2] for index, text in enumerate(result.steps) if "It is ready" in text
    )
    assert "a replica of Decode" in cause["text"] and "Rank 1 ran out of memory." in cause["text"]
    assert cause["after_s"] - ready["after_s"] < 1
    assert_restored(serving, result, before)


def test_a_candidate_that_fails_once_it_has_the_route_gives_it_back_and_keeps_its_requests(serving, roll):
    def kill_a_replica():
        serving.start_stream(duration_s=40)
        serving.apps["glm-rollout"].kill_replica("Ingress")

    before = serving.pids()
    result = roll(CHANGED, when={"has the route": kill_a_replica})
    assert "Waiting for the requests that glm-rollout has." in result.steps
    assert_restored(serving, result, before)


def test_a_candidate_that_something_else_deletes_fails_the_rollout(serving, roll):
    before = serving.pids()
    result = roll(CHANGED, when={"Replicas that are up": lambda: serving.apply({"glm-rollout": None})})
    assert "Something else has deleted glm-rollout" in result.record["error"]
    assert_restored(serving, result, before)


def test_an_error_that_nobody_expected_is_undone_too(serving, roll):
    before = serving.pids()
    result = roll(CHANGED, when={"It is ready": lambda: 1 / 0})
    assert result.record["error"].startswith("ZeroDivisionError")
    assert_restored(serving, result, before)


def test_a_wrong_url_fails_before_anything_stops(serving, roll):
    before = serving.pids()
    result = roll(CHANGED, "--stop-first", "--url", "http://127.0.0.1:1")
    assert "Can't reach http://127.0.0.1:1/-/routes" in result.record["error"]
    assert (serving.pids(), serving.statuses) == (before, [200])


def test_a_live_change_that_fails_is_taken_back(serving, roll):
    before = serving.pids()
    result = roll(application(budget(900)), "--smoke-expect", "Rome")
    assert result.record["method"] == "live" and serving.configs()["glm"]["deployments"] == []
    assert_restored(serving, result, before)


def test_a_first_version_that_fails_is_deleted(cluster, roll):
    cluster.serve_run(NEIGHBOUR)
    result = roll(application(), "--smoke-expect", "Rome")
    assert (result.status, result.record["is_restored"]) == (1, None) and "no model serves its route" in result.output
    assert cluster.apps.keys() == {"neighbour"}


def test_it_says_so_if_the_old_version_does_not_come_back(serving, roll):
    serving.upcoming = [Behaviour(load_failure="The candidate's."), Behaviour(load_failure="The disk is full.")]
    record = roll(CHANGED, "--stop-first").record
    assert record["is_restored"] is False and "NOT known to be back" in record["error"]
    assert "The candidate's." in record["error"] and "The disk is full." in record["error"]


@pytest.mark.parametrize(("method", "step"), EVERY_STEP)
def test_ctrl_c_at_any_step_restores(serving, roll, method, step):
    before = serving.pids()
    result = roll(CHANGED, *OPTIONS[method], when={step: send()})
    assert result.record["outcome"] == "interrupted"
    assert_restored(serving, result, before)


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize(
    "after_s", [0.1, 1.2, *(pytest.param(tenths / 10, marks=pytest.mark.full) for tenths in range(4, 200, 3))]
)
def test_ctrl_c_at_any_moment_leaves_one_version_serving_and_cuts_no_request(serving, roll, method, after_s):
    def interrupt():
        if serving.lock_holder:
            send()()

    roll(CHANGED, *OPTIONS[method], when={"The candidate has commit": lambda: serving.later(after_s, interrupt)})
    serving.wait()
    assert serving.routes()["/"] in ("glm", "glm-rollout") and len(serving.routes()) == 2
    assert serving.statuses[-1] == 200 and 404 not in serving.statuses and serving.cut_requests == 0


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGHUP])
def test_other_signals_restore_too(serving, roll, stop_signal):
    before = serving.pids()
    assert_restored(serving, roll(CHANGED, when={"Deploying": send(stop_signal)}), before)


def test_ctrl_c_during_the_checks_changes_nothing(serving, roll):
    def interrupt():
        raise KeyboardInterrupt

    result = roll(CHANGED, when={"Neighbours:": interrupt})
    assert (result.status, result.record["outcome"], serving.configs_sent) == (1, "interrupted", 0)


def test_a_second_ctrl_c_stops_the_waiting_and_serve_still_restores(serving, roll):
    result = roll(CHANGED, "--stop-first", when={"It is ready": send(), "Restoring": send()})
    assert result.record["is_restored"] is False and "NOT known to be back" in result.output
    serving.wait()
    assert serving.routes() == ROUTES and serving.commit_of("glm") == OLD and serving.statuses[-1] == 200


def test_once_the_old_version_is_being_deleted_ctrl_c_undoes_nothing(serving, roll):
    result = roll(CHANGED, when={"Deleting glm.": send()})
    assert (result.status, result.record["outcome"], serving.routes()["/"]) == (0, "succeeded", "glm-rollout")


def test_a_lost_terminal_does_not_stop_the_restoration(serving, roll):
    def lose_the_terminal():
        raise BrokenPipeError

    before = serving.pids()
    assert_restored(serving, roll(CHANGED, "--smoke-expect", "Rome", when={"Restoring": lose_the_terminal}), before)


@pytest.mark.parametrize(("method", "step"), EVERY_STEP)
def test_the_next_rollout_clears_away_what_a_killed_one_has_left(serving, roll, method, step):
    killed = roll(CHANGED, *OPTIONS[method], when={step: kill})
    assert (killed.status, killed.record["outcome"]) == (None, "unfinished")
    assert killed.record["previous"]["args"]["revision"] == f"main@{OLD}"
    serving.wait()
    assert roll(application(max_num_seqs=3)).status == 0
    name = serving.routes()["/"]
    assert serving.apps.keys() == {name, "neighbour"} and serving.commit_of(name) == NEW
    assert serving.configs()[name]["args"]["max_num_seqs"] == 3
    assert serving.statuses == ([200] if method == "side by side" else [200, 503, 200])


def test_after_a_kill_in_the_gap_the_next_rollout_says_so_and_its_own_failure_keeps_the_route_closed(serving, roll):
    roll(CHANGED, "--stop-first", when={"Replicas that are up": kill})
    result = roll(CHANGED, when={"It is ready": send()})
    assert "THE ROUTE IS CLOSED" in result.output and "no model serves its route" in result.output
    assert serving.routes() == ROUTES | {"/": "glm-closed"} and serving.statuses == [200, 503]
