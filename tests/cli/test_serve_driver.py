"""The driver of `glm-ray serve --address`, on a stand-in for a cluster that others use too."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from glm_ray.admission.controller import StartUp
from glm_ray.cli.serve import driver, resources
from glm_ray.cli.serve.events import Activity, Notice, Ready
from glm_ray.cli.serve.jobs import DriverJob
from glm_ray.errors import CommandError, DeploymentError


def application(name, route, status="RUNNING", deployments=()):
    running = SimpleNamespace(status="HEALTHY", message="", replicas=[SimpleNamespace(state="RUNNING")])
    details = dict.fromkeys(deployments, running)
    return SimpleNamespace(name=name, route_prefix=route, status=status, message="Its cause.", deployments=details)


class SharedCluster:
    """What it is given runs at once, and the command is told to stop as soon as it says that it is ready."""

    def __init__(self, monkeypatch):
        self.running, self.status_of_new = {"neighbour": application("neighbour", "/other")}, "RUNNING"
        self.open_requests, self.events = [None, 2, 1, 0], []
        monkeypatch.setattr(driver, "_POLL_PERIOD_S", 0)
        monkeypatch.setattr(driver, "_serve_client", lambda: self)
        monkeypatch.setattr(driver, "_cluster_address", lambda: "127.0.0.1:6379")
        monkeypatch.setattr(driver, "ask_admission", self._answer)

    def serve(self, name="glm-ray", route="/", drain_timeout_s=60, **http_flags):
        config = {"applications": [{"name": name, "route_prefix": route, "args": {"model": "m"}}]}
        stop_requested = threading.Event()

        def emit(event):
            self.events.append(event)
            if isinstance(event, Ready):
                stop_requested.set()

        driver.Driver(DriverJob(config, "auto", "", drain_timeout_s, http_flags), self, emit, stop_requested).run()

    def _answer(self, _, method):
        return self.open_requests.pop(0) if method == "drain" else StartUp(True, 1, {"decode-0": ["ready"]})

    def details(self):
        return SimpleNamespace(applications=self.running, http_options=SimpleNamespace(port=8000, root_path=""))

    def applications(self):
        return self.running

    def http_root(self):
        return "http://127.0.0.1:8000"

    def apply(self, changes):
        for name, config in changes.items():
            self.running[name] = application(name, config["route_prefix"], self.status_of_new, ["Admission", "Ingress"])

    def delete_apps(self, names, blocking):
        for name in names:
            del self.running[name]


@pytest.fixture
def cluster(monkeypatch):
    cluster = SharedCluster(monkeypatch)
    yield cluster
    assert cluster.running.keys() == {"neighbour"}


def test_it_drains_and_then_removes_its_own_application_alone(cluster):
    cluster.serve(route="/glm", port=8000)
    assert Ready("http://127.0.0.1:8000/glm", "m", None) in cluster.events and cluster.open_requests == []
    subjects = [event.subject for event in cluster.events if isinstance(event, Activity)]
    assert subjects[-6:] == ["Stop"] * 4 + ["Remove"] * 2


def test_a_drain_ends_at_its_timeout_and_says_so(cluster):
    cluster.serve(drain_timeout_s=0)
    assert cluster.open_requests and any(isinstance(event, Notice) and "cut" in event.text for event in cluster.events)


def test_an_application_that_fails_to_start_is_removed(cluster):
    cluster.status_of_new = "DEPLOY_FAILED"
    with pytest.raises(DeploymentError, match="Its cause"):
        cluster.serve()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"name": "neighbour"}, "another --name"), ({"route": "/other"}, "another --route-prefix"), ({"port": 1}, "8000")],
)
def test_it_takes_nothing_over(cluster, options, cause):
    before = dict(cluster.running)
    with pytest.raises(CommandError, match=cause):
        cluster.serve(**options)
    assert cluster.running == before


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"CPU": 2, "GPU": 1}, None),
        (
            {"CPU": 1, "GPU": 1},
            "has 1 of the resource CPU, and the config asks for 2: Ingress of a needs 1, Ingress of b",
        ),
        ({"CPU": 2}, "has 0 of the resource GPU, and the config asks for 1: Decode of a needs 0.5"),
    ],
)
def test_a_private_cluster_refuses_what_its_applications_need_together_and_it_lacks(monkeypatch, host, cause):
    replicas = {
        "Ingress": SimpleNamespace(placement_group_bundles=None, resource_dict={"CPU": 0.5}),
        "Decode": SimpleNamespace(placement_group_bundles=[{"GPU": 0.125}] * 2, resource_dict={}),
    }
    client = SimpleNamespace(get_deployment_info=lambda name, _: [SimpleNamespace(replica_config=replicas[name])])
    monkeypatch.setattr(resources, "_get_global_client", lambda: client)
    monkeypatch.setattr(resources.ray, "cluster_resources", lambda: host)
    deployments = dict.fromkeys(replicas, SimpleNamespace(target_num_replicas=2))
    with pytest.raises(DeploymentError, match=cause) if cause else nullcontext():
        resources.check_resources({name: SimpleNamespace(name=name, deployments=deployments) for name in "ab"})
