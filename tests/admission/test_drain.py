"""Draining a deployment, and watching it start: the controller, with real ingress clients and routes."""

from unittest.mock import ANY

import pytest
from starlette.testclient import TestClient

from glm_ray.admission.controller import Controller, StartUp
from glm_ray.api.client import EngineClient
from glm_ray.api.http.routes import create_app
from glm_ray.ipc.admission import Grant, Limits, Load, Progress, ReplicaReport, Reserve
from glm_ray.ipc.records import PeerLost

REPORT = ReplicaReport("decode-0", "decode", "rank 0", [1], Limits(10, 10, 100, 50, 8), Load())


class Network:
    """Messages wait until `deliver`."""

    def __init__(self, *ingresses):
        self.in_flight = []
        self.controller = Controller(("decode",), self._sender("admission"), lambda: 0.0)
        self.clients = {name: EngineClient(self._sender(name), lambda *_: None) for name in ingresses}
        for client in self.clients.values():
            client.connect("admission")
        self.deliver()

    def _sender(self, name):
        return lambda receiver, message: self.in_flight.append((name, receiver, message))

    def deliver(self):
        while self.in_flight:
            sender, receiver, message = self.in_flight.pop(0)
            if part := (self.clients | {"admission": self.controller}).get(receiver):
                part.handle(sender, message)

    def report(self, ingress, open_requests):
        self.clients[ingress].open_requests = open_requests
        self.clients[ingress].report()
        self.deliver()


def test_a_count_is_given_only_once_every_ingress_refuses_new_requests():
    network = Network("a", "b")
    assert network.controller.drain() is None  # either may still take a request before it hears
    network.deliver(), network.report("a", 0)
    assert network.controller.drain() is None
    network.report("b", 2)
    assert network.controller.drain() == 2
    network.report("b", 0)
    assert network.controller.drain() == 0


def test_a_new_admission_that_no_ingress_has_found_yet_claims_nothing():
    assert Network().controller.drain() is None


def test_requests_that_are_open_still_get_room():
    network = Network("a")
    network.controller.handle("replica", REPORT), network.controller.drain()
    network.controller.handle("a", Reserve("replay", 5, 5, is_replay=True))
    assert network.in_flight[-1][2] == Grant("replay", {"decode": "rank 0"}, None, ANY)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_ready_fails_and_new_requests_are_refused_while_health_holds(path):
    network = Network("a")
    http = TestClient(create_app(None, network.clients["a"], None))
    network.controller.handle("replica", REPORT), network.deliver()
    assert http.get("/ready").status_code == 200 and network.controller.status()["ready"]
    network.controller.drain(), network.deliver()
    for response in (http.get("/ready"), http.post(path, json={})):
        assert response.status_code == 503 and "shutting down" in response.json()["error"]["message"]
    assert http.get("/health").status_code == 200 and not network.controller.status()["ready"]


def test_the_start_shows_each_replicas_phase_until_it_is_ready_or_gone():
    controller = Network("a").controller
    controller.handle("replica", Progress("decode-0", ["loading"]))
    controller.handle("other", Progress("decode-1", ["starting"]))
    assert controller.start_up() == StartUp(False, 1, {"decode-0": ["loading"], "decode-1": ["starting"]})
    controller.handle("replica", REPORT), controller.handle("other", PeerLost())
    assert controller.start_up() == StartUp(True, 1, {"decode-0": ["ready"]})
