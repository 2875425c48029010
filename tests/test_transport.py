import socket

import pytest
import zmq

from glm_ray import transport
from glm_ray.messages import Abort, PeerLost
from glm_ray.transport import Endpoint
from tests.support.server import wait_until


@pytest.fixture
def pair():
    endpoints = Endpoint("127.0.0.1"), Endpoint("127.0.0.1")
    yield endpoints
    for endpoint in endpoints:
        endpoint.close()


def tell(sender, peer, *messages):
    for message in messages:
        sender.send(peer, message)
    sender.flush()


def test_messages_keep_their_order_and_a_quiet_peer_is_not_lost(pair, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_TIMEOUT_S", 0.3)
    a, b = pair
    tell(a, b.address, Abort("1"), Abort("2"))
    assert wait_until(b.receive, "the frame") == [(a.address, Abort("1")), (a.address, Abort("2"))]
    assert a.receive(1) + a.receive() + b.receive() == []


def test_a_receiver_hears_of_the_senders_end(pair):
    a, b = pair
    tell(a, b.address, Abort("1"))
    wait_until(b.receive, "the frame")
    a.close()
    assert wait_until(b.receive, "the loss", 2) == [(a.address, PeerLost())]


def test_each_attempt_to_reach_a_dead_peer_is_reported(pair):
    a, b = pair
    b.close()
    for _ in range(2):
        tell(a, b.address, Abort("1"))
        assert wait_until(a.receive, "the loss", 2) == [(b.address, PeerLost())]


def test_a_peer_that_accepts_and_never_answers_is_lost(pair, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        tell(pair[0], address, Abort("1"))
        assert wait_until(pair[0].receive, "the loss", 3) == [(address, PeerLost())]


def test_an_unreadable_frame_is_skipped(pair):
    a, b = pair
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.connect(b.address)
        stranger.send(b"not msgpack")
    tell(a, b.address, Abort("1"))
    assert wait_until(b.receive, "the frame") == [(a.address, Abort("1"))]


def test_a_live_peer_that_was_given_up_is_told_first_and_then_heard_again(pair):
    a, b = pair
    tell(a, b.address, Abort("1"))
    wait_until(b.receive, "the frame")
    with pytest.MonkeyPatch.context() as patch:  # as after a silence that only b took for a death
        patch.setattr(b, "_lost_peers", lambda: [a.address])
        assert b.receive() == [(a.address, PeerLost())]
    assert wait_until(lambda: b.receive() + a.receive(), "the notice", 5) == [(b.address, PeerLost())]
    tell(a, b.address, Abort("2"))
    assert wait_until(b.receive, "the frame") == [(a.address, Abort("2"))]
