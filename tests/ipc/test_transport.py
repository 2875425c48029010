import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import msgspec
import pytest
import zmq

from glm_ray.api import limits
from glm_ray.ipc import transport
from glm_ray.ipc.kv_transfer import Offer
from glm_ray.ipc.records import PeerLost
from glm_ray.ipc.requests import Abort, LogitsProcessing, Request
from glm_ray.ipc.transport import Endpoint, new_secret
from tests.support.server import wait_until

SECRET = new_secret()


@pytest.fixture
def pair():
    endpoints = Endpoint("127.0.0.1", SECRET), Endpoint("127.0.0.1", SECRET)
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


def test_an_endpoint_that_waits_for_silent_peers_loses_one_only_when_it_closes(monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_TIMEOUT_S", 0.1)
    with closing(Endpoint("127.0.0.1", SECRET, waits_for_silent_peers=True)) as patient:
        with socket.create_server(("127.0.0.1", 0)) as mute:
            address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
            tell(patient, address, Abort("1"))
            assert patient.receive(0.5) == []
        assert wait_until(patient.receive, "the loss", 3) == [(address, PeerLost())]


@contextmanager
def raw_link(peer, secret=None):
    with zmq.Context() as context, context.socket(zmq.PUSH) as link:
        link.linger = 0
        if secret:
            link.curve_secretkey = secret
            link.curve_publickey = link.curve_serverkey = zmq.curve_public(secret)
        link.connect(peer)
        yield link


def frame(sender, *messages):
    return msgspec.msgpack.encode((sender, messages))


@pytest.mark.parametrize("secret", [None, new_secret()], ids=["no secret", "another secret"])
def test_a_stranger_is_not_heard(pair, secret):
    a, b = pair
    with raw_link(b.address, secret) as stranger:
        stranger.send(frame(a.address, Abort("forged")))
        assert b.receive(0.5) == []


@pytest.mark.parametrize("greeting", [b"\x01\x00", b"\xff" + bytes(8) + b"\x7f\x01\x08\x00\x00"], ids=["1.0", "2.0"])
def test_a_stranger_is_not_heard_in_a_version_of_the_protocol_that_had_no_security(pair, greeting):
    a, b = pair
    body = frame(a.address, Abort("forged"))
    header = [len(body) + 1, 0] if len(greeting) == 2 else [0, len(body)]
    with socket.create_connection(("127.0.0.1", int(b.address.rpartition(":")[2]))) as stranger:
        stranger.sendall(greeting + bytes(header) + body)
        assert b.receive(0.5) == []


def test_a_listener_with_another_secret_hears_nothing_and_is_lost(pair):
    with closing(Endpoint("127.0.0.1", new_secret())) as stranger:
        tell(pair[0], stranger.address, Abort("private"))
        assert wait_until(pair[0].receive, "the loss", 2) == [(stranger.address, PeerLost())]
        assert stranger.receive() == []


@pytest.mark.parametrize(
    "bad",
    [
        b"not msgpack",
        b"\x92\xa1\xff\x90",  # text that is not UTF-8
        frame("", Abort("x")),
        frame("inproc://x", Abort("x")),
        frame("tcp://a.host.name:1", Abort("x")),
        frame("tcp://127.0.0.1:1", ["No such message"]),
    ],
)
def test_a_bad_frame_is_dropped_and_the_next_is_read(pair, bad):
    a, b = pair
    with raw_link(b.address, SECRET) as link:
        link.send(bad)
        link.send(frame(a.address, Abort("1")))
        assert wait_until(b.receive, "the frame") == [(a.address, Abort("1"))]


def test_frames_are_bounded_and_a_large_batch_is_cut_to_fit(monkeypatch):
    monkeypatch.setattr(transport, "MAX_FRAME_BYTES", 1000)
    with closing(Endpoint("127.0.0.1", SECRET)) as a, closing(Endpoint("127.0.0.1", SECRET)) as b:
        with raw_link(b.address, SECRET) as link, suppress(zmq.Again):
            link.send(frame(a.address, Abort("x" * 1000)))
            assert b.receive(0.5) == []
        fitting = Abort("x" * (1000 - len(frame(a.address, Abort("x" * 300))) + 300))
        sent, received = [fitting, *(Abort(str(index) * 400) for index in range(9))], []
        tell(a, b.address, *sent)
        wait_until(lambda: received.extend(b.receive()) or len(received) >= len(sent), "all of them", 5)
        assert received == [(a.address, message) for message in sent]


def test_the_largest_request_fits_into_a_frame():
    bias = dict.fromkeys(range(100_000, 100_000 + limits.MAX_BIASED_TOKENS), 1.0)
    logits_processing = LogitsProcessing(logit_bias=bias, grammar="x" * limits.MAX_GRAMMAR_BYTES)
    request = Request("a", [150_000] * limits.MAX_PROMPT_TOKENS, 1, logits_processing=logits_processing)
    offer = Offer(request, "", [], [100_000] * (limits.MAX_PROMPT_TOKENS // 8), 0, 1)
    assert len(frame("", offer)) < transport.MAX_FRAME_BYTES


def test_a_live_peer_that_was_given_up_is_told_first_and_then_heard_again(pair, monkeypatch):
    monkeypatch.setattr(transport, "_GREETING_PERIOD_S", 0.1)
    a, b = pair
    tell(a, b.address, Abort("1"))
    wait_until(b.receive, "the frame")
    with pytest.MonkeyPatch.context() as patch:  # as after a silence that only b took for a death
        patch.setattr(b, "_lost_peers", lambda: [a.address])
        assert b.receive() == [(a.address, PeerLost())]
    assert wait_until(lambda: b.receive() + a.receive(), "the notice", 5) == [(b.address, PeerLost())]
    tell(a, b.address, Abort("2"))
    assert wait_until(b.receive, "the frame") == [(a.address, Abort("2"))]


def test_an_endpoint_that_nobody_closed_does_not_hang_the_garbage_collector():
    script = """
import gc
from glm_ray.ipc.transport import Endpoint, new_secret
endpoint = Endpoint("127.0.0.1", new_secret())
endpoint.cycle = endpoint
del endpoint
gc.collect()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=30)
