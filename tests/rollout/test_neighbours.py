"""A neighbour must be healthy before a rollout, and the same after it."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve.schema import ServeApplicationSchema

from glm_ray.tools.bench.server import Response
from glm_ray.tools.rollout import neighbours
from tests.support.neighbour import NEIGHBOUR
from tests.support.rollouts import application
from tests.support.stand_ins import Vllm

CHANGED = application(max_num_seqs=7)
OTHER_URL = "http://127.0.0.1:9000"


def restart(cluster):
    cluster.apps["neighbour"].kill_replica("Neighbour")
    cluster.apps["neighbour"].scale()


@pytest.mark.parametrize("step", ["Deploying", "has the route"])
@pytest.mark.parametrize(
    ("disturb", "said"),
    [
        (restart, "has changed its processes"),
        (lambda cluster: cluster.apps["neighbour"].kill_replica("Neighbour"), "is UNHEALTHY"),
        (lambda cluster: cluster.apply({"neighbour": None}), "is gone"),
        (lambda cluster: cluster.apply({"neighbour": NEIGHBOUR | {"route_prefix": "/moved"}}), "has changed its route"),
    ],
)
def test_a_disturbed_neighbour_fails_the_rollout(serving, roll, step, disturb, said):
    record = roll(CHANGED, when={step: lambda: disturb(serving)}).record
    assert (record["outcome"], record["is_restored"], serving.routes()["/"]) == ("failed", True, "glm")
    assert record["error"].count(f"The neighbour neighbour {said}") == 1


def test_one_that_is_disturbed_by_the_last_step_is_still_reported(serving, roll):
    result = roll(CHANGED, when={"Deleting glm.": lambda: restart(serving)})
    assert result.status == 1 and "too late to undo. The neighbour neighbour has changed" in result.output
    assert serving.routes()["/"] == "glm-rollout"


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_that_autoscales_may_change_its_processes(cluster, roll):
    scaling = {"name": "Neighbour", "autoscaling_config": {"min_replicas": 1, "max_replicas": 2}}
    cluster.serve_run(application(), NEIGHBOUR | {"deployments": [scaling]})
    assert roll(CHANGED, when={"Deploying": lambda: restart(cluster)}).status == 0


def test_an_application_that_is_deployed_meanwhile_is_kept(serving, roll):
    newcomer = NEIGHBOUR | {"name": "newcomer", "route_prefix": "/newcomer"}
    assert roll(CHANGED, when={"Replicas that are up": lambda: serving.apply({"newcomer": newcomer})}).status == 0
    assert serving.routes()["/newcomer"] == "newcomer"


def test_one_that_is_down_stops_the_rollout_beforehand(serving, roll):
    assert f"{OTHER_URL} does not answer" in roll(CHANGED, "--neighbour", OTHER_URL).output
    serving.apps["neighbour"].kill_replica("Neighbour")
    assert "neighbour is UNHEALTHY. It must be healthy before a rollout" in roll(CHANGED).output
    assert serving.configs_sent == 0


def test_a_server_that_is_named_by_its_url_is_watched(serving, roll):
    responses = serving.other_servers[OTHER_URL] = {"/health": Response(200, b"")}
    assert roll(CHANGED, "--neighbour", OTHER_URL).record["neighbours_after"][OTHER_URL]["problem"] is None
    fail = {"Deploying": lambda: responses.update({"/health": Response(500, b"")})}
    assert f"{OTHER_URL} answers with status 500" in roll(application(), "--neighbour", OTHER_URL, when=fail).output


def test_a_real_servers_restart_shows_in_its_metrics():
    with Vllm().serving() as other:

        def identify():
            return asyncio.run(neighbours.identify({}, [other.url]))

        before = identify()
        assert before[other.url]["models"] == ["m"] and neighbours.disturbances(before, identify()) == []
        other.restart()
        [problem] = neighbours.disturbances(before, identify())
    assert f"{other.url} has changed its start_time" in problem


def test_a_neighbour_is_the_same_in_whatever_order_serve_lists_its_log_attributes():
    def identity(attributes):
        config = ServeApplicationSchema.model_validate(application() | {"logging_config": {"log_level": "DEBUG"}})
        config.logging_config.additional_log_standard_attrs = attributes
        status = SimpleNamespace(value="RUNNING")
        details = SimpleNamespace(deployed_app_config=config, deployments={}, status=status, route_prefix="/")
        return asyncio.run(neighbours.identify({"other": details}, []))

    assert identity(["name", "thread"]) == identity(["thread", "name"]) != identity(["name"])
