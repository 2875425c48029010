"""Each way of making a change, when all goes well, and what clients and the record see of it."""

from pathlib import Path

import pytest
import yaml

from glm_ray.tools.rollout import rollout
from tests.support.commands import invoke
from tests.support.fake_cluster import Behaviour
from tests.support.neighbour import NEIGHBOUR
from tests.support.rollouts import NEW, OLD, application, budget, roll_out

CHANGED = application(max_num_seqs=7)


def test_side_by_side_drops_no_request_and_leaves_the_neighbour_alone(serving, roll):
    before = serving.pids()
    result = roll(CHANGED, "--smoke-expect", "Paris", "--bench-concurrency", 2)
    assert result.status == 0 and "and no request is dropped" in result.output
    assert (serving.statuses, serving.cut_requests) == ([200], 0)
    assert serving.routes() == {"/": "glm-rollout", "/neighbour": "neighbour"}
    assert serving.configs()["glm-rollout"]["args"] == CHANGED["args"] | {"revision": f"main@{NEW}"}
    assert serving.pids().keys() == {"glm-rollout", "neighbour"} and serving.pids()["neighbour"] == before["neighbour"]

    record = result.record
    assert (record["format"], record["version"]) == ("glm-ray-rollout", 1)
    assert (record["outcome"], record["method"], record["error"]) == ("succeeded", "side by side", None)
    assert (record["previous"]["name"], record["candidate"]["name"]) == ("glm", "glm-rollout")
    assert record["smoke_text"] == " Paris" and record["bench"]["status"] == "reconciled"
    assert record["neighbours_before"] == record["neighbours_after"] and "neighbour" in record["neighbours_after"]
    assert all(step in result.output for step in result.steps) and record["steps"][-1]["after_s"] > Behaviour.load_s


def test_the_name_alternates(serving, roll):
    for max_num_seqs, name in enumerate(["glm-rollout", "glm", "glm-rollout"], start=1):
        assert roll(application(max_num_seqs=max_num_seqs)).status == 0
        assert serving.routes() == {"/": name, "/neighbour": "neighbour"}
    assert (serving.statuses, serving.cut_requests) == ([200], 0)


def test_a_gap_is_announced_waits_for_accepted_requests_and_answers_503(serving, roll):
    serving.start_stream(duration_s=60)
    at_the_load = []
    result = roll(CHANGED, "--stop-first", when={"Deploying": lambda: at_the_load.append(serving.held_gpus("glm"))})
    assert (result.status, result.record["method"]) == (0, "stop first")
    assert result.output.index("THERE WILL BE A GAP") < result.output.index("The gap begins")
    assert (serving.statuses, serving.cut_requests, at_the_load) == ([200, 503, 200], 0, [{}])
    assert serving.routes() == {"/": "glm-rollout", "/neighbour": "neighbour"} and len(serving.apps) == 2


def test_an_unchanged_file_restarts_nothing_although_its_branch_has_moved(serving, roll):
    before = serving.pids()
    result = roll(application())
    assert (result.status, result.record["method"]) == (0, "live")
    assert "The config is unchanged" in result.output and f"It keeps commit {OLD}" in result.output
    assert (serving.pids(), serving.statuses, serving.cut_requests) == (before, [200], 0)


def test_user_config_and_num_replicas_change_in_place(serving, roll):
    before, deployments = serving.pids(), [budget(900), {"name": "Ingress", "num_replicas": 2}]
    assert roll(application(*deployments)).record["method"] == "live"
    assert serving.configs()["glm"]["deployments"] == deployments
    assert set(before["glm"]) < set(serving.pids()["glm"]) and (serving.statuses, serving.cut_requests) == ([200], 0)


@pytest.mark.parametrize(("option", "method"), [("--stop-first", "stop first"), ("--restart", "side by side")])
def test_an_unchanged_config_can_be_loaded_anew(serving, roll, option, method):
    result = roll(application(), option)
    assert (result.status, result.record["method"]) == (0, method)
    assert serving.commit_of(serving.routes()["/"]) == NEW


def test_a_version_that_is_unhealthy_is_replaced_even_by_the_same_config(serving, roll):
    serving.apps["glm"].kill_replica("Decode")
    result = roll(application())
    assert (result.status, result.record["method"]) == (0, "side by side")


def test_the_first_rollout_starts_serve(cluster, roll):
    result = roll(application(), http_options={"host": "127.0.0.1"})
    assert (result.status, result.record["method"], result.record["previous"]) == (0, "first", None)
    assert "Starting Serve." in result.steps and cluster.routes() == {"/": "glm"}


def test_a_dry_run_changes_nothing(serving, roll):
    result = roll(CHANGED, "--dry-run")
    assert (result.status, result.record["outcome"], result.record["method"]) == (0, "dry run", "side by side")
    assert serving.configs_sent == 0


@pytest.mark.parametrize(("options", "records"), [([], 1), (["--dry-run"], 0)])
def test_without_output_only_a_real_rollout_leaves_a_record(serving, monkeypatch, options, records):
    monkeypatch.setattr(rollout, "Cluster", lambda: serving)
    monkeypatch.setattr(rollout, "Clock", lambda: serving.clock)
    Path("deploy.yaml").write_text(yaml.safe_dump({"applications": [CHANGED]}))
    assert invoke("rollout", "deploy.yaml", *options).exit_code == 0
    assert len(list(Path().glob("rollout-*.json"))) == records


def test_two_versions_do_not_each_get_the_power_budget(replace):
    running, written = application(budget(900)), application(budget(900), max_num_seqs=3)
    assert replace(running, written).record["method"] == "stop first"
    assert replace(running, written, "--allow-two-budgets").record["method"] == "side by side"
    assert replace(running, application(budget(800))).record["method"] == "live"


def test_it_warns_of_haproxy_and_of_http_options_that_will_not_apply(serving, roll):
    serving.has_haproxy = True
    output = roll(CHANGED, "--dry-run", http_options={"host": "127.0.0.1", "port": 9000}).output
    assert "UNDER HAPROXY" in output and "no request is dropped" not in output
    assert "the whole cluster, which keeps its port." in output


@pytest.mark.parametrize(
    ("options", "stalls_after_s", "has_metrics", "waits_s", "said"),
    [
        ([], 650, True, 650, None),
        ([], 5, True, 605, "glm has made no progress for 600 s"),
        (["--drain-timeout", 50], 650, True, 50, "glm has outlasted --drain-timeout"),
        ([], 650, False, 30, "glm does not answer"),
    ],
)
def test_a_stream_is_waited_for_as_long_as_it_makes_progress(
    serving, roll, options, stalls_after_s, has_metrics, waits_s, said
):
    serving.apps["glm"].behaviour.has_metrics = has_metrics
    result = roll(CHANGED, *options, when={"It is ready": lambda: serving.start_stream(650, stalls_after_s)})
    after_s = {step["text"].split()[0]: step["after_s"] for step in result.record["steps"]}
    assert result.status == 0 and after_s["Deleting"] - after_s["Waiting"] == pytest.approx(waits_s, abs=2)
    if said:
        assert serving.cut_requests == 1 and f"{said}: requests that it still has may be cut off." in result.steps
    else:
        assert serving.cut_requests == 0 and "cut off" not in result.output


def test_the_lock_is_held_from_the_first_look_to_the_record_and_keeps_a_second_rollout_out(serving, roll, tmp_path):
    holders = []
    when = {text: lambda: holders.append(serving.lock_holder) for text in ("Neighbours:", "The record is in")}
    record = roll(CHANGED, when=when).record
    assert holders == [f"{record['operator']}, with {tmp_path / 'deploy.yaml'} since {record['started_at']}"] * 2
    assert serving.lock_holder is None

    serving.lock_holder, serving.configs_sent = "someone else", 0
    second = roll(application())
    assert (second.status, second.record, serving.configs_sent) == (1, None, 0) and "someone else" in second.output


def test_of_several_applications_only_the_named_one_is_deployed(serving):
    config_file = {"applications": [CHANGED, CHANGED | {"name": "other", "route_prefix": "/other"}, NEIGHBOUR]}
    assert "with --app: glm, other." in roll_out(serving, config_file).output
    assert roll_out(serving, config_file, "--app", "other").status == 0
    assert serving.routes() == {"/": "glm", "/neighbour": "neighbour", "/other": "other"}


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (CHANGED | {"route_prefix": "/neighbour"}, "The route /neighbour belongs to the application neighbour"),
        (CHANGED | {"route_prefix": None}, "route_prefix is null"),
        (application(require_api_key=True), "there is no API key"),
        (application(max_model_len=2**20), "but the model has 512 positions"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_stops(serving, roll, written, said):
    result = roll(written, "--stop-first")
    assert (result.status, result.record["outcome"], serving.configs_sent) == (1, "refused", 0)
    assert said in result.record["error"] and result.record["error"].endswith("Nothing was changed.")


def test_an_application_that_no_config_file_made_is_not_replaced(serving, roll):
    serving.apps["glm"].source = "imperative"
    assert "glm was not deployed from a config file" in roll(CHANGED).output and serving.configs_sent == 0


def test_it_refuses_if_both_names_are_serving(cluster, roll):
    cluster.serve_run(application(), application() | {"name": "glm-rollout", "route_prefix": "/second"})
    assert "Both glm and glm-rollout are serving" in roll(CHANGED).output and cluster.configs_sent == 0
